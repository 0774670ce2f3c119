//! Recognizes attention as exporters write it: two matrix products, with scaling, masks and a
//! softmax between them.

use std::sync::Arc;

use cloister_graph::{Binary, Op, Unary, ValueId, broadcast_strides, strides};
use cloister_kernels::{Attention, AttentionMask, StridedBatch};

use super::Lowering;
use super::matcher::PatternMatcher;
use super::views::StridedView;
use crate::step::{SlotId, Task};

#[derive(Clone)]
pub(super) struct AttentionMatch {
    attention: Attention,
    /// In the order of [`Task::Attention`].
    reads: [Option<ValueId>; 6],
}

impl Lowering<'_> {
    pub(super) fn lower_attention(&mut self, id: ValueId, found: AttentionMatch) -> SlotId {
        let reads = found.reads.map(|read| read.map(|read| self.plain(read)));
        let task = Task::Attention {
            attention: Arc::new(found.attention),
            heads: self.graph[id].shape[0],
        };
        self.step(task, reads.to_vec(), self.plain_bytes(id))
    }
}

impl PatternMatcher<'_> {
    pub(super) fn attention(&mut self, id: ValueId) -> Option<AttentionMatch> {
        let &[probabilities, values] = self.lowering.graph[id].operands() else { return None };
        let shape @ &[_, rows, length] = self.shape(probabilities) else { return None };
        let nan_to_zero = self.attempt(|matcher| matcher.nan_to_zero(probabilities));
        let uses = 1 + usize::from(nan_to_zero.is_some());
        let (_, Op::Softmax { logarithm: false }, &[lines]) =
            self.enter(nan_to_zero.unwrap_or(probabilities), uses)?
        else {
            return None;
        };
        if self.shape(lines)[1..] != [length, 1] {
            return None;
        }

        let (mut scores, len) = (lines, self.len(probabilities));
        // The strides with which `operand` broadcasts in `whole`, whose last two axes must be those
        // of the scores.
        let broadcast = |matcher: &Self, operand: ValueId, whole: ValueId| {
            let whole = Some(matcher.shape(whole)).filter(|whole| whole.ends_with(&shape[1..]))?;
            StridedBatch::new(whole, 0, &broadcast_strides(matcher.shape(operand), whole.len()))
        };
        let mut biases = [None; 2];
        // Backwards, so the one that is added last is found first.
        for bias in biases.iter_mut().rev() {
            *bias = self.attempt(|matcher| {
                let (sum, Op::Binary(Binary::Add), &[main, bias]) = matcher.enter(scores, 1)?
                else {
                    return None;
                };
                let stack = broadcast(matcher, bias, sum).filter(|_| matcher.len(main) == len)?;
                scores = main;
                Some((bias, stack))
            });
        }
        let mask = self.attempt(|matcher| {
            let (choice, Op::Select, &[mask, a, b]) = matcher.enter(scores, 1)? else {
                return None;
            };
            let (when, value, main) = match matcher.scalar(a) {
                Some(value) => (true, value, b),
                None => (false, matcher.scalar(b)?, a),
            };
            let stack = broadcast(matcher, mask, choice).filter(|_| matcher.len(main) == len)?;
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
        let [first, second] = biases.map(|bias| bias.map(|bias| bias.0));
        Some(AttentionMatch {
            reads: [Some(q), Some(k), Some(v), mask.map(|mask| mask.0), first, second],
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
                biases: biases.map(|bias| bias.map(|bias| bias.1)),
                nan_to_zero: nan_to_zero.is_some(),
            },
        })
    }

    /// The `x` of `where(isnan(x), 0, x)`.
    fn nan_to_zero(&mut self, id: ValueId) -> Option<ValueId> {
        let (_, Op::Select, &[test, zero, x]) = self.enter(id, 1)? else { return None };
        let (_, Op::Unary(Unary::IsNan), &[tested]) = self.enter(test, 1)? else { return None };
        (tested == x && self.scalar(zero) == Some(0.0)).then_some(x)
    }

    /// Strips constant factors from `id`, and multiplies them into `scale`.
    fn unscaled(&mut self, mut id: ValueId, scale: &mut f32) -> ValueId {
        while let Some(inner) = self.attempt(|matcher| {
            let (inner, factor) = match matcher.enter(id, 1)? {
                (_, Op::Binary(Binary::Mul), &[x, factor]) => (x, matcher.scalar(factor)?),
                (_, Op::Binary(Binary::Div), &[x, divisor]) => {
                    (x, matcher.scalar(divisor)?.recip())
                }
                _ => return None,
            };
            *scale = Some(*scale * factor).filter(|scale| scale.is_normal())?;
            Some(inner)
        }) {
            id = inner;
        }
        id
    }

    /// The value and strides from which `id` can be read as matrices in the shape of `like`. It
    /// looks through views, such as transpositions and slices, which then need not be computed.
    fn strided(&mut self, id: ValueId, like: ValueId) -> Option<(ValueId, StridedBatch)> {
        let shape = self.shape(like);
        let viewed = self.attempt(|matcher| {
            let (view, ..) = matcher.enter(id, 1)?;
            let StridedView { source, start, strides } = matcher.lowering.innermost_view(view)?;
            let own = Some(matcher.shape(view)).filter(|own| own.ends_with(&shape[1..]))?;
            Some((source, StridedBatch::new(own, start, &strides)?))
        });
        viewed.or_else(|| Some((id, StridedBatch::new(shape, 0, &strides(shape))?)))
    }
}
