//! Lists the tilings that a step could run with, each with its memory and its cost.

use cloister_graph::DType;
use cloister_kernels::{CachedAttention, Convolution, LANES, Winograd};

use super::costs::{self, CostModel, TILE_PANELS};
use super::residency::Residency;
use super::tiling::{ThreadShare, Tiling};
use crate::ALIGN;
use crate::step::{BlockMatrix, Conv, ConvWeights, RecurrentLayer, Task};

/// The two sizes of sub-layers that are tried. A large one still fits in the L2 cache, so its
/// weights are there when their decryption ends.
const LARGE_SUBLAYER_BYTES: usize = 256 << 10;
const SMALL_SUBLAYER_BYTES: usize = 32 << 10;
/// The size of the sub-layers of a language model's matrices.
const BLOCK_SUBLAYER_BYTES: usize = 192 << 10;
/// The limits that are tried for the tiles in a pass of Winograd's algorithm.
const WINOGRAD_PASS_TILES: [usize; 7] = [6, 12, 24, 36, 54, 100, 200];

/// What a step's tilings depend on, besides the step itself.
#[derive(Clone, Copy)]
pub(super) struct TilingContext<'a> {
    pub residency: &'a Residency,
    pub resident_end: usize,
    pub threads: usize,
    pub costs: CostModel,
}

