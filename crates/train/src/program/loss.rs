//! The actions of the loss.
//!
//! A language model's logits are too large to hold at once. Each shard of its last matrix gives a
//! few of their columns, which update each token's statistics while they are in the cache.

use cloister_graph::{Target, ValueId};

use super::schedule::Timing;
use super::{Builder, Shard, Task, Tensor};
use crate::network::flat;

/// The floats for one example's score, and for one token's statistics.
pub(crate) const SCORE_LEN: usize = 4;
pub(crate) const TOKEN_STATS_LEN: usize = 3;

pub(super) struct Logits {
    value: ValueId,
    tokens: Tensor,
    statistics: Tensor,
    /// Each shard's columns, and whether they have been turned into their gradient.
    parts: Vec<(Tensor, bool)>,
}

impl Builder<'_> {
    pub(super) fn expect_logits(&mut self, target: Target, tokens: &Tensor) {
        if target == Target::NextToken {
            let value = self.network.graph.origin(self.network.output());
            let statistics = self.batched(flat(TOKEN_STATS_LEN * self.network.dense(value).rows));
            self.logits =
                Some(Logits { value, tokens: tokens.clone(), statistics, parts: Vec::new() });
        }
    }

    pub(super) fn is_logits(&self, id: ValueId) -> bool {
        self.logits.as_ref().is_some_and(|logits| logits.value == id)
    }

    pub(super) fn add_logits(&mut self, shard: &Shard, part: Tensor) {
        let Logits { tokens, statistics, parts, .. } =
            self.logits.as_mut().expect("it is expected");
        self.schedule.each(
            Task::TokenStats(shard.outputs.clone()),
            &[statistics],
            &[&part, tokens],
        );
        parts.push((part, false));
    }

    pub(super) fn logits_gradient(&mut self, index: usize, shard: &Shard) -> Tensor {
        let Logits { tokens, statistics, parts, .. } =
            self.logits.as_mut().expect("it is expected");
        let (part, is_gradient) = &mut parts[index];
        if !std::mem::replace(is_gradient, true) {
            let task = Task::TokenGradient(shard.outputs.clone());
            self.schedule.each(task, &[part], &[statistics, tokens]);
        }
        part.clone()
    }

    pub(super) fn loss(&mut self, targets: &Tensor) {
        let (network, scores) = (self.network, self.tile(self.schedule.batch * SCORE_LEN));
        self.schedule.value = network.graph.origin(network.output());
        self.schedule.timing = Timing::EachExample;
        if let Some(Logits { tokens, statistics, .. }) = &self.logits {
            self.schedule.each(Task::TokenLoss, &[&Tensor::of(scores)], &[statistics, tokens]);
        } else {
            let y = self.row_major(network.output());
            let dy = if self.is_training { self.like(network.seed) } else { Tensor::absent() };
            self.schedule.each(Task::Loss, &[&Tensor::of(scores), &dy], &[&y, targets]);
            self.tensors[network.seed.0] = Some(dy);
        }
        self.schedule.gather(Timing::AfterBatch, scores, SCORE_LEN);
        self.schedule.once(Timing::AfterBatch, Task::Score, &[], &[scores]);
    }
}
