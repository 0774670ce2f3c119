//! Softmax and reductions of plain floats.

use cloister_graph::{Reduce, ValueId};
use cloister_kernels::{ReduceAxis, ReduceOp};

use super::Lowering;
use crate::step::Task;

impl Lowering<'_> {
    pub(super) fn softmax(&mut self, id: ValueId, logarithm: bool) -> bool {
        self.along_lines(id, |lines, len| Task::Softmax { lines, logarithm, len })
    }

    pub(super) fn reduce(&mut self, id: ValueId, reduce: Reduce) -> bool {
        let fold = match reduce {
            Reduce::Sum => ReduceOp::Sum,
            Reduce::Mean => ReduceOp::Mean,
            Reduce::Max => ReduceOp::Max,
            Reduce::Min => ReduceOp::Min,
            _ => return false,
        };
        self.along_lines(id, |lines, len| Task::Reduce { lines, fold, len })
    }

    /// `task` gets the lines and the elements of the operand.
    fn along_lines(&mut self, id: ValueId, task: impl FnOnce(ReduceAxis, usize) -> Task) -> bool {
        let x = self.graph[id].operands()[0];
        let (shape, len) = (&self.graph[x].shape, self.graph[x].len());
        let task = task(ReduceAxis { extent: shape[1], inner: shape[2] }, len);
        let reads = vec![Some(self.plain(x))];
        let slot = self.step(task, reads, self.plain_bytes(id));
        self.set_plain(id, slot);
        true
    }
}
