//! The heap that a run's descriptions take. The sizes are rounded up from measurements.

use cloister_engine::Outline;
use cloister_graph::{DataSet, Model};

use crate::network::Network;

/// So much of it lies in the allowance beside the budget.
const ALLOWANCE: usize = 1 << 20;
/// A layer in the network, and a parameter there and in the state's index.
const LAYER: usize = 400;
const PARAMETER: usize = 400;
const COLUMN: usize = 64;
/// While a model is loaded, it exists as its file has it, as a draft, and as the run reads it.
const LOADED_COPIES: usize = 3;

/// What comes out of the budget.
#[derive(Clone, Copy)]
pub(super) struct Bookkeeping {
    /// Before the pool exists.
    pub loading: usize,
    /// Beside the pool.
    pub held: usize,
}

impl Bookkeeping {
    /// `start` is the heap of the starting model's labels, which the data's may have replaced.
    pub fn of<'a>(
        (model, start): (&Model, usize),
        network: &Network,
        sets: impl Iterator<Item = &'a DataSet>,
    ) -> Self {
        let labels = model.labels.heap_bytes();
        let graph = Outline::description_bytes(model).0 - 2 * labels;
        let layers = LAYER * network.layers.len() + PARAMETER * network.parameters.len();
        let (mut columns, mut classes, mut largest) = (0, 0, start);
        for set in sets {
            columns += set.columns.iter().map(|name| COLUMN + name.len()).sum::<usize>();
            classes += set.labels.heap_bytes();
            largest = largest.max(set.labels.heap_bytes());
        }
        // One description at a time is in memory a second time, while it is parsed or written.
        let texts = 2 * (start + columns) + classes + largest;
        let loading = LOADED_COPIES * graph + layers + texts;
        let held = graph + layers + columns + 2 * labels;
        Self { loading: loading.saturating_sub(ALLOWANCE), held: held.saturating_sub(ALLOWANCE) }
    }
}
