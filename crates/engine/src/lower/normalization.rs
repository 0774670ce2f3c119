//! Layer, group, instance and RMS normalization, as operators or spelled out.

use cloister_graph::{Binary, Op, Reduce, Unary, ValueId};
use cloister_kernels::LayerNorm;

use super::Lowering;
use super::patterns::Trail;
use crate::step::{SlotId, Task};

#[derive(Clone, Copy)]
pub(super) struct Normalizing {
    normalization: LayerNorm,
    x: ValueId,
    scales: Option<ValueId>,
    shifts: Option<ValueId>,
}

impl Lowering<'_> {
    pub(super) fn normalize(&mut self, id: ValueId, found: Normalizing) -> SlotId {
        let Normalizing { normalization, x, scales, shifts } = found;
        let reads = [Some(x), scales, shifts].map(|read| read.map(|read| self.plain(read)));
        let task = Task::Normalize { normalization, len: self.graph[id].len() };
        self.step(task, reads.to_vec(), self.plain_bytes(id))
    }
}

impl Trail<'_> {
    /// `x / deviation`, perhaps times a list, perhaps plus another.
    pub(super) fn normalization(&mut self, id: ValueId) -> Option<Normalizing> {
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

    fn quotient(&mut self, id: ValueId, x: ValueId, deviation: ValueId) -> Option<Normalizing> {
        let (_, Op::Unary(Unary::Sqrt), &[sum]) = self.enter(deviation, 1)? else { return None };
        let (_, Op::Binary(Binary::Add), &[variance, epsilon]) = self.enter(sum, 1)? else {
            return None;
        };
        let (epsilon, (squares, extent)) =
            (self.number(epsilon)?, self.mean(variance, deviation, id)?);
        let (_, Op::Binary(Binary::Mul), factors) = self.enter(squares, 1)? else { return None };
        if factors != [x, x] || self.len(x) != self.len(id) {
            return None;
        }
        let source = self.attempt(|trail| {
            let (centred, Op::Binary(Binary::Sub), &[source, mean]) = trail.enter(x, 3)? else {
                return None;
            };
            let (lines, own) = trail.mean(mean, mean, centred)?;
            let root = |id| trail.lowering.root(id);
            (own == extent && root(lines) == root(source)).then_some(source)
        });
        let normalization = LayerNorm { extent, subtracts_mean: source.is_some(), epsilon };
        Some(Normalizing { normalization, x: source.unwrap_or(x), scales: None, shifts: None })
    }

    /// If `id` has the mean of each line of neighbours, and in the shape of `like` broadcasts over
    /// those lines in `whole`: the lines and their length.
    fn mean(&mut self, id: ValueId, like: ValueId, whole: ValueId) -> Option<(ValueId, usize)> {
        let (_, Op::Reduce(Reduce::Mean), &[lines]) = self.enter(id, 1)? else { return None };
        let &[outer, extent, 1] = self.shape(lines) else { return None };
        let trailing = self.shape(like).iter().rev().take_while(|&&len| len == 1).count();
        let spread: usize = self.shape(whole).iter().rev().take(trailing).product();
        ((self.len(like), spread, self.len(whole)) == (outer, extent, outer * extent))
            .then_some((lines, extent))
    }
}
