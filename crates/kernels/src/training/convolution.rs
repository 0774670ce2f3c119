//! The gradient of a convolution's weights, and the transposed weights for that of its input.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::Block;
use crate::gemm::{Microkernel, TileLimits, dispatch};
use crate::simd::{Kernel, Simd};
use crate::{Convolution, ImageLayout, Isa, LANES, Panels};

/// About this many pixels are summed in registers before they are added to memory. They stay in the
/// L1 cache for all taps, and a short sum loses few digits.
const RUN_PIXELS: usize = 224;

impl Convolution {
    /// Adds the gradient of the weights of output `blocks` to `sums`, which is laid out like their
    /// panels. It takes the layer's `input` and the `gradient` of its output.
    pub fn add_weight_gradient(
        &self,
        isa: Isa,
        [input, gradient]: [&[f32]; 2],
        blocks: Range<usize>,
        sums: &mut [f32],
    ) {
        // The microkernel's raw pointers rely on these checks.
        assert!(self.layout == ImageLayout::Blocked && self.input.batch == self.output.batch);
        assert!(input.len() >= self.input.len(ImageLayout::Blocked));
        assert!(
            gradient.len() >= self.output.len(ImageLayout::Blocked)
                && blocks.end <= self.output.blocks()
        );
        if self.is_grouped() {
            return self.add_grouped_weight_gradient(isa, [input, gradient], blocks, sums);
        }
        isa.run_reproducible(WeightGradient {
            layer: self,
            input,
            gradient,
            blocks,
            sums: sums.as_chunks_mut().0,
        });
    }

    /// Repacks panels for the [`transposed`](Self::transposed) layer, in which input and output
    /// channels swap roles. It fills `out` with that layer's panels from block `first` on.
    pub fn transpose_weights(
        &self,
        Panels { weights, blocks, .. }: &Panels,
        first: usize,
        out: &mut [f32],
    ) {
        let (taps, channels) = (self.window.taps(), self.input.channels);
        let outputs = self.output.channels.min(blocks.end * LANES) - blocks.start * LANES;
        let (from, to) = (weights.as_chunks::<LANES>().0, out.as_chunks_mut::<LANES>().0);
        for (panel, start) in to.chunks_mut(outputs * taps).zip((first * LANES..).step_by(LANES)) {
            for (output, rows) in panel.chunks_mut(taps).enumerate() {
                let from = &from[(output / LANES * channels + start) * taps..];
                rows.fill([0.0; LANES]);
                for (lane, weights) in
                    from.chunks(taps).take(LANES.min(channels - start)).enumerate()
                {
                    for (row, weight) in rows.iter_mut().zip(weights) {
                        row[lane] = weight[output % LANES];
                    }
                }
            }
        }
    }
}

struct WeightGradient<'a> {
    layer: &'a Convolution,
    input: &'a [f32],
    gradient: &'a [f32],
    blocks: Range<usize>,
    sums: &'a mut [Block],
}

/// A few input channels by a few blocks of outputs, for one tap.
struct GradientTile<'a> {
    /// The first pixel of the tile's first input channel.
    input: *const f32,
    /// The first pixel of the gradient's first block.
    gradient: *const f32,
    /// The numbers of images, rows and columns to sum over.
    counts: [usize; 3],
    /// The strides along those three in the input.
    from: [usize; 3],
    /// The strides along those three in the gradient.
    to: [usize; 3],
    /// The stride between blocks of the gradient.
    plane: usize,
    /// Starts with the tile's first sum.
    sums: &'a mut [Block],
    /// The strides in `sums` between channels, and between blocks.
    sum_strides: [usize; 2],
}

impl Kernel for WeightGradient<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let output = self.layer.output;
        let (images, rows) =
            ((RUN_PIXELS / output.pixels()).max(1), RUN_PIXELS.div_ceil(output.width));
        for image in (0..output.batch).step_by(images) {
            for row in (0..output.height).step_by(rows) {
                self.add_run(simd, image..output.batch.min(image + images), row..row + rows);
            }
        }
    }
}

