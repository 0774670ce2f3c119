//! The cost model. Its unit is the time of one 16-lane multiply-add.
//!
//! The figures are rounded from profiles on AVX2, where that is one cycle. They depend only on
//! shapes and on the instruction set, so that a plan never depends on a measurement.

use cloister_graph::DType;
use cloister_kernels::{Convolution, ImageShape, Isa, LANES, Winograd};

use super::tiling::Tiling;
use crate::step::{Conv, Task};

/// Handing a step to other threads, and waiting for them.
pub(super) const THREAD_SYNC: f64 = 6000.0;
/// Starting any step or sub-layer.
const CALL: f64 = 300.0;
/// The widest GEMM microkernel of any instruction set takes this many panels.
pub(super) const TILE_PANELS: usize = 4;
/// The slowdown of a microkernel that gets fewer panels than it could take.
const NARROW_TILE: f64 = 1.1;
/// How much data stays in the L2 cache.
const PLAN_CACHE_BYTES: f64 = 448.0 * 1024.0;

/// Winograd's transforms, for each block: of one point of a tile of inputs, of a tile of sums, and
/// of one point of the weights of one input channel.
const INPUT_POINT: f64 = 7.2;
const OUTPUT_TILE: f64 = 200.0;
const WEIGHT_POINT: f64 = 3.0;

/// What the costs depend on in an instruction set.
#[derive(Clone, Copy)]
pub(super) struct CostModel {
    /// The panels in its widest GEMM tile.
    tile_panels: usize,
    /// How much more it costs to move or decrypt a byte, because multiplying is that much faster.
    memory: f64,
}

impl CostModel {
    /// For bands and the smallest budget, which are the same on every CPU.
    pub const NEUTRAL: Self = Self { tile_panels: 1, memory: 1.0 };

    pub fn new(isa: Isa) -> Self {
        // Only a set with a whole block in each register has room for the widest tile. It does two
        // multiply-adds in a cycle, but its memory is no faster.
        let tile_panels = isa.tile_panels();
        Self { tile_panels, memory: if tile_panels == TILE_PANELS { 2.0 } else { 1.0 } }
    }

    pub fn of_decrypting(self, bytes: usize) -> f64 {
        0.6 * bytes as f64 * self.memory
    }

    pub fn of_moving(self, bytes: usize) -> f64 {
        CALL + bytes as f64 / 4.0 * self.memory
    }

    /// The cost of one thread's share of `conv`, for one matrix of weights and without decryption.
    pub fn of_share(self, conv: &Conv, tiling: &Tiling) -> f64 {
        let Convolution { input, window, groups, .. } = conv.layer;
        let [blocks, cells, taps] =
            [tiling.share.blocks, tiling.share.cells, window.taps()].map(|n| n as f64);
        let depth = conv.layer.depth() as f64;
        let is_narrow = tiling.blocks < self.tile_panels.min(tiling.share.blocks) && cells > 1.0;
        let slowdown = if is_narrow { NARROW_TILE } else { 1.0 };
        let widening = if conv.dtype == DType::Float32 { 0.0 } else { 2.0 * blocks * depth * taps };
        // Weights come from beyond the cache, and so does the input, once for each sub-layer.
        let fetching = 4.0 * blocks * depth * taps * self.memory;
        let parts = tiling.share.blocks.div_ceil(tiling.blocks) as f64;
        let calls = CALL * tiling.count as f64;
        let Some(most) = tiling.winograd else {
            let waste = if conv.layer.is_depthwise() { 1.0 } else { conv.layer.groups_per_block() };
            let rereading = parts * cells * (taps + depth / 16.0);
            return cells * blocks * (depth * taps * waste * slowdown + 8.0)
                + rereading
                + fetching
                + widening
                + calls;
        };
        let (span, points) =
            (depth * conv.layer.groups_per_block(), Winograd::point_count(&conv.layer) as f64);
        let passes = tiling.share.cells.div_ceil(most) as f64;
        let tiles = cells / passes;
        let transformed = if groups == 1 { input.blocks() as f64 } else { blocks };
        let hot = 4.0 * tiles * (points * span + 36.0 * LANES as f64);
        let slowdown = slowdown * (1.1 + 0.04 * (hot / PLAN_CACHE_BYTES).log2().clamp(0.0, 3.0));
        let products = points * (tiles.max(4.0) * (span + 4.0) * slowdown + 20.0);
        let pass = tiles * transformed * points * INPUT_POINT
            + blocks * (products + tiles * OUTPUT_TILE + span * points * WEIGHT_POINT);
        passes * (pass + fetching + widening + calls)
    }

    /// The extra cost of computing `output` in `bands` bands of `rows` rows, with its weights at hand.
    pub fn of_bands(self, task: &Task, output: ImageShape, rows: usize, bands: usize) -> f64 {
        let each = match task {
            Task::Conv(conv) => {
                let layer = &conv.layer;
                let weights = output.blocks() * LANES * conv.depth * layer.window.taps();
                let row = output.batch * output.blocks() * output.width * layer.depth();
                // The rows that Winograd's last tiles have beyond the band are wasted.
                let wasted = match conv.supports_winograd() {
                    true => {
                        let rows = rows.next_multiple_of(Winograd::TILE_SIDE) - rows;
                        0.1 * (rows * Winograd::point_count(layer)) as f64
                    }
                    false => 0.0,
                };
                row as f64 * wasted + self.of_moving(weights * size_of::<f32>())
            }
            _ => 0.0,
        };
        (bands - 1) as f64 * (each + 2.0 * CALL)
    }
}
