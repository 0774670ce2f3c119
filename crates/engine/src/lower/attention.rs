//! Attention as exporters spell it: two products with factors, masks and a softmax between them.

use std::sync::Arc;

use cloister_graph::{Binary, Op, Unary, ValueId, broadcast_strides, strides};
use cloister_kernels::{Attention, AttentionMask, StridedBatch};

use super::Lowering;
use super::patterns::Trail;
use crate::step::{SlotId, Task};

#[derive(Clone)]
pub(super) struct Attending {
    attention: Attention,
    /// As [`Task::Attend`] reads them.
    reads: [Option<ValueId>; 5],
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, id: ValueId, found: Attending) -> SlotId {
        let reads = found.reads.map(|read| read.map(|read| self.plain(read)));
        let task =
            Task::Attend { attention: Arc::new(found.attention), heads: self.graph[id].shape[0] };
        self.step(task, reads.to_vec(), self.plain_bytes(id))
    }
}

impl Trail<'_> {
    pub(super) fn attention(&mut self, id: ValueId) -> Option<Attending> {
        let &[shares, values] = self.lowering.graph[id].operands() else { return None };
        let shape @ &[_, rows, length] = self.shape(shares) else { return None };
        let cleared = self.attempt(|trail| trail.cleared(shares));
        let uses = 1 + usize::from(cleared.is_some());
        let (_, Op::Softmax { logarithm: false }, &[lines]) =
            self.enter(cleared.unwrap_or(shares), uses)?
        else {
            return None;
        };
        if self.shape(lines)[1..] != [length, 1] {
            return None;
        }

        let (mut scores, len) = (lines, self.len(shares));
        // How `operand` broadcasts in `whole`, which must have the scores' own rows.
        let spread = |trail: &Self, operand: ValueId, whole: ValueId| {
            let whole = Some(trail.shape(whole)).filter(|whole| whole.ends_with(&shape[1..]))?;
            StridedBatch::new(whole, 0, &broadcast_strides(trail.shape(operand), whole.len()))
        };
        let shifts = self.attempt(|trail| {
            let (sum, Op::Binary(Binary::Add), &[main, shifts]) = trail.enter(scores, 1)? else {
                return None;
            };
            let stack = spread(trail, shifts, sum).filter(|_| trail.len(main) == len)?;
            scores = main;
            Some((shifts, stack))
        });
        let mask = self.attempt(|trail| {
            let (choice, Op::Select, &[mask, a, b]) = trail.enter(scores, 1)? else { return None };
            let (when, value, main) = match trail.number(a) {
                Some(value) => (true, value, b),
                None => (false, trail.number(b)?, a),
            };
            let stack = spread(trail, mask, choice).filter(|_| trail.len(main) == len)?;
            scores = main;
            Some((mask, AttentionMask { layout: stack, when, value }))
        });
        let mut scale = 1.0;
        let scores = self.unscaled(scores, &mut scale);
        let (product, Op::MatMul, &[queries, keys]) = self.enter(scores, 1)? else { return None };
        let (depth, width) = (self.shape(keys)[1], self.shape(id)[2]);
        if self.shape(product) != shape || depth == 0 || length == 0 {
            return None;
        }
        let [queries, keys] = [queries, keys].map(|operand| {
            let unscaled = self.unscaled(operand, &mut scale);
            self.strided(unscaled, operand)
        });
        let ((q, queries), (k, keys), (v, values)) =
            (queries?, keys?, self.strided(values, values)?);
        Some(Attending {
            reads: [
                Some(q),
                Some(k),
                Some(v),
                mask.map(|mask| mask.0),
                shifts.map(|shifts| shifts.0),
            ],
            attention: Attention {
                queries,
                keys,
                values,
                query_len: rows,
                head_dim: depth,
                key_len: length,
                value_dim: width,
                scale,
                mask: mask.map(|mask| mask.1),
                bias: shifts.map(|shifts| shifts.1),
                nan_to_zero: cleared.is_some(),
            },
        })
    }

    /// The `x` of `where(isnan(x), 0, x)`.
    fn cleared(&mut self, id: ValueId) -> Option<ValueId> {
        let (_, Op::Select, &[test, zero, x]) = self.enter(id, 1)? else { return None };
        let (_, Op::Unary(Unary::IsNan), &[tested]) = self.enter(test, 1)? else { return None };
        (tested == x && self.number(zero) == Some(0.0)).then_some(x)
    }

    /// What `id` is a multiple of. The factor goes into `scale`.
    fn unscaled(&mut self, mut id: ValueId, scale: &mut f32) -> ValueId {
        while let Some(inner) = self.attempt(|trail| {
            let (inner, factor) = match trail.enter(id, 1)? {
                (_, Op::Binary(Binary::Mul), &[x, factor]) => (x, trail.number(factor)?),
                (_, Op::Binary(Binary::Div), &[x, divisor]) => (x, trail.number(divisor)?.recip()),
                _ => return None,
            };
            *scale = Some(*scale * factor).filter(|scale| scale.is_normal())?;
            Some(inner)
        }) {
            id = inner;
        }
        id
    }

    /// Where the elements of `id` can be read, as matrices in the shape of `like`.
    fn strided(&mut self, id: ValueId, like: ValueId) -> Option<(ValueId, StridedBatch)> {
        let shape = self.shape(like);
        let viewed = self.attempt(|trail| {
            let (view, Op::View { start, strides }, &[source]) = trail.enter(id, 1)? else {
                return None;
            };
            let own = Some(trail.shape(view)).filter(|own| own.ends_with(&shape[1..]))?;
            Some((source, StridedBatch::new(own, *start, strides)?))
        });
        viewed.or_else(|| Some((id, StridedBatch::new(shape, 0, &strides(shape))?)))
    }
}
