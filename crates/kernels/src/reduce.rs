//! Softmax and reductions along one axis of a plain tensor.
//!
//! A *line* is the elements that differ only in their position along that axis.

use crate::LANES;
use crate::activation::exp;
use crate::simd::{Isa, Kernel, Simd};

/// The middle axis of a tensor that is seen as `[outer][extent][inner]`.
#[derive(Clone, Copy, Debug)]
pub struct ReduceAxis {
    /// The length of the axis.
    pub extent: usize,
    /// The product of all later axes, and so the stride of this one.
    pub inner: usize,
}

/// What a reduction computes from each line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceOp {
    /// The sum, which is accumulated in `f64`.
    Sum,
    /// The sum divided by the line's length.
    Mean,
    /// The largest value, or NaN if there is one.
    Max,
    /// The smallest value, or NaN if there is one.
    Min,
}

/// Each lane adds up this many terms in `f32`, before the sum goes into an `f64`.
const F32_TERMS: usize = 64;

impl ReduceAxis {
    /// Softmax or log-softmax of each line. Without `input`, it works on `output` in place.
    pub fn softmax(self, isa: Isa, logarithm: bool, input: Option<&[f32]>, output: &mut [f32]) {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        isa.run(SoftmaxKernel { axis: self, logarithm, values: output });
    }

    /// Reduces each line of `input` to one element of `output`.
    pub fn reduce(self, isa: Isa, op: ReduceOp, input: &[f32], output: &mut [f32]) {
        isa.run(ReduceKernel { axis: self, op, input, output });
    }
}

#[inline(always)]
pub(crate) fn max_or_nan(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(crate) fn min_or_nan(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

/// Folds the elements into a block of lanes, and then the lanes.
#[inline(always)]
fn fold(line: &[f32], start: f32, f: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = f(*lane, value);
        }
    }
    // Without `black_box`, the compiler would use the narrow vectors of the next loop above too.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = f(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |folded, &value| f(folded, value))
}

/// The largest of `sign` times each element, times `sign` again, or NaN if there is one.
#[inline(always)]
fn extreme<S: Simd>(s: S, line: &[f32], sign: f32) -> f32 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let (mut largest, mut nans) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
    for block in blocks {
        let values = s.load(block);
        largest = s.max(s.mul(values, s.splat(sign)), largest);
        // That maximum skips a NaN, and this minimum is zero for all else.
        nans = s.add(nans, s.min(s.splat(0.0), s.abs(values)));
    }
    let largest = max_or_nan(s.max_of_lanes(largest), s.sum_of_lanes(nans) + f32::NEG_INFINITY);
    sign * rest.iter().fold(largest, |largest, value| max_or_nan(largest, sign * value))
}

#[inline(always)]
fn sum(line: &[f32]) -> f64 {
    let mut sum = 0.0;
    for run in line.chunks(F32_TERMS * LANES) {
        sum += f64::from(fold(run, 0.0, |a, b| a + b));
    }
    sum
}

/// Softmax without its last step. Returns the factor that the line must still be multiplied by.
#[inline(always)]
fn unnormalized_softmax<S: Simd>(line: &mut [f32]) -> f32 {
    // This maximum may skip a NaN, which makes the sum NaN anyway.
    let max = fold(line, f32::NEG_INFINITY, |a, b| if a > b { a } else { b });
    for value in line.iter_mut() {
        *value = exp::<S>(*value - max);
    }
    sum(line).recip() as f32
}

struct SoftmaxKernel<'a> {
    axis: ReduceAxis,
    logarithm: bool,
    values: &'a mut [f32],
}

impl Kernel for SoftmaxKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { axis: ReduceAxis { extent, inner }, logarithm, values } = self;
        for slab in values.chunks_mut(extent * inner) {
            if inner == 1 && !logarithm {
                let scale = unnormalized_softmax::<S>(slab);
                for value in slab {
                    *value *= scale;
                }
            } else {
                for first in (0..inner).step_by(LANES) {
                    strided_softmax::<S>(
                        &mut slab[first..],
                        inner,
                        LANES.min(inner - first),
                        logarithm,
                    );
                }
            }
        }
    }
}

/// Softmax of `width` neighbouring lines at once.
#[inline(always)]
fn strided_softmax<S: Simd>(values: &mut [f32], stride: usize, width: usize, logarithm: bool) {
    let (mut max, mut sums) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    for row in values.chunks(stride) {
        for (max, &value) in max.iter_mut().zip(&row[..width]) {
            *max = max_or_nan(*max, value);
        }
    }
    for row in values.chunks_mut(stride) {
        for ((value, max), sum) in row[..width].iter_mut().zip(&max).zip(&mut sums) {
            let power = exp::<S>(*value - max);
            *sum += f64::from(power);
            *value = if logarithm { *value - max } else { power };
        }
    }
    let totals = sums.map(|sum| if logarithm { sum.ln() } else { sum.recip() } as f32);
    for row in values.chunks_mut(stride) {
        for (value, total) in row[..width].iter_mut().zip(totals) {
            *value = if logarithm { *value - total } else { *value * total };
        }
    }
}

struct ReduceKernel<'a> {
    axis: ReduceAxis,
    op: ReduceOp,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for ReduceKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let ReduceAxis { extent, inner } = self.axis;
        let divisor = if self.op == ReduceOp::Mean { extent as f64 } else { 1.0 };
        for (slab, out) in self.input.chunks(extent * inner).zip(self.output.chunks_mut(inner)) {
            match self.op {
                ReduceOp::Max if inner == 1 => out[0] = extreme(s, slab, 1.0),
                ReduceOp::Min if inner == 1 => out[0] = extreme(s, slab, -1.0),
                _ if inner == 1 => out[0] = (sum(slab) / divisor) as f32,
                ReduceOp::Max => {
                    reduce_columns(slab, out, f32::NEG_INFINITY, max_or_nan, |max| max)
                }
                ReduceOp::Min => reduce_columns(slab, out, f32::INFINITY, min_or_nan, |min| min),
                _ => reduce_columns(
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
fn reduce_columns<T: Copy>(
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
