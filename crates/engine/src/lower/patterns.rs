//! Groups of primitives that one kernel computes. They are found from their last value backwards,
//! before any other fusion can take a part of them.

use cloister_graph::{Op, Source, ValueId};

use super::Lowering;
use super::attention::Attending;
use super::normalization::Normalizing;

#[derive(Clone)]
pub(super) enum Role {
    Free,
    /// Inside a pattern, and never computed on its own.
    Inner,
    Attends(Box<Attending>),
    Normalizes(Box<Normalizing>),
}

/// Collects the values inside a pattern while it is followed.
pub(super) struct Trail<'a> {
    pub lowering: &'a Lowering<'a>,
    inner: Vec<ValueId>,
}

impl Lowering<'_> {
    pub(super) fn find_patterns(&mut self) {
        for id in (0..self.roles.len()).rev().map(ValueId) {
            let is_free = matches!(self.roles[id.0], Role::Free) && !self.users[id.0].is_empty();
            if !is_free || !self.is_float(id) || self.graph[id].is_empty() {
                continue;
            }
            let mut trail = Trail { lowering: self, inner: Vec::new() };
            let role = match self.graph[id].op() {
                Some(Op::MatMul) => trail.attention(id).map(|found| Role::Attends(Box::new(found))),
                Some(Op::Binary(_)) => {
                    trail.normalization(id).map(|found| Role::Normalizes(Box::new(found)))
                }
                _ => None,
            };
            if let (Some(role), inner) = (role, trail.inner) {
                inner.iter().for_each(|inner| self.roles[inner.0] = Role::Inner);
                self.roles[id.0] = role;
            }
        }
    }

    /// Lowers the pattern that ends in `id`. False if `id` is in none.
    pub(super) fn pattern(&mut self, id: ValueId) -> bool {
        let slot = match self.roles[id.0].clone() {
            Role::Free => return false,
            Role::Inner => return true,
            Role::Attends(found) => self.attend(id, *found),
            Role::Normalizes(found) => self.normalize(id, *found),
        };
        self.set_plain(id, slot);
        true
    }
}

impl<'a> Trail<'a> {
    /// Takes in the value behind any reshapes of `id`, if only the pattern's `uses` of `id` need
    /// it. Returns that value, its operation and its operands.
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

    /// Leaves no trace if `follow` fails.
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

    /// The only element of `id`, if it is known.
    pub fn number(&self, id: ValueId) -> Option<f32> {
        match &self.lowering.graph[id].source {
            Source::Literal(tensor) if self.len(id) == 1 => {
                Some(tensor.view().get(0).real() as f32)
            }
            _ => None,
        }
    }
}
