//! Packs a quantized image into quads of signed bytes, where its pairs would be.
//!
//! Each pixel has its quads, then the sum of its values minus the zero point, and then the zero
//! point. All of those stay within the pixel's own words, so rows can be copied as rows of pairs.

use super::{RUN_PAIRS, RUN_QUADS};
use crate::image::Strides;
use crate::quantized::TO_LOW_BITS;
use crate::simd::{Block, Kernel, Simd};
use crate::{ChannelPairing, ImageLayout, ImageShape, Isa, LANES};

/// Where the words of a pixel lie, as offsets from its first.
#[derive(Clone, Copy)]
pub(super) struct PixelWords {
    pub strides: Strides,
    pub sum: usize,
    pub zero_point: usize,
}

impl ChannelPairing {
    /// Whether the output can hold quads instead. That takes one group, neighbouring channels, and
    /// enough of them to leave room for two more words.
    pub fn fits_quads(&self) -> bool {
        PixelWords::fit(self.output(), self.layout, self.groups)
    }

    /// Like [`run`](Self::run), for [`Convolution::run_bytes`](crate::Convolution::run_bytes).
    /// Panics unless it [`fits_quads`](Self::fits_quads).
    pub fn run_quads(&self, isa: Isa, input: &[f32], zero_point: f32, output: &mut [i32]) {
        assert!(self.fits_quads());
        isa.run(QuadKernel { pairing: self, input, zero_point, output });
    }
}

impl PixelWords {
    pub fn new(pairs: ImageShape, layout: ImageLayout) -> Self {
        let (strides, quads) = (pairs.strides(layout), Self::quads(pairs));
        Self { strides, sum: strides.offset(quads), zero_point: strides.offset(quads + 1) }
    }

    pub fn fit(pairs: ImageShape, layout: ImageLayout, groups: usize) -> bool {
        let is_contiguous = pairs.strides(layout).channel == 1;
        groups == 1 && is_contiguous && Self::quads(pairs) + 2 <= pairs.channels
    }

    fn quads(pairs: ImageShape) -> usize {
        pairs.channels.div_ceil(RUN_PAIRS) * RUN_QUADS
    }
}

struct QuadKernel<'a> {
    pairing: &'a ChannelPairing,
    input: &'a [f32],
    zero_point: f32,
    output: &'a mut [i32],
}

impl Kernel for QuadKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { pairing, input, zero_point, output } = self;
        let ChannelPairing { input: image, layout, signed, .. } = *pairing;
        let (from, words) = (image.strides(layout), PixelWords::new(pairing.output(), layout));
        let (to, whole, rest) = (words.strides, image.channels / LANES, image.channels % LANES);
        let shift = s.splat(if signed { TO_LOW_BITS } else { TO_LOW_BITS - 128.0 });
        // The bits of a shifted value are those of `TO_LOW_BITS` plus its signed byte.
        let mut shifted = [0.0; LANES];
        s.store(s.add(s.splat(zero_point), shift), &mut shifted);
        let zero_bits = shifted[0].to_bits() as i32;
        let all_zeros = zero_bits.wrapping_mul((image.blocks() * LANES) as i32);

        for item in 0..image.batch {
            for pixel in 0..image.pixels() {
                let input = &input[item * from.image + pixel * from.pixel..];
                let output = &mut output[item * to.image + pixel * to.pixel..];
                let mut sums = s.splat_i32(0);
                for run in 0..whole {
                    let values = input[run * from.block..].first_chunk().expect("a whole block");
                    let quads = &mut output[to.offset(run * RUN_QUADS)..];
                    sums = s.add_i32(sums, pack(s, values, shift, quads));
                }
                if rest > 0 {
                    let mut values = [zero_point; LANES];
                    values[..rest].copy_from_slice(&input[whole * from.block..][..rest]);
                    let quads = &mut output[to.offset(whole * RUN_QUADS)..];
                    sums = s.add_i32(sums, pack(s, &values, shift, quads));
                }
                let mut lanes = [0; LANES];
                s.store_i32(sums, &mut lanes);
                output[words.sum] =
                    lanes.into_iter().fold(0, i32::wrapping_add).wrapping_sub(all_zeros);
                output[words.zero_point] = i32::from(zero_bits as i8);
            }
        }
    }
}

/// Writes one run, and returns the bits of its shifted values.
#[inline(always)]
fn pack<S: Simd>(s: S, values: &Block, shift: S::Vector, quads: &mut [i32]) -> S::Integers {
    let bits = s.as_integers(s.add(s.load(values), shift));
    let quads = quads.first_chunk_mut::<RUN_QUADS>().expect("room for a run");
    s.store_low_bytes(bits, bytemuck::cast_mut(quads));
    bits
}
