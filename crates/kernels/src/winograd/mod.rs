//! Convolution by Winograd's F(4×4, 3×3): 36 multiplications for 16 outputs instead of 144. Other
//! filters are split into `parts`: a 3×3 one with a stride of two takes 81, and a 5×5 one 121.
//!
//! Transformed weights are four times larger, so they are made on the fly, a few at a time, and
//! never leave the cache. A *pass* takes a range of tiles through all weights:
//!
//! ```text
//! input ─▶ tiles   [chunk of channels][point][tile][channel] ─┐
//! panel ─▶ weights [row of points][panel][channel][16]       ─┴▶ sums [panel][36][tile][16]
//! ```

mod formulas;
mod parts;
mod strip;
mod transforms;
mod weights;

use std::ops::Range;

use parts::{parts, point_count, points};
use strip::Strip;
use transforms::{InputTransform, OutputTransform};

use crate::gemm::next_tile_panels;
use crate::simd::{Kernel, Simd};
use crate::{Convolution, Epilogue, ImageLayout, Isa, LANES, OutputRegion, Panels, WindowAxis};

/// The side of a tile of outputs.
const OUTPUT_SIDE: usize = 4;
/// The side of the tile of inputs that it is computed from.
const INPUT_SIDE: usize = OUTPUT_SIDE + 2;
/// The elements of a transformed tile. Each is a GEMM of its own.
const POINTS: usize = INPUT_SIDE * INPUT_SIDE;
/// Channels whose weights are transformed together.
const CHUNK: usize = 64;
/// The largest side and stride of a filter. They bound the scratch.
const MAX_SIDE: usize = 7;
const MAX_STRIDE: usize = 2;

/// A convolution that runs by Winograd's algorithm, with the sizes of its scratch buffers.
#[derive(Clone, Copy, Debug)]
pub struct Winograd {
    layer: Convolution,
    /// The most tiles in a pass, and the most panels that are multiplied together.
    tiles: usize,
    panels: usize,
    /// The points of all parts of the filter, along the rows and along the columns.
    points: [usize; 2],
    /// The input channels that are transformed together: the fewest whole groups in whole blocks.
    span: usize,
    residual_last: bool,
}

/// A range of tiles that go through all weights together, with its state between calls.
#[derive(Clone)]
pub struct WinogradPass {
    tiles: Range<usize>,
    /// If the scratch holds transformed inputs, the first of their channels.
    transformed: Option<usize>,
}

impl Winograd {
    /// The side of a tile, in output pixels.
    pub const TILE_SIDE: usize = OUTPUT_SIDE;

    /// Whether the algorithm can compute `layer`, with far fewer multiplications.
    pub fn supports(layer: &Convolution) -> bool {
        let Convolution { input, output, window, groups, layout } = *layer;
        let supports = |axis: WindowAxis| {
            axis.size <= MAX_SIDE && axis.stride <= MAX_STRIDE && axis.dilation == 1
        };
        supports(window.rows)
            && supports(window.columns)
            && window.volume.is_none()
            && (groups == 1 || input.channels == output.channels)
            && layout == ImageLayout::Blocked
            && 3 * Self::point_count(layer) < 2 * OUTPUT_SIDE * OUTPUT_SIDE * window.taps()
    }

    /// The multiplications for one tile, one input channel and one output channel.
    pub fn point_count(layer: &Convolution) -> usize {
        point_count(layer.window.rows) * point_count(layer.window.columns)
    }

    /// For passes of up to `tiles` tiles, and calls with up to `blocks` panels. Panics unless
    /// [`supports`](Self::supports) accepts the layer.
    pub fn new(layer: Convolution, tiles: usize, blocks: usize) -> Self {
        assert!(Self::supports(&layer) && tiles > 0 && blocks > 0);
        let depth = layer.depth();
        let (max_panels, span) = match layer.groups {
            1 => (blocks, depth),
            _ if depth.is_multiple_of(LANES) => (blocks.min(depth / LANES), depth),
            _ => (1, (depth * LANES) >> depth.trailing_zeros()),
        };
        let points = [layer.window.rows, layer.window.columns].map(point_count);
        let span = span.min(layer.input.channels);
        Self {
            layer,
            tiles,
            panels: next_tile_panels(max_panels, 4),
            points,
            span,
            residual_last: false,
        }
    }

    /// With `residual_last`, the epilogue is `activation(bias + product) + residual`.
    pub fn with_residual_last(self, residual_last: bool) -> Self {
        Self { residual_last, ..self }
    }

    /// The number of tiles in the whole batch.
    pub fn tile_count(layer: &Convolution) -> usize {
        layer.output.batch
            * layer.output.height.div_ceil(OUTPUT_SIDE)
            * layer.output.width.div_ceil(OUTPUT_SIDE)
    }

    /// The length of the scratch slice that [`run`](Self::run) needs.
    pub fn scratch_len(&self) -> usize {
        self.tiles_len() + self.sums_len() + self.weights_len()
    }

