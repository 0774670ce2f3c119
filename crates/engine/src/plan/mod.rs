//! Where everything lies while a model runs.
//!
//! ```text
//! budget  ┌────────┬──────────────────┬────────────────────────────────────────┬────────┐
//!         │ inputs │ resident weights │ activations, scratch, weights' windows │ unused │
//!         └────────┴──────────────────┴────────────────────────────────────────┴────────┘
//! ```
//!
//! A plan is for one set of input shapes. It is made in these stages:
//!
//! 1. `order` sorts the lowered steps to lower their peak memory.
//! 2. `bands` lists ways to lower it further, by running chains of layers on bands of rows.
//! 3. `aliases` removes the copies of concatenations and slices.
//! 4. `allocation` gives each tensor an offset. Each step then gets the fastest `tiling` that fits,
//!    among its `candidates` as priced by `costs`.
//! 5. The cheapest result wins, and `residency` fills the rest of the budget with weights.
//!
//! `tokens` makes the plan for generation from the same parts.

mod aliases;
mod allocation;
mod bands;
mod bookkeeping;
mod candidates;
mod costs;
mod layers;
mod lifetimes;
mod offsets;
mod order;
mod placement;
mod residency;
mod tiling;
mod tokens;

use std::ops::Range;

use allocation::{Allocation, TilingChoice};
use bands::{BandPlanner, Banding};
pub(crate) use bookkeeping::of_description;
use cloister_graph::{Data, Graph, Layout};
use costs::CostModel;
pub use layers::{Layer, Span};
pub use lifetimes::Buffer;
pub use offsets::pack;
pub(crate) use placement::{Location, Placement};
pub use residency::Residency;
pub(crate) use tiling::Tiling;
pub(crate) use tokens::RowStrides;
pub use tokens::TokenPlan;

use crate::lower::Fusion;
use crate::step::{Program, SlotId, Step, Task, TensorType};
use crate::{Bytes, Error, Isa, lower};

/// How many bandings are compared, counting from the first that fits.
const COMPARED_BANDINGS: usize = 3;

/// All that planning needs to know of a model. It needs no key and no weights.
pub struct Planner {
    description: cloister_graph::Model,
    /// The order in which its weights become resident as the budget grows.
    pub residency: Residency,
}

/// How to run a model within a budget, for one set of input shapes.
pub struct Plan {
    /// The shapes of the inputs, in the model's order.
    pub shapes: Vec<Vec<usize>>,
    pub(crate) steps: Vec<(Step, Placement)>,
    /// For each output, its bytes in the working memory, and its type and shape.
    pub outputs: Vec<(Range<usize>, TensorType)>,
    /// The length of the resident part of the pool.
    pub(crate) resident_end: usize,
    /// An estimate of the heap that the plan itself takes.
    pub heap_bytes: usize,
    /// The tensors' buffers, each with its offset.
    buffers: Vec<(usize, Buffer)>,
    /// The size of the inputs.
    pub inputs: Bytes,
    /// The heap that a very large graph needs for its description and for planning, beyond the
    /// fixed allowance. Usually zero.
    pub bookkeeping: Bytes,
    /// The working memory: activations, scratch, and the windows that weights stream through.
    pub working: Bytes,
    /// Weights that stay decrypted in the pool between runs.
    pub resident: Bytes,
    /// Weights that each run reads and decrypts again.
    pub streamed: Bytes,
}

/// The smallest budget that a model runs in. Every larger one works too.
pub struct MinimumBudget {
    /// That budget.
    pub budget: Bytes,
    /// The name of the layer that needs the most memory, and so sets it.
    pub layer: String,
}

/// A model's steps in their final order, with the bytes that no choice in the plan changes.
struct OrderedProgram {
    program: Program,
    inputs: usize,
    bookkeeping: usize,
}

impl Planner {
    /// For a model that is not sealed yet, and will have the default chunk size.
    pub fn new(description: cloister_graph::Model) -> Result<Self, Error> {
        Self::with_chunks(description, cloister_vault::CHUNK_LEN)
    }

    pub(crate) fn with_chunks(
        description: cloister_graph::Model,
        chunk_len: usize,
    ) -> Result<Self, Error> {
        let (lens, tied) = (description.weight_lens()?, tied_tables(&description));
        let residency = Residency::with_priority(&lens, chunk_len, &tied);
        Ok(Self { description, residency })
    }

