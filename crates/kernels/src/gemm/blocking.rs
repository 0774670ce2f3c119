//! Cache blocking: the loops around the microkernel. From the outside in, they go over:
//!
//! - *bands* of output pixels, whose input stays in the L2 cache;
//! - *strips* of output channels, as wide as a tile;
//! - *passes* over the input channels, whose weights stay in the cache;
//! - *tiles* of a few pixels, whose sums stay in registers.

use std::ops::Range;
use std::ptr;

use super::dispatch::next_tile_panels;
use super::indirection;
use super::operands::{Convolution, Epilogue, Panels, Residual};
use super::tiles::{ConvTile, tile_limits};
use crate::element::Element;
use crate::simd::{Kernel, Simd};
use crate::{Activation, ImageLayout, LANES, OutputRegion, WindowAxis};

/// A band's input is read once for each panel, so it should stay in the L2 cache.
const BAND_INPUT_BYTES: usize = 192 << 10;
/// Each band reads all weights again, so it should not be smaller than this.
const MIN_BAND_PIXELS: usize = 54;
/// The entries in a band's table: as a rule, and at most, unless a single tile needs more.
const TABLE_LEN: usize = 4096;
const MAX_TABLE_LEN: usize = 32 << 10;
/// About the most weights of one output channel in a pass. Each tile reads them again.
const PASS_DEPTH: usize = 1024;

/// Blocks of outputs that are activated together, while they are still in the cache.
pub(super) const ACTIVATED_BLOCKS: usize = 8;

/// The most pixels in a band.
pub(super) fn max_band_pixels(layer: &Convolution) -> usize {
    let in_cache = BAND_INPUT_BYTES / (layer.depth().max(1) * size_of::<f32>());
    let entries = 1 + layer.window.taps();
    let in_table = (TABLE_LEN / entries).max(MIN_BAND_PIXELS.min(MAX_TABLE_LEN / entries));
    in_cache.max(MIN_BAND_PIXELS).min(in_table).max(1).next_multiple_of(6)
}

/// Whether the faster microkernel for 1×1 filters without padding applies.
#[inline(always)]
fn is_pointwise(layer: &Convolution) -> bool {
    let Convolution { input, output, window, groups, layout, .. } = *layer;
    let is_inside = |axis: WindowAxis, outputs: usize, extent| {
        axis.size == 1 && axis.pad_before == 0 && axis.position(outputs - 1, 0) < extent
    };
    window.volume.is_none()
        && is_inside(window.rows, output.height, input.height)
        && is_inside(window.columns, output.width, input.width)
        && input.strides(layout).channel == 1
        && (groups == 1 || layer.depth().is_multiple_of(LANES))
}

/// Convolution by the direct algorithm, as opposed to Winograd's.
pub(super) struct DirectConv<'a, 'b, E: Element> {
    pub layer: &'a Convolution,
    pub input: &'a [E],
    pub panels: &'a Panels<'a, E>,
    pub epilogue: &'a Epilogue<'a, E::Sum>,
    pub is_transposed: bool,
    pub table: &'a mut [u32],
    pub output: &'a mut OutputRegion<'b>,
}

/// Output channels of one group that a tile computes together: whole blocks, or some lanes of a
/// block that several groups share.
struct Strip {
    group: usize,
    blocks: Range<usize>,
    lanes: Range<usize>,
}

impl<E: Element> Kernel for DirectConv<'_, '_, E> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let (pixels, blocks) = (self.output.cells(), self.panels.blocks.clone());
        let bands = pixels.len().div_ceil(max_band_pixels(self.layer));
        let step = pixels.len().div_ceil(bands.max(1)).max(1).next_multiple_of(6);
        let end = self.layer.output.channels.min(blocks.end * LANES);
        let is_last = self.panels.channels.end == self.layer.depth();
        let activation = if is_last { self.epilogue.activation } else { Activation::Identity };
        let (clamp, rest) = activation.split_clamp();
        for start in pixels.clone().step_by(step) {
            let band = start..pixels.end.min(start + step);
            match self.is_transposed {
                true => indirection::fill_transposed(self.layer, band.clone(), self.table),
                false => indirection::fill(self.layer, band.clone(), self.table),
            }
            let (mut channel, mut finished) = (blocks.start * LANES, blocks.start);
            while channel < end {
                let strip =
                    self.strip_at(channel, const { tile_limits::<S>() }.max_panels(band.len()));
                channel = (strip.blocks.end - 1) * LANES + strip.lanes.end;
                self.run_strip(simd, &strip, band.len(), clamp);
                let whole = finished..channel / LANES;
                if rest != Activation::Identity
                    && (whole.len() >= ACTIVATED_BLOCKS || channel >= end)
                {
                    finished = whole.end;
                    self.output.for_each_slice(
                        whole,
                        band.clone(),
                        #[inline(always)]
                        |run| rest.apply(simd, run),
                    );
                }
            }
        }
    }
}

