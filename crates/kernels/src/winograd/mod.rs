//! 3×3 convolution by Winograd's F(4×4, 3×3): 36 multiplications for 16 outputs instead of 144.
//!
//! Transformed weights are four times larger, so they are made on the fly, a few at a time, and
//! never leave the cache. A *pass* takes a range of tiles through all weights:
//!
//! ```text
//! input ─▶ tiles   [chunk of channels][36][tile][channel] ─┐
//! panel ─▶ weights [6 of the 36][panel][channel][16]      ─┴▶ sums [panel][36][tile][16] ─▶ output
//! ```

mod formulas;
mod transforms;

use std::ops::Range;

use transforms::{Inputs, Outputs, Weights};

use crate::dense::Dense;
use crate::simd::{Kernel, Simd, strip_panels};
use crate::{Convolution, Epilogue, ImageLayout, Isa, LANES, OutputRegion, Panels, WindowAxis};

/// The side of a tile of outputs, and that of its inputs.
const SIDE: usize = 4;
const WIDE: usize = SIDE + 2;
const POINTS: usize = WIDE * WIDE;
/// Channels whose weights are transformed together.
const CHUNK: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Winograd {
    layer: Convolution,
    /// The most tiles in a pass, and the most panels that are multiplied together.
    tiles: usize,
    panels: usize,
}

/// Some tiles of a region.
#[derive(Clone)]
pub struct WinogradPass {
    tiles: Range<usize>,
    /// The first of the input channels that the scratch holds transformed.
    transformed: Option<usize>,
}

impl Winograd {
    pub const TILE_SIDE: usize = SIDE;

    /// Whether the algorithm can compute `layer`.
    pub fn supports(layer: &Convolution) -> bool {
        let supports = |axis: WindowAxis| (axis.size, axis.stride, axis.dilation) == (3, 1, 1);
        let depth = layer.depth();
        let groups_suit = layer.input.channels == layer.output.channels
            && (depth.is_multiple_of(LANES) || LANES.is_multiple_of(depth));
        supports(layer.window.rows)
            && supports(layer.window.columns)
            && (layer.groups == 1 || groups_suit)
            && layer.layout == ImageLayout::Blocked
    }

    /// For passes of up to `tiles`, and parts of up to `blocks`.
    pub fn new(layer: Convolution, tiles: usize, blocks: usize) -> Self {
        assert!(Self::supports(&layer) && tiles > 0 && blocks > 0);
        let most =
            if layer.groups == 1 { blocks } else { blocks.min(layer.depth().div_ceil(LANES)) };
        Self { layer, tiles, panels: strip_panels(most, 4) }
    }

    /// The tiles of the whole batch.
    pub fn tile_count(layer: &Convolution) -> usize {
        layer.output.batch * layer.output.height.div_ceil(SIDE) * layer.output.width.div_ceil(SIDE)
    }

    /// The input channels that each block of outputs is multiplied with. Groups that share a
    /// block run as one, with zeros between them.
    pub fn input_span(layer: &Convolution) -> usize {
        if layer.groups == 1 { layer.depth() } else { layer.depth().max(LANES) }
    }

    pub fn scratch_len(&self) -> usize {
        self.tiles_len() + self.sums_len() + self.weights_len()
    }

    /// All of `output`, in cells of one tile.
    pub fn region<'a>(&self, output: &'a mut [f32]) -> OutputRegion<'a> {
        OutputRegion::new(output, self.layer.output, SIDE)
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
        self.layer.check(input, panels, epilogue, (output, SIDE));
        assert!(panels.channels.len() == self.layer.depth() && pass.tiles.len() <= self.tiles);
        assert!(output.cells().start <= pass.tiles.start && pass.tiles.end <= output.cells().end);
        isa.run(Multiply { winograd: self, input, pass, panels, epilogue, scratch, output });
    }

    /// The channels in a chunk, as they are stored.
    fn width(&self) -> usize {
        Self::input_span(&self.layer).next_multiple_of(LANES).min(CHUNK)
    }

    /// From one point of the tiles to the next. The odd line spreads them over the cache's sets.
    fn tiles_point(&self) -> usize {
        ((self.tiles * self.width() / LANES) | 1) * LANES
    }

    fn sums_point(&self) -> usize {
        (self.tiles | 1) * LANES
    }

    fn tiles_len(&self) -> usize {
        Self::input_span(&self.layer).div_ceil(CHUNK) * POINTS * self.tiles_point()
    }

    fn sums_len(&self) -> usize {
        self.panels * POINTS * self.sums_point()
    }

    fn weights_panel(&self) -> usize {
        (self.width() + 1) * LANES
    }

    fn weights_len(&self) -> usize {
        WIDE * self.panels * self.weights_panel()
    }
}

struct Multiply<'a, 'b> {
    winograd: &'a Winograd,
    input: &'a [f32],
    pass: &'a mut WinogradPass,
    panels: &'a Panels<'a>,
    epilogue: &'a Epilogue<'a>,
    scratch: &'a mut [f32],
    output: &'a mut OutputRegion<'b>,
}

impl Kernel for Multiply<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { winograd, input, pass, panels, epilogue, scratch, output } = self;
        let (layer, span) = (&winograd.layer, Winograd::input_span(&winograd.layer));
        let (tiles, scratch) = scratch.split_at_mut(winograd.tiles_len());
        let (sums, weights) = scratch.split_at_mut(winograd.sums_len());
        let (panel_len, sums_panel) = (layer.depth() * 9 * LANES, POINTS * winograd.sums_point());
        let mut block = panels.blocks.start;
        while block < panels.blocks.end {
            let first = if layer.groups == 1 { 0 } else { block * LANES / span * span };
            let channels = first..layer.input.channels.min(first + span);
            if pass.transformed.replace(first) != Some(first) {
                let blocks = first / LANES..channels.end.div_ceil(LANES);
                simd.run(Inputs { winograd, input, blocks, tiles: pass.tiles.clone(), out: tiles });
            }
            let end = if layer.groups == 1 { usize::MAX } else { channels.end.div_ceil(LANES) };
            let count = strip_panels(
                end.min(panels.blocks.end) - block,
                S::TILE_PANELS.min(winograd.panels),
            );
            let raw = &panels.weights[(block - panels.blocks.start) * panel_len..];
            for start in (0..channels.len()).step_by(CHUNK) {
                let depth = CHUNK.min(channels.len() - start);
                let dense = Dense {
                    stack: WIDE,
                    rows: pass.tiles.len(),
                    depth,
                    panels: count,
                    input: [winograd.tiles_point(), winograd.width()],
                    weights: [count * winograd.weights_panel(), winograd.weights_panel()],
                    output: [winograd.sums_point(), LANES, sums_panel],
                    accumulates: start > 0,
                };
                for row in 0..WIDE {
                    let channels = start..start + depth;
                    simd.run(Weights { winograd, raw, panels: count, channels, row, out: weights });
                    let point = start / CHUNK * POINTS + row * WIDE;
                    let sums = &mut sums[row * WIDE * winograd.sums_point()..];
                    dense.run(simd, &tiles[point * winograd.tiles_point()..], weights, sums);
                }
            }
            for (block, sums) in (block..block + count).zip(sums.chunks(sums_panel)) {
                simd.run(Outputs {
                    winograd,
                    sums,
                    block,
                    tiles: pass.tiles.clone(),
                    epilogue,
                    output,
                });
            }
            block += count;
        }
    }
}