    /// The model's graph, inputs and outputs.
    pub fn description(&self) -> &cloister_graph::Model {
        &self.description
    }

    /// The heap that holding `description` takes.
    pub fn description_bytes(description: &cloister_graph::Model) -> Bytes {
        Bytes(of_description(description))
    }

    /// The fastest plan on `isa` within `budget`, for inputs of `shapes`. It runs on any other too.
    ///
    /// Bands and algorithms are chosen as for one thread, so that `threads` changes no result.
    pub fn plan(
        &self,
        shapes: &[Vec<usize>],
        budget: Bytes,
        (isa, threads): (Isa, usize),
    ) -> Result<Plan, Error> {
        let costs = CostModel::new(isa);
        for lowered in self.lowerings(shapes) {
            let OrderedProgram { program, inputs, bookkeeping } = lowered?;
            let Some(room) = budget.0.checked_sub(inputs + bookkeeping) else { continue };
            let planner = BandPlanner::new(&program, &self.residency);
            let Some((allocation, mut choice)) = self.fastest(&planner, room, costs) else {
                continue;
            };
            if threads > 1 {
                choice = allocation.choose(&self.residency, room, (costs, threads), Some(&choice));
            }
            let plan = self.finish(allocation, &choice, room, [inputs, bookkeeping]);
            return Ok(Plan { shapes: shapes.to_vec(), ..plan });
        }
        let MinimumBudget { budget: needed, layer } = self.minimum(shapes)?;
        Err(Error::Budget { budget, needed, layer: Some(layer) })
    }

    /// Places every step, and fills what is left of `room` with resident weights.
    fn finish(
        &self,
        mut allocation: Allocation,
        choice: &TilingChoice,
        room: usize,
        [inputs, bookkeeping]: [usize; 2],
    ) -> Plan {
        let (workspaces, working) = allocation.repack(choice);
        let resident_end = self.residency.end_within(room.saturating_sub(working));
        let (resident, streamed) = self.residency.split(resident_end);
        let output = |(slot, (dtype, shape)): &(SlotId, TensorType)| {
            let start = allocation.range(*slot).start;
            (start..start + shape.iter().product::<usize>() * dtype.size(), (*dtype, shape.clone()))
        };
        let placements = Vec::from_iter(
            choice
                .tilings
                .iter()
                .enumerate()
                .map(|(step, &tiling)| allocation.place(step, tiling, workspaces[step])),
        );
        Plan {
            shapes: Vec::new(),
            outputs: allocation.program.outputs.iter().map(output).collect(),
            heap_bytes: bookkeeping::of_plan(&allocation.program),
            buffers: allocation.offsets.into_iter().zip(allocation.lifetimes.buffers).collect(),
            steps: allocation.program.steps.into_iter().zip(placements).collect(),
            resident_end,
            inputs: Bytes(inputs),
            bookkeeping: Bytes(bookkeeping),
            working: Bytes(working),
            resident,
            streamed,
        }
    }

    /// The smallest budget that works for inputs of `shapes`.
    pub fn minimum(&self, shapes: &[Vec<usize>]) -> Result<MinimumBudget, Error> {
        let minima = self.lowerings(shapes).map(|lowered| {
            let OrderedProgram { program, inputs, bookkeeping } = lowered?;
            let planner = BandPlanner::new(&program, &self.residency);
            Ok(self.smallest_budget(&planner, inputs + bookkeeping))
        });
        let minima = minima.collect::<Result<Vec<_>, Error>>()?;
        Ok(minima.into_iter().min_by_key(|it| it.budget.0).expect("there is a lowering"))
    }

    /// The fastest program, and then any other that may need less memory.
    fn lowerings(
        &self,
        shapes: &[Vec<usize>],
    ) -> impl Iterator<Item = Result<OrderedProgram, Error>> {
        let mut next = Some(Fusion::All);
        std::iter::from_fn(move || {
            let lowered = self.lower(shapes, next.take()?);
            let needs_winograd =
                |step: &Step| matches!(&step.task, Task::Conv(it) if it.residual_last);
            if lowered.as_ref().is_ok_and(|it| it.program.steps.iter().any(needs_winograd)) {
                next = Some(Fusion::ForAnyAlgorithm);
            }
            Some(lowered)
        })
    }

