//! The walk backwards through a graph that all patterns share.

use cloister_graph::{Op, Source, ValueId};

use super::Lowering;

/// Follows a pattern from its last value, and collects the values inside it.
pub(super) struct PatternMatcher<'a> {
    pub lowering: &'a Lowering<'a>,
    pub inner: Vec<ValueId>,
}

impl<'a> PatternMatcher<'a> {
    /// Adds the value behind any reshapes of `id` to the pattern, provided that `id` has exactly
    /// the `uses` that the pattern makes of it. Returns that value, its operation and its operands.
    pub fn enter(
        &mut self,
        mut id: ValueId,
        mut uses: usize,
    ) -> Option<(ValueId, &'a Op, &'a [ValueId])> {
        let (graph, users) = (self.lowering.graph, &self.lowering.users);
        while graph[id].op() == Some(&Op::Reshape) && users[id.0].len() == uses {
            (id, uses) = (graph[id].operands()[0], 1);
        }
        let op = graph[id].op().filter(|_| users[id.0].len() == uses)?;
        self.inner.push(id);
        Some((id, op, graph[id].operands()))
    }

    /// Tries an optional part of the pattern, and backtracks if `follow` fails.
    pub fn attempt<T>(&mut self, follow: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let len = self.inner.len();
        let found = follow(self);
        if found.is_none() {
            self.inner.truncate(len);
        }
        found
    }

    pub fn shape(&self, id: ValueId) -> &'a [usize] {
        &self.lowering.graph[id].shape
    }

    pub fn len(&self, id: ValueId) -> usize {
        self.lowering.graph[id].len()
    }

    /// The value of `id`, if it is a constant of one element.
    pub fn scalar(&self, id: ValueId) -> Option<f32> {
        match &self.lowering.graph[id].source {
            Source::Literal(tensor) if self.len(id) == 1 => {
                Some(tensor.view().get(0).real() as f32)
            }
            _ => None,
        }
    }
}
