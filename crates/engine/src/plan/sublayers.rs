//! Cutting a layer into sub-layers, so that its weights pass through a small window.

use cloister_graph::DType;
use cloister_kernels::{Convolution, LANES};

use super::Residency;
use crate::step::{Task, Weights};

/// How generously the working memory is laid out, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Comfort {
    /// All weights are resident, and need no window.
    Resident,
    Roomy,
    Lean,
}

impl Comfort {
    pub const ALL: [Self; 3] = [Self::Resident, Self::Roomy, Self::Lean];
}

/// The size of a step's sub-layers, and the memory that it needs besides its tensors.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cut {
    /// Blocks of outputs, or rows of a table.
    pub blocks: usize,
    /// Input channels. Fewer than all only if `blocks` is one, so that weights are read in order.
    pub channels: usize,
    pub count: usize,
    pub scratch: usize,
    pub window: usize,
}

/// A roomy sub-layer is still in the L2 cache when its decryption ends.
const ROOMY_BYTES: usize = 256 << 10;
const LEAN_BYTES: usize = 32 << 10;
/// The widest register tile takes this many panels, and is worth a window this much larger.
const TILE_PANELS: usize = 4;
const TILE_BYTES: usize = 1280 << 10;

impl Cut {
    pub(super) fn new(task: &Task, comfort: Comfort, residency: &Residency) -> Self {
        // A part starts anywhere in a chunk, and only whole chunks can be decrypted.
        let window = |section, part: usize| match comfort {
            Comfort::Resident => 0,
            _ => (part.next_multiple_of(residency.chunk_len) + residency.chunk_len)
                .min(residency.len(section)),
        };
        let target = if comfort == Comfort::Lean { LEAN_BYTES } else { ROOMY_BYTES };
        match task {
            Task::Product(product) => {
                let layer = &product.layer;
                let mut cut = Self::of_layer(layer, target);
                if let Weights::Computed { .. } = product.weights {
                    (cut.channels, cut.count) = (layer.depth(), 1);
                }
                let part = |channels| cut.blocks * channels * layer.window.taps() * LANES;
                let bytes = part(product.channels_before(cut.channels)) * product.dtype.size();
                // Widened weights are staged after the kernel's own scratch.
                let staged = if product.dtype == DType::Float32 { 0 } else { part(cut.channels) };
                cut.scratch = (layer.scratch_len().next_multiple_of(LANES) + staged) * 4;
                cut.window = match product.weights {
                    Weights::Stored { section } => window(section, bytes),
                    Weights::Computed { .. } => bytes,
                };
                cut
            }
            Task::Lookup(lookup) => {
                let blocks = (target / lookup.row_bytes).clamp(1, lookup.rows);
                let window = window(lookup.section, blocks * lookup.row_bytes);
                let count = lookup.rows.div_ceil(blocks);
                Self { blocks, channels: 0, count, scratch: lookup.row_bytes, window }
            }
            _ => Self { count: 1, ..Self::default() },
        }
    }

    fn of_layer(layer: &Convolution, target: usize) -> Self {
        let (all_blocks, depth) = (layer.output.blocks(), layer.depth());
        let channel_bytes = layer.window.taps() * LANES * size_of::<f32>();
        let panel_bytes = depth * channel_bytes;
        let one_tile = target == ROOMY_BYTES && TILE_PANELS * panel_bytes <= TILE_BYTES;
        let (blocks, channels) = match target / panel_bytes {
            fit @ TILE_PANELS.. => (fit / TILE_PANELS * TILE_PANELS, depth),
            _ if one_tile => (TILE_PANELS, depth),
            0 if layer.groups == 1 => (1, (target / channel_bytes / LANES).max(1) * LANES),
            fit => (fit.max(1), depth),
        };
        let (blocks, channels) = (blocks.min(all_blocks), channels.min(depth));
        let count = all_blocks.div_ceil(blocks) * depth.div_ceil(channels);
        Self { blocks, channels, count, ..Self::default() }
    }
}
