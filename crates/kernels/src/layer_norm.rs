//! Layer and RMS normalization.

use crate::LANES;
use crate::simd::{Block, Isa, Kernel, Simd};

/// Layer or RMS normalization: scales each contiguous line to a mean square of one.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    /// The length of a line.
    pub extent: usize,
    /// True for layer normalization, and false for RMS normalization.
    pub subtracts_mean: bool,
    /// Added to the variance before its square root is taken.
    pub epsilon: f32,
}

/// 2^40. The squares of numbers between this and its inverse add up safely.
const SAFE_MAGNITUDE: f32 = (1_u64 << 40) as f32;
/// Each lane adds up this many terms in `f32`, before the sum goes into an `f64`.
const F32_TERMS: usize = 64;
/// A pass over a line waits for the result of the pass before it. So up to this many lines, with
/// about this many elements in all, take each pass together.
const GROUP_LINES: usize = 8;
const GROUP_ELEMENTS: usize = 4096;

impl LayerNorm {
    /// `parameters` are a scale and a shift for each position in a line. Without `input`, it works
    /// on `output` in place.
    pub fn run(
        self,
        isa: Isa,
        parameters: [Option<&[f32]>; 2],
        input: Option<&[f32]>,
        output: &mut [f32],
    ) {
        isa.run(LayerNormKernel { normalization: self, parameters, input, output });
    }
}

struct LayerNormKernel<'a> {
    normalization: LayerNorm,
    parameters: [Option<&'a [f32]>; 2],
    input: Option<&'a [f32]>,
    output: &'a mut [f32],
}

impl Kernel for LayerNormKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let LayerNorm { extent, subtracts_mean, epsilon } = self.normalization;
        let len = (GROUP_ELEMENTS / extent).clamp(1, GROUP_LINES) * extent;
        let (least, share) = (epsilon.sqrt().max(f32::MIN_POSITIVE), (extent as f64).recip());
        for (index, group) in self.output.chunks_mut(len).enumerate() {
            if let Some(input) = self.input {
                group.copy_from_slice(&input[index * len..][..group.len()]);
            }
            let [mut rescales, mut means, mut factors] = [[0.0; GROUP_LINES]; 3];
            // Rescale so that the squares neither overflow nor underflow. For a line of ordinary
            // magnitude, the factor is exactly one.
            for (line, rescale) in group.chunks_exact(extent).zip(&mut rescales) {
                let largest = largest_magnitude(s, line, least).min(f32::MAX);
                *rescale = largest.clamp(SAFE_MAGNITUDE.recip(), SAFE_MAGNITUDE) / largest;
            }
            if subtracts_mean {
                for (at, line) in group.chunks_exact(extent).enumerate() {
                    means[at] = (moment::<S, false>(s, line, rescales[at], 0.0) * share) as f32;
                }
            }
            for (at, line) in group.chunks_exact(extent).enumerate() {
                let rescale = rescales[at];
                let variance = (moment::<S, true>(s, line, rescale, means[at]) * share) as f32;
                let epsilon = (epsilon * rescale * rescale).max(epsilon.min(f32::MIN_POSITIVE));
                factors[at] = (variance + epsilon).sqrt().recip();
            }
            for (at, line) in group.chunks_exact_mut(extent).enumerate() {
                normalize(s, line, [rescales[at], means[at], factors[at]], self.parameters);
            }
        }
    }
}

/// It may skip a NaN, which makes the sums NaN anyway.
#[inline(always)]
fn largest_magnitude<S: Simd>(s: S, line: &[f32], least: f32) -> f32 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut largest = s.splat(least);
    for block in blocks {
        largest = s.max(s.abs(s.load(block)), largest);
    }
    rest.iter().fold(s.max_of_lanes(largest), |largest, x| largest.max(x.abs()))
}

/// The sum of `x * rescale - mean` over the line, or of its squares.
#[inline(always)]
fn moment<S: Simd, const SQUARES: bool>(s: S, line: &[f32], rescale: f32, mean: f32) -> f64 {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut total = 0.0;
    for run in blocks.chunks(F32_TERMS) {
        let mut sum = s.splat(0.0);
        for block in run {
            let term = s.sub(s.mul(s.load(block), s.splat(rescale)), s.splat(mean));
            sum = s.add(sum, if SQUARES { s.mul(term, term) } else { term });
        }
        total += f64::from(s.sum_of_lanes(sum));
    }
    for x in rest {
        let term = x * rescale - mean;
        total += f64::from(if SQUARES { term * term } else { term });
    }
    total
}

#[inline(always)]
fn normalize<S: Simd>(
    s: S,
    line: &mut [f32],
    [rescale, mean, factor]: [f32; 3],
    [scales, shifts]: [Option<&[f32]>; 2],
) {
    fn blocks_of(list: Option<&[f32]>, len: usize) -> Option<&[Block]> {
        list.map(|list| &list.as_chunks().0[..len])
    }

    let (blocks, rest) = line.as_chunks_mut::<LANES>();
    let lists = [blocks_of(scales, blocks.len()), blocks_of(shifts, blocks.len())];
    for (at, block) in blocks.iter_mut().enumerate() {
        let centred = s.sub(s.mul(s.load(block), s.splat(rescale)), s.splat(mean));
        let mut value = s.mul(centred, s.splat(factor));
        if let Some(scales) = lists[0] {
            value = s.mul(value, s.load(&scales[at]));
        }
        if let Some(shifts) = lists[1] {
            value = s.add(value, s.load(&shifts[at]));
        }
        s.store(value, block);
    }
    for (x, at) in rest.iter_mut().zip(blocks.len() * LANES..) {
        let scaled = (*x * rescale - mean) * factor * scales.map_or(1.0, |scales| scales[at]);
        *x = shifts.map_or(scaled, |shifts| scaled + shifts[at]);
    }
}
