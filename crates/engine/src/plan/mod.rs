//! Where everything lies while a model runs.
//!
//! ```text
//! budget  ┌────────┬──────────────────┬────────────────────────────────────────┬────────┐
//!         │ inputs │ resident weights │ activations, scratch, weights' windows │ unused │
//!         └────────┴──────────────────┴────────────────────────────────────────┴────────┘
//! ```
//!
//! A plan is for one set of input shapes. Lifetimes count steps, not layers, and several steps may
//! each fill a part of one slot, so a layer can become any number of steps.

mod lifetimes;
mod offsets;
mod residency;
mod sublayers;

use std::ops::Range;

use lifetimes::{Buffer, Lifetimes};
pub(crate) use residency::Residency;
use sublayers::Comfort;
pub(crate) use sublayers::Cut;

use crate::step::{Program, Signature, Slot, SlotId, Step, Task};
use crate::{ALIGN, Bytes, Error, lower};

/// All that planning needs to know of a model. It needs no key and no weights.
pub struct Outline {
    description: cloister_graph::Model,
    pub(crate) residency: Residency,
}

pub struct Plan {
    pub(crate) shapes: Vec<Vec<usize>>,
    pub(crate) steps: Vec<(Step, Placement)>,
    pub(crate) outputs: Vec<(Range<usize>, Signature)>,
    /// The length of the resident part of the pool.
    pub(crate) resident_end: usize,
    /// About what the plan itself takes on the heap.
    pub(crate) own_bytes: usize,
    /// Bytes in use at each step.
    live: Vec<usize>,
    pub inputs: Bytes,
    /// Activations, scratch and the windows that weights stream through.
    pub working: Bytes,
    pub resident: Bytes,
    /// Weights that each run reads and decrypts again.
    pub streamed: Bytes,
    /// The smallest budget that works, and the layer that sets it.
    pub minimum: Bytes,
    pub bottleneck: String,
}

/// What a plan does for one of the model's nodes, with all that is fused into it.
pub struct Layer {
    pub name: String,
    pub operator: String,
    /// The most working memory in use while it runs.
    pub live: Bytes,
    pub sublayers: usize,
}

/// Ranges are bytes of the pool's working part.
pub(crate) struct Placement {
    /// A read that the output replaces is left out.
    pub reads: Vec<Option<Place>>,
    pub in_place: bool,
    pub write: Range<usize>,
    pub scratch: Range<usize>,
    pub window: Range<usize>,
    pub cut: Cut,
}

pub(crate) enum Place {
    Input(usize),
    Pool(Range<usize>),
}

/// One way to lay out the working part.
struct Arrangement {
    comfort: Comfort,
    cuts: Vec<Cut>,
    /// The tensors' buffers, then a scratch and a window for each step.
    buffers: Vec<Buffer>,
    offsets: Vec<usize>,
    len: usize,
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

    /// The fastest plan within `budget` for inputs of `shapes`.
    pub fn plan(&self, shapes: &[Vec<usize>], budget: Bytes) -> Result<Plan, Error> {
        let graph = self.description.resolve(shapes)?;
        let program = lower::lower(&graph).map_err(|(node, problem)| {
            let (node, operator) = self.names(node);
            cloister_graph::Error::Node { node, operator, problem }
        })?;
        let inputs: usize = (self.description.inputs.iter().zip(shapes))
            .map(|(port, shape)| shape.iter().product::<usize>() * port.dtype.size())
            .sum();
        let lifetimes = Lifetimes::new(&program);
        let mut ways = Comfort::ALL.map(|comfort| self.arrange(&program, &lifetimes, comfort));
        let need = |way: &Arrangement| {
            let all_weights = way.comfort == Comfort::Resident;
            inputs + way.len + if all_weights { self.residency.end() } else { 0 }
        };

        let least = ways.iter().min_by_key(|way| need(way)).expect("there are several ways");
        let (minimum, live) = (Bytes(need(least)), least.live(program.steps.len()));
        let peak = (0..live.len()).rev().max_by_key(|&step| live[step]);
        let (bottleneck, _) = self.names(peak.and_then(|step| program.steps[step].node));
        let Some(way) = ways.iter_mut().find(|way| need(way) <= budget.0) else {
            return Err(Error::Budget { budget, needed: minimum, layer: bottleneck });
        };

        let resident_end = self.residency.end_within(budget.0 - inputs - way.len);
        let (resident, streamed) = self.residency.split(resident_end);
        let output = |(slot, (dtype, shape)): &(SlotId, Signature)| {
            let start = way.range(lifetimes.buffer(*slot)).start;
            (start..start + shape.iter().product::<usize>() * dtype.size(), (*dtype, shape.clone()))
        };
        let placements: Vec<Placement> =
            (0..program.steps.len()).map(|step| way.place(&program, &lifetimes, step)).collect();
        Ok(Plan {
            shapes: shapes.to_vec(),
            outputs: program.outputs.iter().map(output).collect(),
            live: way.live(program.steps.len()),
            own_bytes: program.steps.iter().map(own_bytes).sum::<usize>() + size_of::<Plan>(),
            steps: program.steps.into_iter().zip(placements).collect(),
            resident_end,
            inputs: Bytes(inputs),
            working: Bytes(way.len),
            resident,
            streamed,
            minimum,
            bottleneck,
        })
    }

