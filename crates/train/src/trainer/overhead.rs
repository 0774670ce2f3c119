//! Estimates the heap that a run's metadata takes: its graph, layers and labels. The sizes are
//! rounded up from measurements.

use cloister_engine::Planner;
use cloister_graph::{BlockFormat, DataSet, Model};

use crate::network::{Network, ParameterKind};

/// This much is covered by the process's fixed allowance, and is not charged to the budget.
const ALLOWANCE: usize = 1 << 20;
/// The bytes for each value of the step's graph.
const VALUE: usize = 240;
/// The bytes for each parameter, in the network and in the checkpoint's index.
const PARAMETER: usize = 400;
const COLUMN: usize = 64;
/// While a model is being loaded, its graph exists three times: as in the file, as imported, and as
/// the run reads it.
const LOADED_COPIES: usize = 3;

/// The bytes of metadata that are charged to the budget.
#[derive(Clone, Copy)]
pub(super) struct HeapOverhead {
    /// The peak while loading, before the pool exists.
    pub loading: usize,
    /// What stays allocated alongside the pool.
    pub held: usize,
}

impl HeapOverhead {
    /// `start` is the heap size of the initial model's labels, which the data set's may have
    /// replaced.
    pub fn of<'a>(
        (model, start): (&Model, usize),
        network: &Network,
        sets: impl Iterator<Item = &'a DataSet>,
    ) -> Self {
        let labels = model.labels.heap_bytes();
        let graph = Planner::description_bytes(model).0 - 2 * labels;
        // Loading and merging a matrix takes a panel in three forms, and its adapter.
        let converted =
            |index: usize| 3 * 4 * BlockFormat::PANEL_ROWS * network.parameters[index].depth;
        let merged = network.adapters.iter().map(|layer| {
            converted(layer.matrix)
                + layer.factors.map(|it| network.parameters[it].bytes).iter().sum::<usize>()
        });
        let in_blocks = (0..network.parameters.len())
            .filter(|&it| matches!(network.parameters[it].kind, ParameterKind::Blocks(_)));
        let layers = VALUE * network.is_used.len()
            + PARAMETER * network.parameters.len()
            + merged.chain(in_blocks.map(converted)).fold(0, usize::max);
        let (mut columns, mut classes, mut largest) = (0, 0, start);
        for set in sets {
            columns += set.columns.iter().map(|name| COLUMN + name.len()).sum::<usize>();
            // A table's columns are there once more in the map to the model's.
            let fitted = set.table.iter().flat_map(|table| table.columns.iter());
            columns += fitted.map(|column| 2 * column.heap_bytes()).sum::<usize>();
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
