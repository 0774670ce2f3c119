//! The ways to run one step: its algorithm, its shares for threads, and its sub-layers, whose
//! weights pass through a small window.

use cloister_graph::DType;
use cloister_kernels::{Convolution, LANES, Winograd};

use super::Residency;
use super::costs::{self, TILE_PANELS};
use crate::ALIGN;
use crate::step::{Product, Task, Weights};

/// The sizes of sub-layers. A roomy one is still in the L2 cache when its decryption ends.
const ROOMY_BYTES: usize = 256 << 10;
const LEAN_BYTES: usize = 32 << 10;
/// The most tiles in a pass of Winograd's algorithm.
const PASSES: [usize; 7] = [6, 12, 24, 36, 54, 100, 200];

/// A step's room holds `held`, and then a scratch and a window for each share.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cut {
    /// The tiles in a pass, if the algorithm is Winograd's.
    pub winograd: Option<usize>,
    pub share: Share,
    /// A sub-layer's blocks of outputs, or rows of a table.
    pub blocks: usize,
    /// Its input channels. Fewer than all only if `blocks` is one, so that weights are read in order.
    pub channels: usize,
    /// The sub-layers in a share.
    pub count: usize,
    /// All weights, if they are decrypted at once because they are needed several times.
    pub held: usize,
    pub scratch: usize,
    pub window: usize,
    pub cost: f64,
}

/// The most that one thread computes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    /// Blocks of outputs, or heads.
    pub blocks: usize,
    /// Pixels or tiles.
    pub cells: usize,
    pub count: usize,
}

/// What the choice depends on besides the step.
#[derive(Clone, Copy)]
pub(super) struct Means<'a> {
    pub residency: &'a Residency,
    pub resident_end: usize,
    pub threads: usize,
}

impl Cut {
    pub fn room(&self) -> usize {
        self.held + self.share.count * (self.scratch + self.window)
    }
}

