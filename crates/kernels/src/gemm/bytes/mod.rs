//! Integer GEMM on *quads* of bytes, for instruction sets that multiply four bytes in each lane.
//!
//! A value minus its zero point does not fit in a byte. So the bytes are multiplied as they are,
//! and each sum is then corrected. For inputs `x` and weights `w`, with zero points `a` and `b`:
//!
//! ```text
//! Σ (x - a)(w - b)  =  Σ x w  -  a Σ w  -  b Σ (x - a)
//! ```
//!
//! The terms wrap, so the result has the same bits as that of a GEMM on [`I16Pair`](crate::I16Pair).
//! Zero points are as secret as other values, and so a term is computed even if it is zero.
//!
//! A layer keeps the geometry and the buffers that it has with pairs, which makes a plan the same
//! on every instruction set. Quads fill half of those buffers, and the corrections follow them.
//!
//! | module | what it holds |
//! |---|---|
//! | `inputs` | packing of an image, with `Σ (x - a)` for each pixel |
//! | `weights` | packing of weights, with `a Σ w` for each output channel |
//! | `microkernel` | the inner loop |

mod inputs;
mod microkernel;
mod weights;

use std::ops::Range;
use std::ptr;

use bytemuck::cast_slice_mut;
use inputs::PixelWords;
use microkernel::ByteTile;
use weights::PackedWeights;

use super::blocking::{ACTIVATED_BLOCKS, max_band_pixels};
use super::dispatch::next_tile_panels;
use super::tiles::tile_limits;
use super::{Convolution, Epilogue, Residual, indirection};
use crate::simd::{Kernel, Simd};
use crate::{ImageLayout, Isa, LANES, OutputRegion, QuantizedWeights};

/// The kernels take input channels in *runs* of 16, which are four quads or eight pairs.
const RUN_QUADS: usize = 4;
const RUN_PAIRS: usize = 8;
const CACHE_LINE: usize = 64;
/// More lines for each pixel would stall the tile that prefetches them.
const MAX_PREFETCH_LINES: usize = 4;

/// Like [`Panels`](super::Panels), with 8-bit weights as they are stored.
pub struct BytePanels<'a> {
    /// The weights of this part.
    pub weights: QuantizedWeights<'a>,
    /// The blocks of output channels in this part.
    pub blocks: Range<usize>,
    /// The input channels in this part. They count pairs, as those of the layer do.
    pub channels: Range<usize>,
}

impl Convolution {
    /// Like [`run_integer`](Self::run_integer), with the same result, for an input that
    /// [`ChannelPairing::run_quads`](crate::ChannelPairing::run_quads) made. The result is
    /// right only if [`Isa::has_byte_dot`] for these weights.
    ///
    /// The weights are packed into `staged`. It is enough if that could hold the same blocks as
    /// pairs, for this part's channels and at least 16, or else for all of the layer's.
    pub fn run_bytes(
        &self,
        isa: Isa,
        input: &[i32],
        panels: &BytePanels,
        epilogue: &Epilogue<i32>,
        (scratch, staged): (&mut [f32], &mut [i32]),
        output: &mut OutputRegion,
    ) {
        let BytePanels { weights, blocks, channels } = panels;
        self.check_part(input, [blocks, channels], epilogue, (output, 1));
        assert!(PixelWords::fit(self.input, self.layout, self.groups));
        assert!(weights.channels.div_ceil(2) == channels.len());
        assert!(weights.taps == self.window.taps());
        let table = cast_slice_mut(&mut scratch[..self.scratch_len()]);
        isa.run_integer(ByteConv { layer: self, input, panels, epilogue, staged, table, output });
    }
}

struct ByteConv<'a, 'b> {
    layer: &'a Convolution,
    input: &'a [i32],
    panels: &'a BytePanels<'a>,
    epilogue: &'a Epilogue<'a, i32>,
    staged: &'a mut [i32],
    table: &'a mut [u32],
    output: &'a mut OutputRegion<'b>,
}

impl Kernel for ByteConv<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // The condition is a constant, so no code is generated for the other sets.
        if const { S::BYTE_DOT.is_some() } {
            self.run_bands(simd);
        } else {
            panic!("this instruction set has no dot product of bytes");
        }
    }
}

impl ByteConv<'_, '_> {
    /// The loops are those of `blocking`, but for its passes: quads are small enough without.
    #[inline(always)]
    fn run_bands<S: Simd>(self, simd: S) {
        let Self { layer, input, panels, epilogue, staged, table, output } = self;
        let BytePanels { weights, blocks, channels } = panels;
        let (words, is_first) = (PixelWords::new(layer.input, layer.layout), channels.start == 0);
        // An image without pixels is all padding, for which any zero point will do.
        let has_pixels = layer.input.len(ImageLayout::Plain) > 0;
        let zero_point = if has_pixels { input[words.zero_point] as i8 } else { 0 };
        let mut packed = PackedWeights::new(simd, weights, blocks.len(), zero_point, staged);
        match epilogue.bias {
            _ if !is_first => packed.drop_pixel_sums(),
            Some(bias) => packed.add_bias(&bias[blocks.start * LANES..]),
            None => {}
        }

        let plane_stride = layer.output.strides(ImageLayout::Blocked).block;
        let padding = [i32::from_le_bytes([zero_point as u8; 4]); LANES];
        let pixels = output.cells();
        let bands = pixels.len().div_ceil(max_band_pixels(layer));
        let step = pixels.len().div_ceil(bands.max(1)).max(1).next_multiple_of(6);
        for start in pixels.clone().step_by(step) {
            let band = start..pixels.end.min(start + step);
            indirection::fill(layer, band.clone(), table);
            let max_panels = const { tile_limits::<S>() }.max_panels(band.len());
            let (mut block, mut finished) = (blocks.start, blocks.start);
            while block < blocks.end {
                let count = next_tile_panels(blocks.end - block, max_panels);
                let sums = output.start::<i32>().wrapping_add(block * plane_stride);
                // The next part's weights follow this one's, if they are resident.
                let panel = weights.bytes.len() / blocks.len();
                let next = weights.bytes.len() + (block - blocks.start) * panel;
                let lines = (count * panel / CACHE_LINE).div_ceil(band.len());
                let lines = if band.end == pixels.end { lines.min(MAX_PREFETCH_LINES) } else { 0 };
                let tile = ByteTile {
                    prefetch: (weights.bytes.as_ptr().wrapping_add(next), lines),
                    input: input.as_ptr(),
                    words,
                    padding: &padding,
                    runs: channels.start / RUN_PAIRS..channels.end.div_ceil(RUN_PAIRS),
                    taps: weights.taps,
                    table: table.as_ptr(),
                    table_row: band.len(),
                    weights: packed.part(block - blocks.start, count),
                    initial: match epilogue.residual {
                        Residual::None if is_first => ptr::null(),
                        Residual::Separate(all) if is_first => all[block * plane_stride..].as_ptr(),
                        _ => sums,
                    },
                    output: sums,
                    plane_stride,
                };
                // SAFETY: `run_bytes` has compared each slice with the geometry, and the table was
                // filled from that geometry for this band. The region owns these blocks of it.
                unsafe { tile.run_band(simd) };
                block += count;
                let is_due = block - finished >= ACTIVATED_BLOCKS || block == blocks.end;
                if is_due && channels.end == layer.depth() {
                    let (_, activation) = epilogue.activation.split_clamp();
                    output.for_each_slice(
                        std::mem::replace(&mut finished, block)..block,
                        band.clone(),
                        #[inline(always)]
                        |run| activation.apply(simd, run),
                    );
                }
            }
        }
    }
}
