//! Softmax and reductions of plain floats.

use cloister_graph::{Reduce, ValueId};
use cloister_kernels::{ReduceAxis, ReduceOp};

use super::Lowering;
use crate::step::Task;

impl Lowering<'_> {
    pub(super) fn softmax(&mut self, id: ValueId, logarithm: bool) -> bool {
        self.along_axis(id, |axis, len| Task::Softmax { axis, logarithm, len })
    }

    pub(super) fn reduce(&mut self, id: ValueId, reduce: Reduce) -> bool {
        let op = match reduce {
            Reduce::Sum => ReduceOp::Sum,
            Reduce::Mean => ReduceOp::Mean,
            Reduce::Max => ReduceOp::Max,
            Reduce::Min => ReduceOp::Min,
            _ => return false,
        };
        self.along_axis(id, |axis, len| Task::Reduce { axis, op, len })
    }

    /// Adds the step that `task` makes from the operand's middle axis and its number of elements.
    fn along_axis(&mut self, id: ValueId, task: impl FnOnce(ReduceAxis, usize) -> Task) -> bool {
        let x = self.graph[id].operands()[0];
        let (shape, len) = (&self.graph[x].shape, self.graph[x].len());
        let task = task(ReduceAxis { extent: shape[1], inner: shape[2] }, len);
        let reads = vec![Some(self.plain(x))];
        let slot = self.step(task, reads, self.plain_bytes(id));
        self.set_plain(id, slot);
        true
    }
}