impl<E: Element> DirectConv<'_, '_, E> {
    fn strip_at(&self, channel: usize, max_blocks: usize) -> Strip {
        let Convolution { output, groups, .. } = *self.layer;
        let group = channel / (output.channels / groups);
        // The last group also takes the unused lanes of the last block.
        let group_end = match group + 1 {
            next if next == groups => output.blocks() * LANES,
            next => next * (output.channels / groups),
        };
        let (block, lane) = (channel / LANES, channel % LANES);
        let whole = (group_end / LANES).min(self.panels.blocks.end) - block;
        if lane == 0 && whole > 0 {
            let count = next_tile_panels(whole, max_blocks);
            Strip { group, blocks: block..block + count, lanes: 0..LANES }
        } else {
            let lanes = lane..LANES.min(group_end - block * LANES);
            Strip { group, blocks: block..block + 1, lanes }
        }
    }

    #[inline(always)]
    fn run_strip<S: Simd>(&mut self, simd: S, strip: &Strip, pixels: usize, clamp: [f32; 2]) {
        let (layer, channels) = (self.layer, self.panels.channels.clone());
        let taps = layer.window.taps();
        let panel_len = channels.len() * taps * LANES;
        let panel = (strip.blocks.start - self.panels.blocks.start) * panel_len;
        let plane_stride = layer.output.strides(ImageLayout::Blocked).block;
        let first_plane = strip.blocks.start * plane_stride;
        let group_start = strip.group * layer.depth();
        let passes = (channels.len() * taps).div_ceil(PASS_DEPTH);
        let step = channels.len().div_ceil(passes).next_multiple_of(LANES);

        for start in channels.clone().step_by(step) {
            let end = channels.end.min(start + step);
            let clamp =
                if end == channels.end { clamp } else { Activation::Identity.split_clamp().0 };
            let output = self.output.start::<E::Sum>().wrapping_add(first_plane);
            let weights = &self.panels.weights[panel + (start - channels.start) * taps * LANES..];
            let prefetch = if end == channels.end {
                self.panels.weights.as_ptr().wrapping_add(panel + strip.blocks.len() * panel_len)
            } else {
                weights.as_ptr().wrapping_add(step * taps * LANES)
            };
            let mut tile = ConvTile::<E> {
                input: self.input.as_ptr(),
                strides: layer.input.strides(layer.layout),
                channels: group_start + start..group_start + end,
                taps,
                is_pointwise: !self.is_transposed && is_pointwise(layer),
                is_regular: !self.is_transposed,
                table: self.table.as_ptr(),
                table_row: pixels,
                weights: weights.as_ptr(),
                panel_len,
                prefetch,
                bias: match self.epilogue.bias {
                    Some(bias) if start == 0 => bias[strip.blocks.start * LANES..].as_ptr(),
                    _ => ptr::null(),
                },
                initial: match (start, self.epilogue.residual) {
                    (0, Residual::None) => ptr::null(),
                    (0, Residual::Separate(residual)) => residual[first_plane..].as_ptr(),
                    _ => output,
                },
                output,
                plane_stride,
                lanes: strip.lanes.clone(),
                clamp,
            };
            // Tiles of nearly equal size: 49 pixels are 4 × 6 + 5 × 5, never 8 × 6 + 1.
            let tiles = pixels.div_ceil(S::TILE_ROWS);
            let (size, larger) = (pixels / tiles, pixels % tiles);
            for (size, tiles) in [(size + 1, larger), (size, tiles - larger)] {
                // SAFETY: `Convolution::check` has compared each slice with the geometry, the
                // table was filled from that geometry for `pixels` pixels, and the sizes add up
                // to `pixels`. The strip's blocks and the pass's channels lie within `panels`,
                // and the region owns those blocks of the band's pixels.
                unsafe { tile.run_and_advance(simd, tiles, [size, strip.blocks.len()]) };
            }
        }
    }
}
