//! Whether a model treats the examples of a batch independently. Training runs it on one example
//! at a time, which would otherwise silently compute something else.

use std::collections::BTreeMap;

use crate::{Graph, Op, Source, Value};

impl Graph {
    /// Compares a graph with the same model's for twice the batch. Returns the nodes that mix
    /// examples: their result does not double in size, or they work along the batch's axis.
    pub fn mixing_nodes(&self, twice: &Self) -> Vec<usize> {
        let (own, twice) = (self.extents_by_node(), twice.extents_by_node());
        let is_doubled = |node: &usize| {
            let (len, extents) = &twice[node];
            own.get(node).is_some_and(|own| 2 * own.0 == *len && own.1 == *extents)
        };
        twice.keys().copied().filter(|node| !is_doubled(node)).collect()
    }

    /// For each node that depends on an input: the size of its last value, and the lengths of the
    /// axes along which it combines or reverses elements.
    fn extents_by_node(&self) -> BTreeMap<usize, (usize, Vec<usize>)> {
        let (users, shared) = (self.users(), self.shared());
        let mut found = BTreeMap::<usize, (usize, Vec<usize>)>::new();
        for (id, value) in self.values.iter().enumerate() {
            let Source::Computed { op, operands, node } = &value.source else { continue };
            if shared[id] || users[id].is_empty() {
                continue;
            }
            let (len, extents) = found.entry(*node).or_default();
            *len = value.len();
            extents.extend(match op {
                Op::Reduce(_) | Op::Softmax { .. } | Op::Scan(_) | Op::Conv { .. } => {
                    Some(self[operands[0]].shape[1])
                }
                Op::MatMul => Some(self[operands[0]].shape[2]),
                Op::View { strides, .. } => {
                    let reversed =
                        value.shape.iter().zip(strides).filter(|(_, stride)| **stride < 0);
                    Some(reversed.map(|(len, _)| len).product())
                }
                _ => None,
            });
        }
        found
    }

    /// Turns the graph of a model with a fixed `batch` size into that of one example. The error has
    /// the nodes for which that is not plainly right.
    pub fn of_one_example(mut self, batch: usize) -> Result<Self, Vec<usize>> {
        let (users, shared) = (self.users(), self.shared());
        let is_batched = |id: usize| !shared[id] && !users[id].is_empty();
        let refused = self.values.iter().enumerate().filter_map(|(id, value)| match value.source {
            Source::Computed { node, .. } if is_batched(id) => {
                (!self.divides(value, batch, &shared)).then_some(node)
            }
            _ => None,
        });
        let refused = Vec::from_iter(refused);
        if !refused.is_empty() {
            return Err(refused);
        }
        for (id, value) in self.values.iter_mut().enumerate() {
            if is_batched(id) || matches!(value.source, Source::Input(_)) {
                value.shape[0] /= batch;
            }
        }
        Ok(self)
    }

    /// Whether each example's part of the first axis of `value` comes from that of its operands.
    fn divides(&self, value: &Value, batch: usize, shared: &[bool]) -> bool {
        let (operands, rank) = (value.operands(), value.shape.len());
        let Some(&rows) = value.shape.first().filter(|rows| rows.is_multiple_of(batch)) else {
            return false;
        };
        let has_shared_rest = !shared[operands[0].0] && operands[1..].iter().all(|x| shared[x.0]);
        match value.op().expect("it is computed") {
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast => operands.iter().all(|&x| {
                let first = if self[x].shape.len() == rank { self[x].shape[0] } else { 1 };
                first == if shared[x.0] { 1 } else { rows }
            }),
            Op::Concat { axis: 1.. } | Op::MatMul => operands.iter().all(|x| !shared[x.0]),
            &Op::View { start, strides } => {
                let each = self[operands[0]].len() / batch;
                let reach = |sign: isize| {
                    let steps = value.shape.iter().zip(strides).skip(1);
                    let far =
                        steps.map(|(&len, stride)| (len as isize - 1) * (sign * stride).max(0));
                    far.sum::<isize>() as usize
                };
                strides[0] * (rows / batch) as isize == each as isize
                    && reach(-1) <= start
                    && start + reach(1) < strides[0] as usize
            }
            Op::Reshape
            | Op::Conv { .. }
            | Op::BatchNorm { .. }
            | Op::Pool { .. }
            | Op::Dropout { .. }
            | Op::Reduce(_)
            | Op::Softmax { .. } => has_shared_rest,
            _ => false,
        }
    }
}
