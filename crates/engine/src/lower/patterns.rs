//! Groups of primitives that one fused kernel computes. They are matched backwards from their last
//! value, before any other fusion can take a part of them.

use cloister_graph::{Op, ValueId};

use super::attention::AttentionMatch;
use super::matcher::PatternMatcher;
use super::normalization::LayerNormMatch;
use super::resampling::ResamplingMatch;
use super::{Lowered, Lowering};

/// A value's place in a pattern.
#[derive(Clone)]
pub(super) enum PatternRole {
    Unmatched,
    /// Inside a pattern, and never computed on its own.
    Interior,
    AttentionOutput(Box<AttentionMatch>),
    LayerNormOutput(Box<LayerNormMatch>),
    InterpolationOutput(Box<ResamplingMatch>),
}

impl Lowering<'_> {
    pub(super) fn find_patterns(&mut self) {
        for id in (0..self.roles.len()).rev().map(ValueId) {
            let is_unmatched =
                matches!(self.roles[id.0], PatternRole::Unmatched) && !self.users[id.0].is_empty();
            if !is_unmatched || !self.is_float(id) || self.graph[id].is_empty() {
                continue;
            }
            let mut matcher = PatternMatcher { lowering: self, inner: Vec::new() };
            let role = match self.graph[id].op() {
                Some(Op::MatMul) => {
                    matcher.attention(id).map(|found| PatternRole::AttentionOutput(Box::new(found)))
                }
                Some(Op::Binary(_))
                    if let Some(found) = matcher.attempt(|it| it.interpolation(id)) =>
                {
                    Some(PatternRole::InterpolationOutput(Box::new(found)))
                }
                Some(Op::Binary(_)) => matcher
                    .normalization(id)
                    .map(|found| PatternRole::LayerNormOutput(Box::new(found))),
                _ => None,
            };
            if let (Some(role), inner) = (role, matcher.inner) {
                inner.iter().for_each(|inner| self.roles[inner.0] = PatternRole::Interior);
                self.roles[id.0] = role;
            }
        }
    }

    /// Lowers the pattern that ends in `id`, or skips `id` if it is inside one. Returns false if it
    /// belongs to no pattern.
    pub(super) fn pattern(&mut self, id: ValueId) -> Lowered<bool> {
        let slot = match self.roles[id.0].clone() {
            PatternRole::Unmatched => return Ok(false),
            PatternRole::Interior => return Ok(true),
            PatternRole::InterpolationOutput(found) => return self.resample(id, *found),
            PatternRole::AttentionOutput(found) => self.lower_attention(id, *found),
            PatternRole::LayerNormOutput(found) => self.lower_layer_norm(id, *found),
        };
        self.set_plain(id, slot);
        Ok(true)
    }
}
