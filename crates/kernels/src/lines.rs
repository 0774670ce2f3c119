//! Softmax and reductions along the middle axis of a plain `[outer][extent][inner]` tensor.

use crate::LANES;
use crate::activation::exp;
use crate::simd::{Isa, Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Lines {
    pub extent: usize,
    pub inner: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    Sum,
    Mean,
    /// NaN wins, and so it does in `Min`.
    Max,
    Min,
}

/// Sums are carried on in `f64` after this many terms in each lane.
const RUN: usize = 64;

impl Lines {
    /// Reads `input`, or without one, works on `output` in place.
    pub fn softmax(self, isa: Isa, logarithm: bool, input: Option<&[f32]>, output: &mut [f32]) {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        isa.run(Softmax { lines: self, logarithm, values: output });
    }

    pub fn reduce(self, isa: Isa, fold: Fold, input: &[f32], output: &mut [f32]) {
        isa.run(Reduce { lines: self, fold, input, output });
    }
}

#[inline(always)]
pub(crate) fn greater(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(crate) fn lesser(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

/// Folds `line` into a block of lanes, and then the lanes.
#[inline(always)]
fn fold(line: &[f32], start: f32, f: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = f(*lane, value);
        }
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = f(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |folded, &value| f(folded, value))
}

#[inline(always)]
fn sum(line: &[f32]) -> f64 {
    let mut sum = 0.0;
    for run in line.chunks(RUN * LANES) {
        sum += f64::from(fold(run, 0.0, |a, b| a + b));
    }
    sum
}

struct Softmax<'a> {
    lines: Lines,
    logarithm: bool,
    values: &'a mut [f32],
}

impl Kernel for Softmax<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { lines: Lines { extent, inner }, logarithm, values } = self;
        for slab in values.chunks_mut(extent * inner) {
            if inner == 1 && !logarithm {
                // A NaN is passed over here, and spoils the sum anyway.
                let most = fold(slab, f32::NEG_INFINITY, |a, b| if a > b { a } else { b });
                for value in slab.iter_mut() {
                    *value = exp(*value - most);
                }
                let scale = sum(slab).recip() as f32;
                for value in slab {
                    *value *= scale;
                }
            } else {
                for first in (0..inner).step_by(LANES) {
                    across(&mut slab[first..], inner, LANES.min(inner - first), logarithm);
                }
            }
        }
    }
}

/// Softmax of `width` neighbouring lines at once.
#[inline(always)]
fn across(values: &mut [f32], stride: usize, width: usize, logarithm: bool) {
    let (mut most, mut sums) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    for row in values.chunks(stride) {
        for (most, &value) in most.iter_mut().zip(&row[..width]) {
            *most = greater(*most, value);
        }
    }
    for row in values.chunks_mut(stride) {
        for ((value, most), sum) in row[..width].iter_mut().zip(&most).zip(&mut sums) {
            let power = exp(*value - most);
            *sum += f64::from(power);
            *value = if logarithm { *value - most } else { power };
        }
    }
    let totals = sums.map(|sum| if logarithm { sum.ln() } else { sum.recip() } as f32);
    for row in values.chunks_mut(stride) {
        for (value, total) in row[..width].iter_mut().zip(totals) {
            *value = if logarithm { *value - total } else { *value * total };
        }
    }
}

struct Reduce<'a> {
    lines: Lines,
    fold: Fold,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Reduce<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Lines { extent, inner } = self.lines;
        let divisor = if self.fold == Fold::Mean { extent as f64 } else { 1.0 };
        for (slab, out) in self.input.chunks(extent * inner).zip(self.output.chunks_mut(inner)) {
            match self.fold {
                Fold::Max if inner == 1 => out[0] = fold(slab, f32::NEG_INFINITY, greater),
                Fold::Min if inner == 1 => out[0] = fold(slab, f32::INFINITY, lesser),
                _ if inner == 1 => out[0] = (sum(slab) / divisor) as f32,
                Fold::Max => columns(slab, out, f32::NEG_INFINITY, greater, |most| most),
                Fold::Min => columns(slab, out, f32::INFINITY, lesser, |least| least),
                _ => columns(
                    slab,
                    out,
                    0.0,
                    |sum, x| sum + f64::from(x),
                    |sum| (sum / divisor) as f32,
                ),
            }
        }
    }
}

#[inline(always)]
fn columns<T: Copy>(
    slab: &[f32],
    out: &mut [f32],
    start: T,
    f: impl Fn(T, f32) -> T,
    finish: impl Fn(T) -> f32,
) {
    let inner = out.len();
    for (strip, out) in out.chunks_mut(4 * LANES).enumerate() {
        let mut folded = [start; 4 * LANES];
        for row in slab[strip * 4 * LANES..].chunks(inner) {
            for (folded, &value) in folded.iter_mut().zip(&row[..out.len()]) {
                *folded = f(*folded, value);
            }
        }
        for (out, &folded) in out.iter_mut().zip(&folded) {
            *out = finish(folded);
        }
    }
}
