//! Lowering: from a graph's primitives to steps, with fusion, layouts and the choice of kernels.
//!
//! Kernels compute in `f32`, so 16-bit floats are widened as they are loaded. A primitive that has
//! no kernel runs on the graph's own evaluator. The methods that lower one primitive return false
//! if no kernel fits it.

mod attention;
mod convolution;
mod elementwise;
mod language;
mod layouts;
mod matcher;
mod movement;
mod normalization;
mod patterns;
mod recurrent;
mod reduce;
mod resampling;
mod trees;
mod views;

use std::cell::Cell;
use std::sync::Arc;

use cloister_graph::{DType, Graph, Op, Source, ValueId};
use layouts::ValueSlots;
use patterns::PatternRole;
use views::StridedView;

use crate::step::{Evaluate, Program, Slot, SlotId, Step, Task, TensorType};

/// The error says what is wrong with the node being lowered.
type Lowered<T = ()> = Result<T, String>;

/// What is fused into a convolution.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fusion {
    All,
    /// Nothing that ties it to Winograd's algorithm, whose scratch can set the smallest budget.
    ForAnyAlgorithm,
}

struct Lowering<'a> {
    graph: &'a Graph,
    fusion: Fusion,
    /// For each value, the values that are computed from it. `None` stands for a graph output.
    users: Vec<Vec<Option<ValueId>>>,
    /// For each value, the one whose slots it shares, because it is a reshape of that one or was
    /// fused into it. Otherwise the value itself.
    roots: Vec<ValueId>,
    forms: Vec<ValueSlots>,
    roles: Vec<PatternRole>,
    program: Program,
    /// The model's node that is being lowered.
    node: Option<usize>,
    /// The concatenation that was lowered last.
    last_concat: Option<ValueId>,
    /// The entries that tables for resizing and padding may still have.
    table_room: Cell<usize>,
}

/// An error comes with the index of the node that caused it.
pub(crate) fn lower(graph: &Graph, fusion: Fusion) -> Result<Program, (Option<usize>, String)> {
    let count = graph.values().len();
    let mut lowering = Lowering {
        graph,
        fusion,
        users: graph.users(),
        roots: (0..count).map(ValueId).collect(),
        forms: vec![ValueSlots::default(); count],
        roles: vec![PatternRole::Unmatched; count],
        program: Program { slots: Vec::new(), steps: Vec::new(), outputs: Vec::new() },
        node: None,
        last_concat: None,
        table_room: Cell::new(resampling::MAX_TABLE_ENTRIES),
    };
    lowering.find_patterns();
    for (id, value) in graph.values().iter().enumerate() {
        if value.op() == Some(&Op::Reshape) {
            lowering.roots[id] = lowering.roots[value.operands()[0].0];
        } else if let Source::Computed { op, node, .. } = &value.source
            && !lowering.users[id].is_empty()
            && lowering.roots[id].0 == id
        {
            lowering.node = Some(*node);
            lowering.value(ValueId(id), op).map_err(|problem| (Some(*node), problem))?;
        }
    }
    for &output in graph.outputs() {
        let slot = lowering.output(output);
        lowering.program.outputs.push((slot, (graph[output].dtype, graph[output].shape.clone())));
    }
    lowering.program.drop_unused_steps();
    crate::elementwise::fuse(&mut lowering.program);
    Ok(lowering.program)
}

/// The type in which values of `dtype` are held between steps.
fn storage_type(dtype: DType) -> DType {
    if matches!(dtype, DType::Float16 | DType::Bfloat16) { DType::Float32 } else { dtype }
}

