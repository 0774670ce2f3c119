//! Where everything lies while a model runs.
//!
//! ```text
//! budget  ┌────────┬──────────────────┬────────────────────────────────────────┬────────┐
//!         │ inputs │ resident weights │ activations, scratch, weights' windows │ unused │
//!         └────────┴──────────────────┴────────────────────────────────────────┴────────┘
//! ```
//!
//! A plan is for one set of input shapes. The steps are put in `order`; `bands` gives ways to
//! lower their peak, and `aliases` takes copies out. Each way that fits becomes an `arrangement`,
//! whose steps take the cheapest of their `cuts` that they have room for. The cheapest wins.

mod aliases;
mod arrangement;
mod bands;
mod bookkeeping;
mod costs;
mod cuts;
mod layers;
mod lifetimes;
mod offsets;
mod order;
mod residency;

use std::ops::Range;

use arrangement::{Arrangement, Choice};
use bands::{Ladder, Rung};
pub(crate) use bookkeeping::of_description;
pub(crate) use cuts::Cut;
pub use layers::{Layer, Span};
pub use lifetimes::Buffer;
pub use offsets::pack;
pub use residency::Residency;

use crate::step::{Program, Signature, SlotId, Step};
use crate::{Bytes, Error, lower};

/// The ways of banding that are compared, from the first that fits.
const COMPARED_RUNGS: usize = 3;

/// All that planning needs to know of a model. It needs no key and no weights.
pub struct Outline {
    description: cloister_graph::Model,
    pub residency: Residency,
}

pub struct Plan {
    pub shapes: Vec<Vec<usize>>,
    pub(crate) steps: Vec<(Step, Placement)>,
    pub outputs: Vec<(Range<usize>, Signature)>,
    /// The length of the resident part of the pool.
    pub(crate) resident_end: usize,
    /// About what the plan itself takes on the heap.
    pub own_bytes: usize,
    /// Those of the tensors, each with its offset.
    buffers: Vec<(usize, Buffer)>,
    pub inputs: Bytes,
    /// What a very large graph needs for its description and for planning.
    pub bookkeeping: Bytes,
    /// Activations, scratch and the windows that weights stream through.
    pub working: Bytes,
    pub resident: Bytes,
    /// Weights that each run reads and decrypts again.
    pub streamed: Bytes,
}

/// The smallest budget that works. Every larger one does.
pub struct Minimum {
    pub budget: Bytes,
    /// The layer that sets it.
    pub layer: String,
}

/// Ranges are bytes of the pool's working part.
pub(crate) struct Placement {
    /// A read that the output replaces is left out.
    pub reads: Vec<Option<Place>>,
    pub in_place: bool,
    pub write: Range<usize>,
    /// For scratch and weights in passing.
    pub room: Range<usize>,
    pub cut: Cut,
}

pub(crate) enum Place {
    Input(usize),
    Pool(Range<usize>),
}

impl Outline {
    /// For a model that is not sealed yet.
    pub fn new(description: cloister_graph::Model) -> Result<Self, Error> {
        Self::with_chunks(description, cloister_vault::CHUNK_LEN)
    }

    pub(crate) fn with_chunks(
        description: cloister_graph::Model,
        chunk_len: usize,
    ) -> Result<Self, Error> {
        let residency = Residency::new(&description.section_lens()?, chunk_len);
        Ok(Self { description, residency })
    }

    pub fn description(&self) -> &cloister_graph::Model {
        &self.description
    }

    /// The heap that holding `description` takes.
    pub fn description_bytes(description: &cloister_graph::Model) -> Bytes {
        Bytes(of_description(description))
    }

