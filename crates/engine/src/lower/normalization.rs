//! Recognizes layer, group, instance and RMS normalization in their primitives.

use cloister_graph::{Binary, Op, Reduce, Unary, ValueId};
use cloister_kernels::LayerNorm;

use super::Lowering;
use super::matcher::PatternMatcher;
use crate::step::{SlotId, Task};

#[derive(Clone, Copy)]
pub(super) struct LayerNormMatch {
    normalization: LayerNorm,
    x: ValueId,
    scales: Option<ValueId>,
    shifts: Option<ValueId>,
}

impl Lowering<'_> {
    pub(super) fn lower_layer_norm(&mut self, id: ValueId, found: LayerNormMatch) -> SlotId {
        let LayerNormMatch { normalization, x, scales, shifts } = found;
        let reads = [Some(x), scales, shifts].map(|read| read.map(|read| self.plain(read)));
        let task = Task::LayerNorm { normalization, len: self.graph[id].len() };
        self.step(task, reads.to_vec(), self.plain_bytes(id))
    }
}

impl PatternMatcher<'_> {
    /// Matches `x / deviation`, optionally times a vector of scales, optionally plus one of shifts.
    pub(super) fn normalization(&mut self, id: ValueId) -> Option<LayerNormMatch> {
        let value = &self.lowering.graph[id];
        let (&Op::Binary(function), &[a, b]) = (value.op()?, value.operands()) else { return None };
        if function == Binary::Div {
            return self.quotient(id, a, b);
        }
        let (main, list) = if self.len(a) >= self.len(b) { (a, b) } else { (b, a) };
        let (inner, op, _) = self.enter(main, 1).filter(|_| self.len(main) == value.len())?;
        let mut found = match (function, op) {
            (Binary::Add, Op::Binary(Binary::Mul | Binary::Div))
            | (Binary::Mul, Op::Binary(Binary::Div)) => self.normalization(inner)?,
            _ => return None,
        };
        let own = self.shape(list);
        let own = &own[own.iter().take_while(|&&len| len == 1).count()..];
        *(if function == Binary::Add { &mut found.shifts } else { &mut found.scales }) = Some(list);
        (self.len(list) == found.normalization.extent && value.shape.ends_with(own))
            .then_some(found)
    }

    fn quotient(&mut self, id: ValueId, x: ValueId, deviation: ValueId) -> Option<LayerNormMatch> {
        let (_, Op::Unary(Unary::Sqrt), &[sum]) = self.enter(deviation, 1)? else { return None };
        let (_, Op::Binary(Binary::Add), &[variance, epsilon]) = self.enter(sum, 1)? else {
            return None;
        };
        let (epsilon, (squares, extent)) =
            (self.scalar(epsilon)?, self.mean(variance, deviation, id)?);
        let (_, Op::Binary(Binary::Mul), factors) = self.enter(squares, 1)? else { return None };
        if factors != [x, x] || self.len(x) != self.len(id) {
            return None;
        }
        let source = self.attempt(|matcher| {
            let (centred, Op::Binary(Binary::Sub), &[source, mean]) = matcher.enter(x, 3)? else {
                return None;
            };
            let (lines, own) = matcher.mean(mean, mean, centred)?;
            let root = |id| matcher.lowering.root(id);
            (own == extent && root(lines) == root(source)).then_some(source)
        });
        let normalization = LayerNorm { extent, subtracts_mean: source.is_some(), epsilon };
        Some(LayerNormMatch { normalization, x: source.unwrap_or(x), scales: None, shifts: None })
    }

    /// Matches `id` as the mean along the innermost axis of a tensor, which in the shape of `like`
    /// broadcasts back along that axis of `whole`. Returns the tensor and the axis's length.
    fn mean(&mut self, id: ValueId, like: ValueId, whole: ValueId) -> Option<(ValueId, usize)> {
        let (_, Op::Reduce(Reduce::Mean), &[lines]) = self.enter(id, 1)? else { return None };
        let &[outer, extent, 1] = self.shape(lines) else { return None };
        let trailing = self.shape(like).iter().rev().take_while(|&&len| len == 1).count();
        let spread: usize = self.shape(whole).iter().rev().take(trailing).product();
        ((self.len(like), spread, self.len(whole)) == (outer, extent, outer * extent))
            .then_some((lines, extent))
    }
}