    fn lower(&self, shapes: &[Vec<usize>], fusion: Fusion) -> Result<OrderedProgram, Error> {
        let graph = self.description.resolve(shapes)?;
        let program = self.lower_graph(&graph, fusion)?;
        let inputs = (self.description.inputs.iter().zip(shapes))
            .map(|(port, shape)| shape.iter().product::<usize>() * port.dtype.size());
        let bookkeeping = bookkeeping::charge(&self.description, graph, &program);
        Ok(OrderedProgram {
            program: order::lower_peak(program),
            inputs: inputs.sum(),
            bookkeeping,
        })
    }

    fn lower_graph(&self, graph: &Graph, fusion: Fusion) -> Result<Program, Error> {
        lower::lower(graph, fusion).map_err(|(node, problem)| {
            let (node, operator) = self.names(node);
            cloister_graph::Error::Node { node, operator, problem }.into()
        })
    }

    /// The allocations of `banding` that fit in `limit`: first with copies removed, then with them.
    fn allocations(
        &self,
        planner: &BandPlanner,
        banding: &Banding,
        limit: usize,
    ) -> impl Iterator<Item = Allocation> {
        let program = planner.program(banding);
        let programs = aliases::without_copies(&program).into_iter().chain([program]);
        programs.filter_map(move |program| Allocation::new(program, &self.residency, limit))
    }

    /// Tries ever narrower bands, until no step would gain from the memory that they free.
    fn fastest(
        &self,
        planner: &BandPlanner,
        room: usize,
        costs: CostModel,
    ) -> Option<(Allocation, TilingChoice)> {
        let (mut best, mut compared) = (None::<(Allocation, TilingChoice)>, 0);
        for banding in planner.bandings().filter(|banding| banding.min_memory() <= room) {
            for allocation in self.allocations(planner, &banding, room) {
                let choice = allocation.choose(&self.residency, room, (costs, 1), None);
                let wants_more_memory = choice.wants_more_memory;
                best = best
                    .filter(|(_, best)| best.cost <= choice.cost)
                    .or(Some((allocation, choice)));
                if !wants_more_memory {
                    return best;
                }
            }
            compared += usize::from(best.is_some());
            if compared == COMPARED_BANDINGS {
                break;
            }
        }
        best
    }

    fn smallest_budget(&self, planner: &BandPlanner, fixed: usize) -> MinimumBudget {
        let (mut least, mut node) = (usize::MAX, None);
        for banding in Vec::from_iter(planner.bandings()).iter().rev() {
            if banding.min_memory() >= least {
                continue;
            }
            for allocation in self.allocations(planner, banding, least) {
                if allocation.len.max(banding.min_memory()) <= least {
                    least = allocation.len.max(banding.min_memory());
                    node =
                        allocation.peak_step.and_then(|step| allocation.program.steps[step].node);
                }
            }
        }
        MinimumBudget { budget: Bytes(fixed + least), layer: self.names(node).0 }
    }

    /// A node's name and operator. Steps that belong to no node only pass a value to an output.
    pub(crate) fn names(&self, node: Option<usize>) -> (String, String) {
        match node.map(|node| &self.description.nodes[node]) {
            Some(node) => (node.label().into(), node.operator.clone()),
            None => ("outputs".into(), "Identity".into()),
        }
    }
}

/// The section of a language model's last matrix, if an earlier node reads it too.
fn tied_tables(description: &cloister_graph::Model) -> Vec<usize> {
    let Some((last, earlier)) = description.nodes.split_last() else { return Vec::new() };
    let tied = description.constants.iter().filter_map(|constant| match constant.data {
        Data::Section { index, layout: Layout::Blocks(_) } => {
            let reads = |node: &cloister_graph::Node| node.inputs.contains(&constant.name);
            (reads(last) && earlier.iter().any(reads)).then_some(index)
        }
        _ => None,
    });
    tied.take(1).collect()
}

impl Plan {
    /// All the memory that the plan takes out of its budget.
    pub fn total(&self) -> Bytes {
        Bytes(self.inputs.0 + self.bookkeeping.0 + self.pool_len())
    }

    pub(crate) fn pool_len(&self) -> usize {
        self.resident_end + self.working.0
    }
}
