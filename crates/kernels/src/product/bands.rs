//! The loops around the register tile: band of pixels, panel, pass over channels, tile.

use std::ops::Range;
use std::ptr;

use super::tile::Tile;
use super::{Convolution, Epilogue, Panels, Residual, offsets};
use crate::simd::{Kernel, Simd};
use crate::{Activation, LANES, Layout};

/// A band's input is read once for each panel, so it should stay in the L2 cache.
const BAND_INPUT_BYTES: usize = 192 << 10;
/// The most entries in a band's table, unless a single tile needs more.
const TABLE_LEN: usize = 4096;
/// Weights for each output in one pass. A pass is read once for each tile.
const PASS_DEPTH: usize = 1024;

pub(super) fn band_pixels(layer: &Convolution) -> usize {
    let cached = BAND_INPUT_BYTES / (layer.depth().max(1) * size_of::<f32>());
    let listed = TABLE_LEN / (1 + layer.window.taps());
    let most = cached.max(54).min(listed).max(6);
    let pixels = (layer.output.batch * layer.output.pixels()).max(1);
    pixels.div_ceil(pixels.div_ceil(most)).next_multiple_of(6).min(pixels)
}

pub(super) struct Bands<'a> {
    pub layer: &'a Convolution,
    pub input: &'a [f32],
    pub panels: &'a Panels<'a>,
    pub epilogue: &'a Epilogue<'a>,
    pub table: &'a mut [u32],
    pub output: &'a mut [f32],
}

/// Output channels of one group that a tile computes together: whole blocks, or some lanes of a
/// block that several groups share.
struct Strip {
    group: usize,
    blocks: Range<usize>,
    lanes: Range<usize>,
}

impl Kernel for Bands<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let output = self.layer.output;
        let (pixels, step) = (output.batch * output.pixels(), band_pixels(self.layer));
        let end = output.channels.min(self.panels.blocks.end * LANES);
        for start in (0..pixels).step_by(step) {
            let band = start..pixels.min(start + step);
            offsets::fill(self.layer, band.clone(), self.table);
            let mut channel = self.panels.blocks.start * LANES;
            while channel < end {
                let strip = self.strip_at(channel, S::TILE_PANELS);
                channel = (strip.blocks.end - 1) * LANES + strip.lanes.end;
                self.run_strip(simd, &strip, band.len());
            }
        }
    }
}

impl Bands<'_> {
    fn strip_at(&self, channel: usize, most_blocks: usize) -> Strip {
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
            let count = if whole >= most_blocks { most_blocks } else { whole.min(2) };
            Strip { group, blocks: block..block + count, lanes: 0..LANES }
        } else {
            let lanes = lane..LANES.min(group_end - block * LANES);
            Strip { group, blocks: block..block + 1, lanes }
        }
    }

    #[inline(always)]
    fn run_strip<S: Simd>(&mut self, simd: S, strip: &Strip, pixels: usize) {
        let (layer, given) = (self.layer, self.panels.channels.clone());
        let taps = layer.window.taps();
        let panel_len = given.len() * taps * LANES;
        let panel = (strip.blocks.start - self.panels.blocks.start) * panel_len;
        let plane = layer.output.strides(Layout::Blocked).block;
        let first_plane = strip.blocks.start * plane;
        let group_start = strip.group * layer.depth();
        let passes = (given.len() * taps).div_ceil(PASS_DEPTH);
        let step = given.len().div_ceil(passes).next_multiple_of(LANES);

        for start in given.clone().step_by(step) {
            let end = given.end.min(start + step);
            let activation =
                if end == layer.depth() { self.epilogue.activation } else { Activation::Identity };
            let (clamp, rest) = activation.split();
            let output = self.output[first_plane..].as_mut_ptr();
            let weights = &self.panels.weights[panel + (start - given.start) * taps * LANES..];
            let ahead = if end == given.end {
                self.panels.weights.as_ptr().wrapping_add(panel + strip.blocks.len() * panel_len)
            } else {
                weights.as_ptr().wrapping_add(step * taps * LANES)
            };
            let mut tile = Tile {
                input: self.input.as_ptr(),
                strides: layer.input.strides(layer.layout),
                channels: group_start + start..group_start + end,
                taps,
                table: self.table.as_ptr(),
                table_row: pixels,
                weights: weights.as_ptr(),
                panel_len,
                ahead,
                bias: match self.epilogue.bias {
                    Some(bias) if start == 0 => bias[strip.blocks.start * LANES..].as_ptr(),
                    _ => ptr::null(),
                },
                seed: match (start, self.epilogue.residual) {
                    (0, Residual::None) => ptr::null(),
                    (0, Residual::Separate(residual)) => residual[first_plane..].as_ptr(),
                    _ => output,
                },
                output,
                plane,
                lanes: strip.lanes.clone(),
                clamp,
            };
            // Tiles of nearly equal size: 49 pixels are 4 × 6 + 5 × 5, never 8 × 6 + 1.
            let tiles = pixels.div_ceil(S::TILE_PIXELS);
            let (size, larger) = (pixels / tiles, pixels % tiles);
            for index in 0..tiles {
                let size = size + usize::from(index < larger);
                // SAFETY: `Convolution::check` has compared each slice with the geometry, the
                // table was filled from that geometry for `pixels` pixels, and the sizes add up
                // to `pixels`. The strip's blocks and the pass's channels lie within `panels`.
                unsafe { tile.run_and_advance(simd, size, strip.blocks.len()) };
            }
            if rest != Activation::Identity {
                self.activate(rest, strip, pixels, plane);
            }
        }
    }

    /// Finishes a strip while it is still in the cache.
    #[inline(always)]
    fn activate(&mut self, activation: Activation, strip: &Strip, pixels: usize, plane: usize) {
        let whole = strip.lanes.len() == LANES;
        for block in strip.blocks.clone() {
            for run in self.table[..pixels].chunk_by(|&a, &b| whole && b - a == LANES as u32) {
                let start = block * plane + run[0] as usize + strip.lanes.start;
                activation.apply(&mut self.output[start..][..run.len() * strip.lanes.len()]);
            }
        }
    }
}
