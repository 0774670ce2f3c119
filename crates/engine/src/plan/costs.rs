//! The cost model. Its unit is a cycle of a core that does one 16-lane multiply-add per cycle.
//!
//! The figures are rounded from profiles. They depend on shapes alone, so that a plan is the same
//! on every machine.

use cloister_graph::DType;
use cloister_kernels::{Convolution, ImageShape, LANES, Winograd};

use super::tiling::Tiling;
use crate::step::{Conv, Task};

/// Handing a step to other threads, and waiting for them.
pub(super) const THREAD_SYNC: f64 = 6000.0;
/// Starting any step or sub-layer.
const CALL: f64 = 300.0;
/// The widest GEMM microkernel takes this many panels, and is slower with fewer.
pub(super) const TILE_PANELS: usize = 4;
/// The slowdown with fewer.
const NARROW_TILE: f64 = 1.1;
/// How much data stays in the L2 cache.
const PLAN_CACHE_BYTES: f64 = 448.0 * 1024.0;

/// Winograd's transforms, for each block: of one point of a tile of inputs, of a tile of sums, and
/// of one point of the weights of one input channel.
const INPUT_POINT: f64 = 7.2;
const OUTPUT_TILE: f64 = 200.0;
const WEIGHT_POINT: f64 = 3.0;

pub(super) fn of_decrypting(bytes: usize) -> f64 {
    0.6 * bytes as f64
}

pub(super) fn of_moving(bytes: usize) -> f64 {
    CALL + bytes as f64 / 4.0
}

/// The cost of one thread's share of `conv`, for one matrix of weights and without decryption.
pub(super) fn of_share(conv: &Conv, tiling: &Tiling) -> f64 {
    let Convolution { input, window, groups, .. } = conv.layer;
    let [blocks, cells, taps] =
        [tiling.share.blocks, tiling.share.cells, window.taps()].map(|n| n as f64);
    let depth = conv.layer.depth() as f64;
    let is_narrow = tiling.blocks < TILE_PANELS.min(tiling.share.blocks) && cells > 1.0;
    let slowdown = if is_narrow { NARROW_TILE } else { 1.0 };
    let widening = if conv.dtype == DType::Float32 { 0.0 } else { 2.0 * blocks * depth * taps };
    // Weights come from beyond the cache, and so does the input, once for each sub-layer.
    let fetching = 4.0 * blocks * depth * taps;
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

/// The extra cost of computing `output` in `bands` bands of `rows` rows, each of which starts
/// `advance` rows below the last.
pub(super) fn of_bands(
    task: &Task,
    output: ImageShape,
    [rows, advance]: [usize; 2],
    bands: usize,
) -> f64 {
    let row = (output.batch * output.blocks() * output.width) as f64;
    let (row, unit, weights) = match task {
        Task::Conv(conv) => {
            let layer = &conv.layer;
            let weights = output.blocks() * LANES * conv.depth * layer.window.taps();
            let (products, unit) = match conv.supports_winograd() {
                true => (0.1 * Winograd::point_count(layer) as f64, Winograd::TILE_SIDE),
                false => (layer.window.taps() as f64, 1),
            };
            (row * products * layer.depth() as f64, unit, weights * conv.dtype.size())
        }
        _ => (row * 12.0, 1, 0),
    };
    let repeated = rows.next_multiple_of(unit).saturating_sub(advance) as f64;
    (bands - 1) as f64 * (row * repeated + of_decrypting(weights) + 2.0 * CALL)
}