    /// The fastest plan within `budget` for inputs of `shapes`.
    ///
    /// Bands and algorithms are chosen as for one thread, so that `threads` changes no result.
    pub fn plan(
        &self,
        shapes: &[Vec<usize>],
        budget: Bytes,
        threads: usize,
    ) -> Result<Plan, Error> {
        let (program, inputs, bookkeeping) = self.lower(shapes)?;
        let (ladder, fixed) = (Ladder::new(&program), inputs + bookkeeping);
        let Some((mut way, mut choice)) =
            budget.0.checked_sub(fixed).and_then(|room| self.fastest(&ladder, room))
        else {
            let Minimum { budget: needed, layer } = self.least(&ladder, fixed);
            return Err(Error::Budget { budget, needed, layer });
        };
        let room = budget.0 - fixed;
        if threads > 1 {
            choice = way.choose(&self.residency, room, threads, Some(&choice));
        }

        let (rooms, working) = way.settle(&choice);
        let resident_end = self.residency.end_within(room - working);
        let (resident, streamed) = self.residency.split(resident_end);
        let output = |(slot, (dtype, shape)): &(SlotId, Signature)| {
            let start = way.range(*slot).start;
            (start..start + shape.iter().product::<usize>() * dtype.size(), (*dtype, shape.clone()))
        };
        let placements = Vec::from_iter(
            choice.cuts.iter().enumerate().map(|(step, &cut)| way.place(step, cut, rooms[step])),
        );
        Ok(Plan {
            shapes: shapes.to_vec(),
            outputs: way.program.outputs.iter().map(output).collect(),
            own_bytes: bookkeeping::of_plan(&way.program),
            buffers: way.offsets.into_iter().zip(way.lifetimes.buffers).collect(),
            steps: way.program.steps.into_iter().zip(placements).collect(),
            resident_end,
            inputs: Bytes(inputs),
            bookkeeping: Bytes(bookkeeping),
            working: Bytes(working),
            resident,
            streamed,
        })
    }

    pub fn minimum(&self, shapes: &[Vec<usize>]) -> Result<Minimum, Error> {
        let (program, inputs, bookkeeping) = self.lower(shapes)?;
        Ok(self.least(&Ladder::new(&program), inputs + bookkeeping))
    }

    /// Also returns the bytes of the inputs, and those of bookkeeping.
    fn lower(&self, shapes: &[Vec<usize>]) -> Result<(Program, usize, usize), Error> {
        let graph = self.description.resolve(shapes)?;
        let program = lower::lower(&graph).map_err(|(node, problem)| {
            let (node, operator) = self.names(node);
            cloister_graph::Error::Node { node, operator, problem }
        })?;
        let inputs = (self.description.inputs.iter().zip(shapes))
            .map(|(port, shape)| shape.iter().product::<usize>() * port.dtype.size());
        let bookkeeping = bookkeeping::charge(&self.description, graph, &program);
        Ok((order::lower_peak(program), inputs.sum(), bookkeeping))
    }

    /// Those of `rung` that fit in `limit`: with fewer copies, and with all.
    fn arrangements(
        &self,
        ladder: &Ladder,
        rung: &Rung,
        limit: usize,
    ) -> impl Iterator<Item = Arrangement> {
        let program = ladder.program(rung);
        let programs = aliases::without_copies(&program).into_iter().chain([program]);
        programs.filter_map(move |program| Arrangement::new(program, &self.residency, limit))
    }

    fn fastest(&self, ladder: &Ladder, room: usize) -> Option<(Arrangement, Choice)> {
        let (mut best, mut compared) = (None::<(Arrangement, Choice)>, 0);
        for rung in ladder.rungs().filter(|rung| rung.least_room() <= room) {
            for way in self.arrangements(ladder, &rung, room) {
                let choice = way.choose(&self.residency, room, 1, None);
                let is_cramped = choice.is_cramped;
                best = best.filter(|(_, best)| best.cost <= choice.cost).or(Some((way, choice)));
                if !is_cramped {
                    return best;
                }
            }
            compared += usize::from(best.is_some());
            if compared == COMPARED_RUNGS {
                break;
            }
        }
        best
    }

    fn least(&self, ladder: &Ladder, fixed: usize) -> Minimum {
        let (mut least, mut node) = (usize::MAX, None);
        for rung in Vec::from_iter(ladder.rungs()).iter().rev() {
            if rung.least_room() >= least {
                continue;
            }
            for way in self.arrangements(ladder, rung, least) {
                if way.len.max(rung.least_room()) <= least {
                    least = way.len.max(rung.least_room());
                    node = way.fullest.and_then(|step| way.program.steps[step].node);
                }
            }
        }
        Minimum { budget: Bytes(fixed + least), layer: self.names(node).0 }
    }

    /// A node's name and operator. Steps that belong to no node only pass a value to an output.
    pub(crate) fn names(&self, node: Option<usize>) -> (String, String) {
        match node.map(|node| &self.description.nodes[node]) {
            Some(node) => (node.label().into(), node.operator.clone()),
            None => ("outputs".into(), "Identity".into()),
        }
    }
}

impl Plan {
    /// All that the plan takes out of its budget.
    pub fn total(&self) -> Bytes {
        Bytes(self.inputs.0 + self.bookkeeping.0 + self.pool_len())
    }

    pub(crate) fn pool_len(&self) -> usize {
        self.resident_end + self.working.0
    }
}