impl Lowering<'_> {
    fn value(&mut self, id: ValueId, op: &Op) -> Lowered {
        if self.pattern(id)? {
            return Ok(());
        }
        let operands = self.graph[id].operands();
        let filled = operands.iter().all(|&x| !self.graph[x].is_empty());
        let floats = operands.iter().chain([&id]).all(|&x| self.is_float(x));
        let has_kernel = match *op {
            Op::Recurrent(ref settings) => self.recurrent(id, settings)?,
            _ if !filled => false,
            Op::View { start, strides } => {
                self.view(id, StridedView { source: operands[0], start, strides })?
            }
            Op::Concat { axis } => match self.padding(id, axis) {
                Some(found) => self.resample(id, found)?,
                None => self.concat(id, axis)?,
            },
            Op::Gather if self.lookup(id) => true,
            Op::Gather => self.nearest(id).map_or(Ok(false), |found| self.resample(id, found))?,
            Op::Trees => self.trees(id),
            Op::Cast | Op::Unary(_) if self.activate(id) => true,
            Op::Cast => self.cast(id),
            Op::Binary(function) => self.affine(id)? || self.combine(id, function)?,
            Op::Linear => self.linear(id),
            Op::Embedding => self.embedding(id),
            Op::CausalAttention(settings) => self.causal_attention(id, settings),
            Op::Select => self.select(id),
            Op::Rescale => self.rescale(id)?,
            Op::QuantizedConv { window, groups, axis, .. } => {
                self.convolve(id, window, groups, axis)?
            }
            _ if !floats => false,
            Op::Conv { window, groups, axis } => self.convolve(id, window, groups, axis)?,
            Op::Col2Im { window } => self.col2im(id, window)?,
            Op::MatMul => self.matmul(id)?,
            Op::Pool { window, average } => self.pool(id, window, average)?,
            Op::Reduce(reduce) => self.global_pool(id, reduce)? || self.reduce(id, reduce),
            Op::Softmax { logarithm } => self.softmax(id, logarithm),
            _ => false,
        };
        if has_kernel { Ok(()) } else { self.evaluate(id, op) }
    }

    fn evaluate(&mut self, id: ValueId, op: &Op) -> Lowered {
        let ids = self.graph[id].operands();
        if ids.iter().any(|&x| self.stored_panels(x).is_some()) {
            return Err(format!(
                "packed weights of type {} are not supported",
                self.graph[id].dtype
            ));
        }
        let reads = ids.iter().map(|&x| Some(self.plain(x))).collect();
        let operands = ids.iter().map(|&x| self.signature(x)).collect();
        let slot = self
            .evaluated(Evaluate { op: op.clone(), operands, result: self.signature(id) }, reads);
        self.set_plain(id, slot);
        Ok(())
    }

    fn evaluated(&mut self, task: Evaluate, reads: Vec<Option<SlotId>>) -> SlotId {
        let bytes = task.result.1.iter().product::<usize>() * task.result.0.size();
        self.step(Task::Evaluate(Arc::new(task)), reads, bytes)
    }

    fn is_float(&self, id: ValueId) -> bool {
        storage_type(self.graph[id].dtype) == DType::Float32
    }

    fn signature(&self, id: ValueId) -> TensorType {
        (storage_type(self.graph[id].dtype), self.graph[id].shape.clone())
    }

    /// The bytes of `id` in the plain layout.
    fn plain_bytes(&self, id: ValueId) -> usize {
        self.graph[id].len() * storage_type(self.graph[id].dtype).size()
    }

    /// Adds a step that writes a new slot of `bytes`.
    fn step(&mut self, task: Task, reads: Vec<Option<SlotId>>, bytes: usize) -> SlotId {
        let write = self.program.slot(Slot::Pool(bytes));
        self.step_into(write, task, reads);
        write
    }

    fn step_into(&mut self, write: SlotId, task: Task, reads: Vec<Option<SlotId>>) {
        self.program.steps.push(Step { task, node: self.node, bands: 1, reads, write });
    }

    /// If exactly one value is computed from `id`, looking through reshapes, returns that value and
    /// its operand that stands for `id`.
    fn sole_user(&self, mut id: ValueId) -> Option<(ValueId, ValueId)> {
        loop {
            let [Some(user)] = self.users[id.0][..] else { return None };
            if self.graph[user].op() != Some(&Op::Reshape) {
                return matches!(self.roles[user.0], PatternRole::Unmatched).then_some((user, id));
            }
            id = user;
        }
    }
}