impl Means<'_> {
    /// Offers each way to run `task`, which writes `written` bytes.
    pub fn cuts(&self, task: &Task, written: usize, offer: &mut impl FnMut(Cut)) {
        let share = Share { count: 1, ..Share::default() };
        let plain = Cut { share, count: 1, cost: costs::of_moving(written), ..Cut::default() };
        match task {
            Task::Product(product) => self.of_product(product, offer),
            Task::Load { section } => {
                offer(Cut {
                    cost: plain.cost + costs::of_decrypting(self.streamed(*section)),
                    ..plain
                });
            }
            Task::Lookup(lookup) => {
                for target in [ROOMY_BYTES, LEAN_BYTES] {
                    let blocks = (target / lookup.row_bytes).clamp(1, lookup.rows);
                    let window = self.window(lookup.section, blocks * lookup.row_bytes);
                    let (count, streamed) =
                        (lookup.rows.div_ceil(blocks), self.streamed(lookup.section));
                    let scans = if streamed == 0 { 1 } else { count };
                    let cost = scans as f64 * plain.cost + costs::of_decrypting(streamed);
                    let scratch = lookup.row_bytes.next_multiple_of(ALIGN);
                    offer(Cut { blocks, count, scratch, window, cost, ..plain });
                }
            }
            &Task::Attend { ref attention, heads } => {
                for threads in [1, self.threads] {
                    let blocks = heads.div_ceil(threads);
                    let share = Share { blocks, cells: 1, count: heads.div_ceil(blocks) };
                    let cost = task.operations() / (2 * LANES * heads) as f64 * blocks as f64
                        + handover(share);
                    offer(Cut { share, scratch: attention.scratch_len() * 4, cost, ..plain });
                }
            }
            _ => offer(plain),
        }
    }

    fn streamed(&self, section: usize) -> usize {
        self.residency.len(section) - self.residency.held(section, self.resident_end).len()
    }

    /// A part starts anywhere in a chunk, and only whole chunks can be decrypted. Resident weights
    /// get a window too, so that a server can give them up under a plan that it keeps.
    fn window(&self, section: usize, part: usize) -> usize {
        let (chunk, len) = (self.residency.chunk_len, self.residency.len(section));
        (part.next_multiple_of(chunk) + chunk).min(len.next_multiple_of(ALIGN))
    }

    fn of_product(&self, product: &Product, offer: &mut impl FnMut(Cut)) {
        let layer = &product.layer;
        let (all_blocks, depth) = (layer.output.blocks(), layer.depth());
        let channel_bytes = layer.window.taps() * LANES * size_of::<f32>();
        let sizes =
            [ROOMY_BYTES, LEAN_BYTES].map(|target| match target / (depth * channel_bytes) {
                fit @ TILE_PANELS.. => (fit / TILE_PANELS * TILE_PANELS, depth),
                0 if layer.groups == 1 && matches!(product.weights, Weights::Stored { .. }) => {
                    (1, ((target / channel_bytes / LANES).max(1) * LANES).min(depth))
                }
                fit => (fit.max(1), depth),
            });
        let mut finish = |winograd, share: Share, (blocks, channels): (usize, usize)| {
            let blocks = blocks.min(share.blocks);
            let count = share.blocks.div_ceil(blocks) * depth.div_ceil(channels);
            self.finish(
                product,
                Cut { winograd, share, blocks, channels, count, ..Cut::default() },
                offer,
            );
        };
        let pixels = layer.output.batch * layer.output.pixels();
        for share in self.shares(layer, all_blocks, pixels) {
            for size in [sizes[0], sizes[1], (TILE_PANELS, depth)] {
                finish(None, share, size);
            }
        }
        if !product.supports_winograd() {
            return;
        }
        for share in self.shares(layer, all_blocks, Winograd::tile_count(layer)) {
            let mut last = 0;
            for tiles in PASSES.map(|most| share.cells.div_ceil(share.cells.div_ceil(most))) {
                if std::mem::replace(&mut last, tiles) != tiles {
                    finish(Some(tiles), share, (sizes[0].0.max(TILE_PANELS), depth));
                    finish(Some(tiles), share, (1, depth));
                }
            }
        }
    }

    /// One thread, and all of them by blocks, by cells or by both.
    fn shares(
        &self,
        layer: &Convolution,
        blocks: usize,
        cells: usize,
    ) -> impl Iterator<Item = Share> {
        let threads = self.threads;
        let strips = blocks.div_ceil(TILE_PANELS).min(threads);
        let grids = [(1, 1), (threads, 1), (1, threads), (strips, threads / strips)];
        let usable = if threads == 1 {
            1
        } else if layer.is_depthwise() {
            2
        } else {
            4
        };
        grids.into_iter().take(usable).map(move |(down, across)| {
            let (own, part) = (blocks.div_ceil(down), cells.div_ceil(across));
            Share { blocks: own, cells: part, count: blocks.div_ceil(own) * cells.div_ceil(part) }
        })
    }

    /// Adds the memory and the cost.
    fn finish(&self, product: &Product, mut cut: Cut, offer: &mut impl FnMut(Cut)) {
        let (layer, share) = (&product.layer, cut.share);
        let part = |channels| cut.blocks * channels * layer.window.taps() * LANES;
        let bytes = part(product.channels_before(cut.channels)) * product.dtype.size();
        // Widened weights are staged after the kernel's own scratch.
        let staged = if product.dtype == DType::Float32 { 0 } else { part(cut.channels) };
        let own = match cut.winograd {
            Some(tiles) => Winograd::new(*layer, tiles, cut.blocks).scratch_len(),
            None => layer.scratch_len(),
        };
        cut.scratch = (own.next_multiple_of(LANES) + staged) * size_of::<f32>();
        let cost = costs::of_share(product, &cut) + handover(share);
        let passes = cut.winograd.map_or(1, |tiles| share.cells.div_ceil(tiles));
        // How many times over a share goes through as many weights as the layer has.
        let rounds = (passes * share.blocks) as f64 / layer.output.blocks() as f64;
        match product.weights {
            Weights::Computed { matrix, stack } => {
                let packing = rounds * (matrix.outputs * matrix.depth) as f64;
                offer(Cut {
                    window: bytes.next_multiple_of(ALIGN),
                    cost: stack as f64 * (cost + packing),
                    ..cut
                });
            }
            Weights::Stored { section } => {
                let once = costs::of_decrypting(self.streamed(section));
                offer(Cut {
                    window: self.window(section, bytes),
                    cost: cost + rounds * once,
                    ..cut
                });
                if once > 0.0
                    && (passes > 1 || share.count * share.blocks >= 2 * layer.output.blocks())
                {
                    let held = self.residency.len(section).next_multiple_of(ALIGN);
                    offer(Cut {
                        held,
                        cost: cost + once / self.threads as f64 + handover(share),
                        ..cut
                    });
                }
            }
        }
    }
}

fn handover(share: Share) -> f64 {
    if share.count > 1 { costs::HANDOVER } else { 0.0 }
}
