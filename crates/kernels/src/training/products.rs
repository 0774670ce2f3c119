//! The gradient of a convolution's weights, and the weights that carry gradients back.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::Block;
use crate::simd::{Kernel, Simd};
use crate::{Convolution, ImageLayout, Isa, LANES, Panels};

/// About so many pixels are summed in registers before they are added to memory. They stay in the
/// L1 cache for all taps, and a short sum loses few digits.
const RUN_PIXELS: usize = 224;

impl Convolution {
    /// Adds the gradient of the panels of `blocks` to `sums`.
    pub fn add_weight_gradient(
        &self,
        isa: Isa,
        [input, gradient]: [&[f32]; 2],
        blocks: Range<usize>,
        sums: &mut [f32],
    ) {
        // The tile reads through pointers. This is what keeps them in bounds.
        assert!(self.layout == ImageLayout::Blocked && self.input.batch == self.output.batch);
        assert!(input.len() >= self.input.len(ImageLayout::Blocked));
        assert!(
            gradient.len() >= self.output.len(ImageLayout::Blocked)
                && blocks.end <= self.output.blocks()
        );
        if self.is_grouped() {
            return self.add_grouped_weight_gradient(isa, [input, gradient], blocks, sums);
        }
        isa.run_reproducible(Gradient {
            layer: self,
            input,
            gradient,
            blocks,
            sums: sums.as_chunks_mut().0,
        });
    }

    /// Some panels as those of the transposed layer, whose channels are then their outputs.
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

struct Gradient<'a> {
    layer: &'a Convolution,
    input: &'a [f32],
    gradient: &'a [f32],
    blocks: Range<usize>,
    sums: &'a mut [Block],
}

/// Some input channels times some blocks of outputs, under one tap.
struct Tile<'a> {
    /// The first pixel of each: in the first channel, and in the first block.
    input: *const f32,
    gradient: *const f32,
    /// Images, rows and columns; and the distances between them in the two tensors.
    counts: [usize; 3],
    from: [usize; 3],
    to: [usize; 3],
    plane: usize,
    /// From the first sum on; and the distances to the next channel's and the next block's.
    sums: &'a mut [Block],
    apart: [usize; 2],
}

impl Kernel for Gradient<'_> {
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

impl Gradient<'_> {
    #[inline(always)]
    fn add_run<S: Simd>(&mut self, simd: S, images: Range<usize>, band: Range<usize>) {
        let Convolution { input, output, window, .. } = *self.layer;
        let (from, to, taps) = (
            input.strides(ImageLayout::Blocked),
            output.strides(ImageLayout::Blocked),
            window.taps(),
        );
        let (most_blocks, most_channels) =
            if S::TILE_PANELS > 1 { (2, 8) } else { (1, S::TILE_PIXELS) };
        for block in self.blocks.clone().step_by(most_blocks) {
            let blocks = most_blocks.min(self.blocks.end - block);
            for first in (0..input.channels).step_by(LANES) {
                let channels = LANES.min(input.channels - first);
                for tap in 0..taps {
                    let (down, across) = (tap / window.columns.size, tap % window.columns.size);
                    let rows = window.rows.touching(down, input.height, output.height);
                    let rows = rows.start.max(band.start)..rows.end.min(band.end);
                    let columns = window.columns.touching(across, input.width, output.width);
                    if rows.is_empty() || columns.is_empty() {
                        continue;
                    }
                    let source = window.rows.position(rows.start, down) * input.width
                        + window.columns.position(columns.start, across);
                    let target =
                        block * to.block + (rows.start * output.width + columns.start) * LANES;
                    let (tiles, mut channel) = (channels.div_ceil(most_channels), first);
                    for index in 0..tiles {
                        let size = (channels + index) / tiles;
                        let row =
                            ((block - self.blocks.start) * input.channels + channel) * taps + tap;
                        let tile = Tile {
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
                            apart: [taps, input.channels * taps],
                        };
                        match blocks {
                            2 if S::TILE_PANELS > 1 => tile.dispatch::<S, 2>(simd, size),
                            _ => tile.dispatch::<S, 1>(simd, size),
                        }
                        channel += size;
                    }
                }
            }
        }
    }
}

impl Tile<'_> {
    #[inline(always)]
    fn dispatch<S: Simd, const BLOCKS: usize>(self, simd: S, channels: usize) {
        match channels {
            1 => simd.run(Shaped::<1, BLOCKS>(self)),
            2 => simd.run(Shaped::<2, BLOCKS>(self)),
            3 if S::TILE_PIXELS > 2 => simd.run(Shaped::<3, BLOCKS>(self)),
            4 if S::TILE_PIXELS > 2 => simd.run(Shaped::<4, BLOCKS>(self)),
            5 if S::TILE_PIXELS > 2 => simd.run(Shaped::<5, BLOCKS>(self)),
            6 if S::TILE_PIXELS > 2 => simd.run(Shaped::<6, BLOCKS>(self)),
            7 if S::TILE_PANELS > 1 => simd.run(Shaped::<7, BLOCKS>(self)),
            8 if S::TILE_PANELS > 1 => simd.run(Shaped::<8, BLOCKS>(self)),
            _ => unreachable!("no tile has {channels} channels"),
        }
    }
}

struct Shaped<'a, const CHANNELS: usize, const BLOCKS: usize>(Tile<'a>);

impl<const CHANNELS: usize, const BLOCKS: usize> Kernel for Shaped<'_, CHANNELS, BLOCKS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Tile { input, gradient, counts, from, to, plane, sums: out, apart } = self.0;
        let mut sums = [[s.splat(0.0); BLOCKS]; CHANNELS];
        for image in 0..counts[0] {
            for row in 0..counts[1] {
                let mut x = input.wrapping_add(image * from[0] + row * from[1]);
                let mut dy = gradient.wrapping_add(image * to[0] + row * to[1]);
                for _ in 0..counts[2] {
                    let mut slopes = [s.splat(0.0); BLOCKS];
                    for block in 0..BLOCKS {
                        // SAFETY: the pixel is one of the output's, and so is the block.
                        slopes[block] = s.load(unsafe { &*dy.add(block * plane).cast() });
                    }
                    for channel in 0..CHANNELS {
                        // SAFETY: the tap lies on the input, and the channels in one of its blocks.
                        let value = s.splat(unsafe { *x.add(channel) });
                        for block in 0..BLOCKS {
                            sums[channel][block] =
                                s.accumulate(value, slopes[block], sums[channel][block]);
                        }
                    }
                    (x, dy) = (x.wrapping_add(from[2]), dy.wrapping_add(LANES));
                }
            }
        }
        for channel in 0..CHANNELS {
            for block in 0..BLOCKS {
                let held = &mut out[channel * apart[0] + block * apart[1]];
                s.store(s.add(s.load(held), sums[channel][block]), held);
            }
        }
    }
}