    pub fn layers(&self, plan: &Plan) -> Vec<Layer> {
        let steps: Vec<_> = plan.steps.iter().zip(&plan.live).collect();
        let layer = |steps: &[(&(Step, Placement), &usize)]| {
            let (name, operator) = self.names(steps[0].0.0.node);
            let live = steps.iter().map(|(_, live)| Bytes(**live)).max().unwrap_or_default();
            let counts = steps.iter().map(|((_, placement), _)| placement.cut.count);
            Layer { name, operator, live, sublayers: counts.max().unwrap_or(1) }
        };
        steps.chunk_by(|a, b| a.0.0.node == b.0.0.node).map(layer).collect()
    }

    /// A node's name and operator. Steps that belong to no node only pass a value to an output.
    pub(crate) fn names(&self, node: Option<usize>) -> (String, String) {
        match node.map(|node| &self.description.nodes[node]) {
            Some(node) => (node.label().into(), node.operator.clone()),
            None => ("outputs".into(), "Identity".into()),
        }
    }

    fn arrange(&self, program: &Program, lifetimes: &Lifetimes, comfort: Comfort) -> Arrangement {
        let cut = |step: &Step| Cut::new(&step.task, comfort, &self.residency);
        let cuts: Vec<Cut> = program.steps.iter().map(cut).collect();
        let mut buffers = lifetimes.buffers.clone();
        for (step, cut) in cuts.iter().enumerate() {
            buffers.extend([cut.scratch, cut.window].map(|len| Buffer::new(len, step)));
        }
        let (offsets, len) = offsets::pack(&buffers);
        Arrangement { comfort, cuts, buffers, offsets, len }
    }
}

fn own_bytes(step: &Step) -> usize {
    let literal = if let Task::Literal(tensor) = &step.task { tensor.bytes().len() } else { 0 };
    // Its lists of reads and its boxed task.
    size_of::<(Step, Placement)>() + 512 + literal
}

impl Plan {
    /// All that the plan takes out of its budget.
    pub fn total(&self) -> Bytes {
        Bytes(self.inputs.0 + self.pool_len())
    }

    pub(crate) fn pool_len(&self) -> usize {
        self.resident_end + self.working.0
    }
}

impl Arrangement {
    fn range(&self, buffer: usize) -> Range<usize> {
        debug_assert!(self.offsets[buffer].is_multiple_of(ALIGN));
        self.offsets[buffer]..self.offsets[buffer] + self.buffers[buffer].len
    }

    fn place(&self, program: &Program, lifetimes: &Lifetimes, index: usize) -> Placement {
        let (step, in_place) = (&program.steps[index], lifetimes.in_place[index]);
        let place = |(position, read): (usize, &Option<SlotId>)| {
            let slot = read.filter(|_| position > 0 || !in_place)?;
            Some(match program.slots[slot.0] {
                Slot::Input(input) => Place::Input(input),
                Slot::Pool(_) => Place::Pool(self.range(lifetimes.buffer(slot))),
            })
        };
        let own = lifetimes.buffers.len() + 2 * index;
        Placement {
            reads: step.reads.iter().enumerate().map(place).collect(),
            in_place,
            write: self.range(lifetimes.buffer(step.write)),
            scratch: self.range(own),
            window: self.range(own + 1),
            cut: self.cuts[index],
        }
    }

    fn live(&self, steps: usize) -> Vec<usize> {
        let mut changes = vec![0; steps + 1];
        for buffer in &self.buffers {
            changes[buffer.first] += buffer.len as isize;
            changes[buffer.last + 1] -= buffer.len as isize;
        }
        let running = changes[..steps].iter().scan(0, |live, change| {
            *live += change;
            Some(*live as usize)
        });
        running.collect()
    }
}