impl TilingContext<'_> {
    /// Calls `offer` with each way to run `task`, which writes `written` bytes.
    pub fn tilings(&self, task: &Task, written: usize, offer: &mut impl FnMut(Tiling)) {
        let share = ThreadShare { count: 1, ..ThreadShare::default() };
        let basic =
            Tiling { share, count: 1, cost: self.costs.of_moving(written), ..Tiling::default() };
        match task {
            Task::Conv(conv) => self.conv_tilings(conv, offer),
            Task::Load { section } => {
                offer(Tiling {
                    cost: basic.cost + self.costs.of_decrypting(self.streamed(*section)),
                    ..basic
                });
            }
            Task::Lookup(lookup) => {
                for target in [LARGE_SUBLAYER_BYTES, SMALL_SUBLAYER_BYTES] {
                    let blocks = (target / lookup.row_bytes).clamp(1, lookup.rows);
                    let window = self.window(lookup.section, blocks * lookup.row_bytes);
                    let (count, streamed) =
                        (lookup.rows.div_ceil(blocks), self.streamed(lookup.section));
                    let scans = if streamed == 0 { 1 } else { count };
                    let cost = scans as f64 * basic.cost + self.costs.of_decrypting(streamed);
                    let scratch = lookup.row_bytes.next_multiple_of(ALIGN);
                    offer(Tiling { blocks, count, scratch, window, cost, ..basic });
                }
            }
            Task::Trees(ensemble) => {
                for target in [LARGE_SUBLAYER_BYTES, SMALL_SUBLAYER_BYTES] {
                    let blocks = (target / ensemble.page_bytes).clamp(1, ensemble.pages);
                    let window = self.window(ensemble.section, blocks * ensemble.page_bytes);
                    let (count, shared) = (
                        ensemble.pages.div_ceil(blocks),
                        ensemble.input_bytes().next_multiple_of(ALIGN),
                    );
                    let cost = count as f64 * basic.cost
                        + self.costs.of_decrypting(self.streamed(ensemble.section));
                    offer(Tiling { blocks, count, shared, window, cost, ..basic });
                }
            }
            &Task::Attention { ref attention, heads } => {
                for threads in [1, self.threads] {
                    let blocks = heads.div_ceil(threads);
                    let share = ThreadShare { blocks, cells: 1, count: heads.div_ceil(blocks) };
                    let cost = task.operations() / (2 * LANES * heads) as f64 * blocks as f64
                        + sync_cost(share);
                    offer(Tiling { share, scratch: attention.scratch_len() * 4, cost, ..basic });
                }
            }
            Task::Linear { matrix, rows } => {
                let shared = rows * matrix.gemm().staged_len() * size_of::<f32>();
                let panels = (BLOCK_SUBLAYER_BYTES / matrix.panel_bytes()).max(1);
                let cost = task.operations() / (2 * LANES) as f64;
                self.block_tilings(matrix, Tiling { shared, blocks: panels, cost, ..basic }, offer);
            }
            Task::Embedding { table, rows } => {
                let shared = (table.depth * size_of::<f32>()).next_multiple_of(ALIGN);
                let blocks = table.scan_panels(*rows);
                self.block_tilings(table, Tiling { shared, blocks, ..basic }, offer);
            }
            Task::SelfAttention(attention) if attention.page_offset.is_none() => {
                let pages = attention.len.div_ceil(CachedAttention::PAGE_TOKENS);
                offer(Tiling { scratch: pages * attention.kernel.page_bytes(), ..basic });
            }
            Task::Recurrent(layer) => {
                let cost = task.operations() / (2 * LANES) as f64;
                self.recurrent_tilings(layer, Tiling { cost, ..basic }, offer);
            }
            _ => offer(basic),
        }
    }

    /// Offers `widest`, and the same with the smallest window, for one thread and for all.
    fn block_tilings(&self, matrix: &BlockMatrix, widest: Tiling, offer: &mut impl FnMut(Tiling)) {
        let (all, decrypting) = (matrix.panels(), self.streamed(matrix.section));
        for (threads, blocks) in [(1, 1), (1, widest.blocks), (self.threads, widest.blocks)] {
            let share = ThreadShare { blocks: all.div_ceil(threads), cells: 1, count: threads };
            let count = share.blocks.div_ceil(blocks);
            let work = widest.cost + self.costs.of_decrypting(decrypting);
            let cost =
                (work + self.costs.of_moving(0) * all.div_ceil(blocks) as f64) / threads as f64;
            let window = self.window(matrix.section, blocks * matrix.panel_bytes());
            offer(Tiling { share, blocks, count, window, cost: cost + sync_cost(share), ..widest });
        }
    }

    /// Offers to bring in the weights once, and to stream them again for each time step.
    fn recurrent_tilings(
        &self,
        layer: &RecurrentLayer,
        basic: Tiling,
        offer: &mut impl FnMut(Tiling),
    ) {
        let (panel, scratch) = (layer.panel_bytes(), layer.kernel.scratch_len() * size_of::<f32>());
        let wide = (LARGE_SUBLAYER_BYTES / panel).max(1).next_multiple_of(TILE_PANELS);
        let basic = Tiling { blocks: wide, scratch: scratch.next_multiple_of(ALIGN), ..basic };
        let once =
            layer.section.map_or(0.0, |section| self.costs.of_decrypting(self.streamed(section)));
        if once > 0.0 || layer.section.is_none() {
            let shared = layer.panels() * panel;
            offer(Tiling {
                shared,
                cost: basic.cost + once + self.costs.of_moving(shared),
                ..basic
            });
        }
        let Some(section) = layer.section else { return };
        for blocks in [wide, 1] {
            let (count, window) =
                (layer.panels().div_ceil(blocks), self.window(section, blocks * panel));
            let each = once + self.costs.of_moving(0) * count as f64;
            let cost = basic.cost + layer.steps as f64 * each;
            offer(Tiling { blocks, count, window, cost, ..basic });
        }
    }

    /// The bytes of `section` that are not resident.
    fn streamed(&self, section: usize) -> usize {
        self.residency.len(section) - self.residency.held(section, self.resident_end).len()
    }

    /// The window for sub-layers of `part` bytes. A sub-layer may start anywhere in a chunk, and
    /// only whole chunks can be decrypted. Resident weights get a window too, so that a server can
    /// evict them without planning again.
    fn window(&self, section: usize, part: usize) -> usize {
        let (chunk, len) = (self.residency.chunk_len, self.residency.len(section));
        (part.next_multiple_of(chunk) + chunk).min(len.next_multiple_of(ALIGN))
    }

    fn conv_tilings(&self, conv: &Conv, offer: &mut impl FnMut(Tiling)) {
        let layer = &conv.layer;
        let (all_blocks, depth) = (layer.output.blocks(), layer.depth());
        let channel_bytes = layer.window.taps() * LANES * size_of::<f32>();
        let sizes = [LARGE_SUBLAYER_BYTES, SMALL_SUBLAYER_BYTES].map(|target| {
            match target / (depth * channel_bytes) {
                fit @ TILE_PANELS.. => (fit / TILE_PANELS * TILE_PANELS, depth),
                0 if layer.groups == 1 && !matches!(conv.weights, ConvWeights::Computed { .. }) => {
                    (1, ((target / channel_bytes / LANES).max(1) * LANES).min(depth))
                }
                fit => (fit.max(1), depth),
            }
        });
        let mut finish = |winograd, share: ThreadShare, (blocks, channels): (usize, usize)| {
            let blocks = blocks.min(share.blocks);
            let count = share.blocks.div_ceil(blocks) * depth.div_ceil(channels);
            self.offer_priced(
                conv,
                Tiling { winograd, share, blocks, channels, count, ..Tiling::default() },
                offer,
            );
        };
        let pixels = layer.output.batch * layer.output.pixels();
        for share in self.shares(layer, all_blocks, pixels).filter(|_| !conv.residual_last) {
            for size in [sizes[0], sizes[1], (TILE_PANELS, depth)] {
                finish(None, share, size);
            }
        }
        if !conv.supports_winograd() {
            return;
        }
        for share in self.shares(layer, all_blocks, Winograd::tile_count(layer)) {
            let mut last = 0;
            for tiles in
                WINOGRAD_PASS_TILES.map(|most| share.cells.div_ceil(share.cells.div_ceil(most)))
            {
                if std::mem::replace(&mut last, tiles) != tiles {
                    finish(Some(tiles), share, (sizes[0].0.max(TILE_PANELS), depth));
                    finish(Some(tiles), share, (1, depth));
                }
            }
        }
    }

    /// The splits to try: one thread, or all threads by blocks, by cells or by both.
    fn shares(
        &self,
        layer: &Convolution,
        blocks: usize,
        cells: usize,
    ) -> impl Iterator<Item = ThreadShare> {
        let threads = self.threads;
        let strips = blocks.div_ceil(TILE_PANELS).min(threads);
        let grids = [(1, 1), (threads, 1), (1, threads), (strips, threads / strips)];
        let grid_count = if threads == 1 {
            1
        } else if layer.is_depthwise() {
            2
        } else {
            4
        };
        grids.into_iter().take(grid_count).map(move |(down, across)| {
            let (own, part) = (blocks.div_ceil(down), cells.div_ceil(across));
            ThreadShare {
                blocks: own,
                cells: part,
                count: blocks.div_ceil(own) * cells.div_ceil(part),
            }
        })
    }

    /// Fills in the memory and the cost of `tiling`, and offers it with streamed weights and, where
    /// that could pay, with preloaded ones.
    fn offer_priced(&self, conv: &Conv, mut tiling: Tiling, offer: &mut impl FnMut(Tiling)) {
        let (layer, share) = (&conv.layer, tiling.share);
        let part = |channels| tiling.blocks * channels * layer.window.taps() * LANES;
        let bytes = part(conv.channels_before(tiling.channels)) * conv.dtype.size();
        // Widened weights are staged after the kernel's own scratch.
        let staged = if conv.dtype == DType::Float32 { 0 } else { part(tiling.channels) };
        let own = match tiling.winograd {
            Some(tiles) => Winograd::new(*layer, tiles, tiling.blocks).scratch_len(),
            None => layer.scratch_len(),
        };
        tiling.scratch = (own.next_multiple_of(LANES) + staged) * size_of::<f32>();
        let cost = self.costs.of_share(conv, &tiling) + sync_cost(share);
        let passes = tiling.winograd.map_or(1, |tiles| share.cells.div_ceil(tiles));
        // How much weight data one thread goes through, as a multiple of the layer's weights.
        let rounds = (passes * share.blocks) as f64 / layer.output.blocks() as f64;
        match conv.weights {
            ConvWeights::Computed { matrix, stack } => {
                let packing = rounds * (matrix.outputs * matrix.depth) as f64;
                offer(Tiling {
                    window: bytes.next_multiple_of(ALIGN),
                    cost: stack as f64 * (cost + packing),
                    ..tiling
                });
            }
            ConvWeights::Loaded => offer(Tiling { cost, ..tiling }),
            ConvWeights::Stored { section } => {
                let once = self.costs.of_decrypting(self.streamed(section));
                offer(Tiling {
                    window: self.window(section, bytes),
                    cost: cost + rounds * once,
                    ..tiling
                });
                if once > 0.0
                    && (passes > 1 || share.count * share.blocks >= 2 * layer.output.blocks())
                {
                    let preloaded = self.residency.len(section).next_multiple_of(ALIGN);
                    offer(Tiling {
                        shared: preloaded,
                        cost: cost + once / self.threads as f64 + sync_cost(share),
                        ..tiling
                    });
                }
            }
        }
    }
}

fn sync_cost(share: ThreadShare) -> f64 {
    if share.count > 1 { costs::THREAD_SYNC } else { 0.0 }
}