    /// All of `output`, as a region whose cells are tiles.
    pub fn region<'a>(&self, output: &'a mut [f32]) -> OutputRegion<'a> {
        OutputRegion::new(output, self.layer.output, OUTPUT_SIDE)
    }

    /// The passes that cover `output`, of nearly equal size.
    pub fn passes(&self, output: &OutputRegion) -> impl Iterator<Item = WinogradPass> + use<> {
        let Range { start, end } = output.cells();
        let count = (end - start).div_ceil(self.tiles);
        let at = move |pass: usize| start + (end - start) * pass / count;
        (0..count)
            .map(move |pass| WinogradPass { tiles: at(pass)..at(pass + 1), transformed: None })
    }

    /// Computes the blocks of `panels`, which have all channels, for the tiles of `pass`.
    /// `scratch` must stay as it is from one call of a pass to the next.
    pub fn run(
        &self,
        isa: Isa,
        (input, pass): (&[f32], &mut WinogradPass),
        panels: &Panels,
        epilogue: &Epilogue,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.layer.check(input, panels, epilogue, (output, OUTPUT_SIDE));
        assert!(panels.channels.len() == self.layer.depth() && pass.tiles.len() <= self.tiles);
        assert!(output.cells().start <= pass.tiles.start && pass.tiles.end <= output.cells().end);
        isa.run(WinogradKernel { winograd: self, input, pass, panels, epilogue, scratch, output });
    }

    /// Whether several groups share a block of outputs. They run as one, with zero weights between
    /// them.
    fn shares_blocks(&self) -> bool {
        self.layer.groups > 1 && !self.layer.depth().is_multiple_of(LANES)
    }

    /// The input channels that a block of outputs is computed from.
    fn channels_of(&self, block: usize) -> Range<usize> {
        let (depth, all) = (self.layer.depth(), self.layer.input.channels);
        match self.layer.groups {
            1 => 0..all,
            _ => {
                block * LANES / depth * depth
                    ..((block + 1) * LANES).next_multiple_of(depth).min(all)
            }
        }
    }

    /// The channels in a chunk, padded to whole blocks.
    fn chunk_channels(&self) -> usize {
        self.span.next_multiple_of(LANES).min(CHUNK)
    }

    /// The distance from one point of the transformed inputs to the next. An odd number of cache
    /// lines spreads the points over the cache's sets.
    fn input_point_stride(&self) -> usize {
        ((self.tiles * self.chunk_channels() / LANES) | 1) * LANES
    }

    fn sum_point_stride(&self) -> usize {
        (self.tiles | 1) * LANES
    }

    fn tiles_len(&self) -> usize {
        self.span.div_ceil(CHUNK) * self.points[0] * self.points[1] * self.input_point_stride()
    }

    fn sums_len(&self) -> usize {
        self.panels * POINTS * self.sum_point_stride()
    }

    /// Zeroes the sums of the points that no part of the filter has.
    fn clear_unused_points(&self, sums: &mut [f32]) {
        let [rows, columns] = [self.layer.window.rows, self.layer.window.columns]
            .map(|axis| points(axis.size.div_ceil(axis.stride)));
        for (point, sums) in sums.chunks_mut(self.sum_point_stride()).enumerate() {
            let (row, column) = (point % POINTS / INPUT_SIDE, point % INPUT_SIDE);
            if !rows.contains(&row) || !columns.contains(&column) {
                sums.fill(0.0);
            }
        }
    }

    fn weight_panel_stride(&self) -> usize {
        (self.chunk_channels() + 1) * LANES
    }

    fn weights_len(&self) -> usize {
        INPUT_SIDE * self.panels * self.weight_panel_stride()
    }
}

struct WinogradKernel<'a, 'b> {
    winograd: &'a Winograd,
    input: &'a [f32],
    pass: &'a mut WinogradPass,
    panels: &'a Panels<'a>,
    epilogue: &'a Epilogue<'a>,
    scratch: &'a mut [f32],
    output: &'a mut OutputRegion<'b>,
}

impl Kernel for WinogradKernel<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { winograd, input, pass, panels, epilogue, scratch, output } = self;
        let (layer, span) = (&winograd.layer, winograd.span);
        let (tiles, scratch) = scratch.split_at_mut(winograd.tiles_len());
        let (sums, weights) = scratch.split_at_mut(winograd.sums_len());
        winograd.clear_unused_points(sums);
        let panel_len = layer.depth() * layer.window.taps();
        let mut block = panels.blocks.start;
        while block < panels.blocks.end {
            let channels = winograd.channels_of(block);
            let first = channels.start / span * span;
            if pass.transformed.replace(first) != Some(first) {
                let blocks = first / LANES..layer.input.channels.min(first + span).div_ceil(LANES);
                for down in parts(layer.window.rows) {
                    for across in parts(layer.window.columns) {
                        let (blocks, part, out) = (blocks.clone(), [down, across], &mut *tiles);
                        let tiles = pass.tiles.clone();
                        InputTransform { winograd, input, blocks, tiles, part, out }.launch(simd);
                    }
                }
            }
            let end = if layer.groups == 1 { usize::MAX } else { channels.end.div_ceil(LANES) };
            let count = next_tile_panels(
                end.min(panels.blocks.end) - block,
                S::TILE_PANELS.min(winograd.panels),
            );
            let raw = &panels.weights.as_chunks().0[(block - panels.blocks.start) * panel_len..];
            let strip = Strip { winograd, raw, block, panels: count, tiles: pass.tiles.len() };
            let mut start = channels.start;
            while start < channels.end {
                let end = channels.end.min(start + CHUNK - (start - first) % CHUNK);
                strip.multiply(simd, start..end, (tiles, first), weights, sums);
                start = end;
            }
            let sums = sums.chunks(POINTS * winograd.sum_point_stride());
            for (block, sums) in (block..block + count).zip(sums) {
                let tiles = pass.tiles.clone();
                simd.run(OutputTransform { winograd, sums, block, tiles, epilogue, output });
            }
            block += count;
        }
    }
}
