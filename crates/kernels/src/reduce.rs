//! Softmax, normalization and reductions along the middle axis of a plain `[outer][extent][inner]` tensor.

use crate::LANES;
use crate::activation::exp;
use crate::simd::{Isa, Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct ReduceAxis {
    pub extent: usize,
    pub inner: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    Sum,
    Mean,
    /// NaN wins, and so it does in `Min`.
    Max,
    Min,
}

/// Scales lines of `extent` neighbours to a mean square of one.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    pub extent: usize,
    /// Whether each line's mean is taken from it first.
    pub subtracts_mean: bool,
    pub epsilon: f32,
}

/// Sums are carried on in `f64` after this many terms in each lane.
const RUN: usize = 64;

impl ReduceAxis {
    /// Reads `input`, or without one, works on `output` in place.
    pub fn softmax(self, isa: Isa, logarithm: bool, input: Option<&[f32]>, output: &mut [f32]) {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        isa.run(Softmax { lines: self, logarithm, values: output });
    }

    pub fn reduce(self, isa: Isa, fold: ReduceOp, input: &[f32], output: &mut [f32]) {
        isa.run(Reduce { lines: self, fold, input, output });
    }
}

impl LayerNorm {
    /// Works in place. `lists` are a scale and a shift for each position in a line.
    pub fn run(self, isa: Isa, lists: [Option<&[f32]>; 2], values: &mut [f32]) {
        isa.run(Normalize { normalization: self, lists, values });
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

/// Folds `term` of each element into a block of lanes, and then the lanes.
#[inline(always)]
fn fold_terms(
    line: &[f32],
    term: impl Fn(f32) -> f32,
    start: f32,
    f: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = f(*lane, term(value));
        }
    }
    // Left to see both loops, the compiler keeps the lanes in narrow vectors throughout.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = f(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |folded, &value| f(folded, term(value)))
}

#[inline(always)]
fn fold(line: &[f32], start: f32, f: impl Fn(f32, f32) -> f32) -> f32 {
    fold_terms(line, |x| x, start, f)
}

#[inline(always)]
fn sum_terms(line: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let mut sum = 0.0;
    for run in line.chunks(RUN * LANES) {
        sum += f64::from(fold_terms(run, &term, 0.0, |a, b| a + b));
    }
    sum
}

#[inline(always)]
fn sum(line: &[f32]) -> f64 {
    sum_terms(line, |x| x)
}

/// Softmax but for its last step: the line is still to be multiplied by the result.
#[inline(always)]
pub(crate) fn powers<S: Simd>(line: &mut [f32]) -> f32 {
    // A NaN is passed over here, and spoils the sum anyway.
    let most = fold(line, f32::NEG_INFINITY, |a, b| if a > b { a } else { b });
    for value in line.iter_mut() {
        *value = exp::<S>(*value - most);
    }
    sum(line).recip() as f32
}

/// 2^40. The squares of numbers between this and its inverse add up safely.
const SAFE_MAGNITUDE: f32 = (1_u64 << 40) as f32;

struct Normalize<'a> {
    normalization: LayerNorm,
    lists: [Option<&'a [f32]>; 2],
    values: &'a mut [f32],
}

impl Kernel for Normalize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let LayerNorm { extent, subtracts_mean, epsilon } = self.normalization;
        for line in self.values.chunks_exact_mut(extent) {
            // Squares stay in range. For a line of ordinary magnitude, this is exactly one.
            let least = epsilon.sqrt().max(f32::MIN_POSITIVE);
            let largest = fold_terms(line, f32::abs, least, |a, b| if a > b { a } else { b });
            let largest = largest.min(f32::MAX);
            let balance = largest.clamp(SAFE_MAGNITUDE.recip(), SAFE_MAGNITUDE) / largest;
            for x in line.iter_mut() {
                *x *= balance;
            }
            let epsilon = (epsilon * balance * balance).max(epsilon.min(f32::MIN_POSITIVE));
            let mean = if subtracts_mean { (sum(line) / extent as f64) as f32 } else { 0.0 };
            let variance = (sum_terms(line, |x| (x - mean) * (x - mean)) / extent as f64) as f32;
            let factor = (variance + epsilon).sqrt().recip();
            match self.lists {
                [Some(scales), Some(shifts)] => {
                    for ((x, scale), shift) in line.iter_mut().zip(scales).zip(shifts) {
                        *x = (*x - mean) * factor * scale + shift;
                    }
                }
                [scales, shifts] => {
                    for x in line.iter_mut() {
                        *x = (*x - mean) * factor;
                    }
                    for (x, scale) in line.iter_mut().zip(scales.unwrap_or_default()) {
                        *x *= scale;
                    }
                    for (x, shift) in line.iter_mut().zip(shifts.unwrap_or_default()) {
                        *x += shift;
                    }
                }
            }
        }
    }
}

struct Softmax<'a> {
    lines: ReduceAxis,
    logarithm: bool,
    values: &'a mut [f32],
}

impl Kernel for Softmax<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { lines: ReduceAxis { extent, inner }, logarithm, values } = self;
        for slab in values.chunks_mut(extent * inner) {
            if inner == 1 && !logarithm {
                let scale = powers::<S>(slab);
                for value in slab {
                    *value *= scale;
                }
            } else {
                for first in (0..inner).step_by(LANES) {
                    across::<S>(&mut slab[first..], inner, LANES.min(inner - first), logarithm);
                }
            }
        }
    }
}

/// Softmax of `width` neighbouring lines at once.
#[inline(always)]
fn across<S: Simd>(values: &mut [f32], stride: usize, width: usize, logarithm: bool) {
    let (mut most, mut sums) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    for row in values.chunks(stride) {
        for (most, &value) in most.iter_mut().zip(&row[..width]) {
            *most = greater(*most, value);
        }
    }
    for row in values.chunks_mut(stride) {
        for ((value, most), sum) in row[..width].iter_mut().zip(&most).zip(&mut sums) {
            let power = exp::<S>(*value - most);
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
    lines: ReduceAxis,
    fold: ReduceOp,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Reduce<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let ReduceAxis { extent, inner } = self.lines;
        let divisor = if self.fold == ReduceOp::Mean { extent as f64 } else { 1.0 };
        for (slab, out) in self.input.chunks(extent * inner).zip(self.output.chunks_mut(inner)) {
            match self.fold {
                ReduceOp::Max if inner == 1 => out[0] = fold(slab, f32::NEG_INFINITY, greater),
                ReduceOp::Min if inner == 1 => out[0] = fold(slab, f32::INFINITY, lesser),
                _ if inner == 1 => out[0] = (sum(slab) / divisor) as f32,
                ReduceOp::Max => columns(slab, out, f32::NEG_INFINITY, greater, |most| most),
                ReduceOp::Min => columns(slab, out, f32::INFINITY, lesser, |least| least),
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