impl WeightGradient<'_> {
    #[inline(always)]
    fn add_run<S: Simd>(&mut self, simd: S, images: Range<usize>, band: Range<usize>) {
        let Convolution { input, output, window, .. } = *self.layer;
        let (from, to, taps) = (
            input.strides(ImageLayout::Blocked),
            output.strides(ImageLayout::Blocked),
            window.taps(),
        );
        let TileLimits { rows: max_channels, panels: max_blocks, .. } =
            <GradientTile as Microkernel<S>>::LIMITS;
        for block in self.blocks.clone().step_by(max_blocks) {
            let blocks = max_blocks.min(self.blocks.end - block);
            for first in (0..input.channels).step_by(LANES) {
                let channels = LANES.min(input.channels - first);
                for tap in 0..taps {
                    let (down, across) = (tap / window.columns.size, tap % window.columns.size);
                    let rows =
                        window.rows.outputs_with_tap_inside(down, input.height, output.height);
                    let rows = rows.start.max(band.start)..rows.end.min(band.end);
                    let columns =
                        window.columns.outputs_with_tap_inside(across, input.width, output.width);
                    if rows.is_empty() || columns.is_empty() {
                        continue;
                    }
                    let source = window.rows.position(rows.start, down) * input.width
                        + window.columns.position(columns.start, across);
                    let target =
                        block * to.block + (rows.start * output.width + columns.start) * LANES;
                    let (tiles, mut channel) = (channels.div_ceil(max_channels), first);
                    for index in 0..tiles {
                        let size = (channels + index) / tiles;
                        let row =
                            ((block - self.blocks.start) * input.channels + channel) * taps + tap;
                        let tile = GradientTile {
                            input: self.input[images.start * from.image
                                + from.offset(channel)
                                + source * LANES..]
                                .as_ptr(),
                            gradient: self.gradient[images.start * to.image + target..].as_ptr(),
                            counts: [images.len(), rows.len(), columns.len()],
                            from: [
                                from.image,
                                window.rows.stride * input.width * LANES,
                                window.columns.stride * LANES,
                            ],
                            to: [to.image, output.width * LANES, LANES],
                            plane: to.block,
                            sums: &mut self.sums[row..],
                            sum_strides: [taps, input.channels * taps],
                        };
                        dispatch(simd, tile, size, blocks);
                        channel += size;
                    }
                }
            }
        }
    }
}

impl<S: Simd> Microkernel<S> for GradientTile<'_> {
    // A row is an input channel. With enough registers, 8 rows divide a block of channels evenly.
    const LIMITS: TileLimits = match S::TILE_PANELS {
        1 => TileLimits::of::<S>(),
        _ => TileLimits { rows: 8, panels: 2, single_row_panels: 2 },
    };

    #[inline(always)]
    fn launch<const CHANNELS: usize, const BLOCKS: usize>(self, simd: S) {
        simd.run(SizedGradientTile::<CHANNELS, BLOCKS>(self));
    }
}

struct SizedGradientTile<'a, const CHANNELS: usize, const BLOCKS: usize>(GradientTile<'a>);

impl<const CHANNELS: usize, const BLOCKS: usize> Kernel
    for SizedGradientTile<'_, CHANNELS, BLOCKS>
{
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let GradientTile { input, gradient, counts, from, to, plane, sums: out, sum_strides } =
            self.0;
        let mut sums = [[s.splat(0.0); BLOCKS]; CHANNELS];
        for image in 0..counts[0] {
            for row in 0..counts[1] {
                let mut x = input.wrapping_add(image * from[0] + row * from[1]);
                let mut dy = gradient.wrapping_add(image * to[0] + row * to[1]);
                for _ in 0..counts[2] {
                    let mut gradients = [s.splat(0.0); BLOCKS];
                    for block in 0..BLOCKS {
                        // SAFETY: the pixel is one of the output's, and so is the block.
                        gradients[block] = s.load(unsafe { &*dy.add(block * plane).cast() });
                    }
                    for channel in 0..CHANNELS {
                        // SAFETY: the tap lies on the input, and the channels in one of its blocks.
                        let value = unsafe { *x.add(channel) };
                        for block in 0..BLOCKS {
                            sums[channel][block] =
                                s.accumulate(value, gradients[block], sums[channel][block]);
                        }
                    }
                    (x, dy) = (x.wrapping_add(from[2]), dy.wrapping_add(LANES));
                }
            }
        }
        for channel in 0..CHANNELS {
            for block in 0..BLOCKS {
                let total = &mut out[channel * sum_strides[0] + block * sum_strides[1]];
                s.store(s.add(s.load(total), sums[channel][block]), total);
            }
        }
    }
}
