//! The cross-entropy of each token's prediction of the next. All tokens cost the same work, whether
//! they count or not.
//!
//! A token's statistics are the largest logit so far, the sum of the exponentials below that, and
//! the logit of the right token.

use std::hint::select_unpredictable;
use std::ops::Range;

use cloister_graph::Target;
use cloister_kernels::LANES;
use cloister_kernels::training::{exponentiate, largest, sum};

use super::Pass;
use super::loading::tokens;
use super::loss::ExampleScore;
use crate::program::{Action, TOKEN_STATS_LEN};

impl Pass<'_> {
    pub(super) fn predicts_tokens(&self) -> bool {
        self.loader.set.target == Target::NextToken
    }

    pub(super) fn token_stats(
        &mut self,
        action: &Action,
        columns: &Range<usize>,
        statistics: &mut [f32],
        [logits, text]: [&[f32]; 2],
    ) {
        let (len, isa) = (self.network.dense(action.value).rows, self.isa);
        let (count, width) = (action.examples.len(), columns.len());
        let examples = statistics
            .chunks_mut(statistics.len() / count)
            .zip(logits.chunks(logits.len() / count));
        for (example, (statistics, logits)) in examples.enumerate() {
            let text = tokens(text, example, len);
            let own = &mut statistics[..len * TOKEN_STATS_LEN];
            self.with_scratch(own, (TOKEN_STATS_LEN, width), |row, own, scratch| {
                let (line, scratch) = (&logits[row * width..][..width], &mut scratch[..width]);
                if columns.start == 0 {
                    own.copy_from_slice(&[f32::MIN, 0.0, f32::NAN]);
                }
                let top = largest(isa, line).max(own[0]);
                scratch.copy_from_slice(line);
                exponentiate(isa, scratch, top);
                let (_, is_here, column) = expected(text, row, columns);
                own[1] = own[1] * libm::expf(own[0] - top) + sum(isa, scratch);
                own[2] = select_unpredictable(is_here, line[column], own[2]);
                own[0] = top;
            });
        }
    }

    pub(super) fn token_loss(
        &mut self,
        action: &Action,
        scores: &mut [f32],
        [statistics, text]: [&[f32]; 2],
    ) {
        let len = self.network.dense(action.value).rows;
        for (example, place) in action.examples.clone().enumerate() {
            let mut score = ExampleScore::default();
            for (row, &[top, total, right]) in
                of_example(statistics, example, len).iter().enumerate()
            {
                let (counts, ..) = expected(tokens(text, example, len), row, &(0..1));
                let loss = f64::from(top) + libm::log(total.into()) - f64::from(right);
                score.loss += select_unpredictable(counts, loss, 0.0);
                score.correct += u32::from(counts & (right == top));
                score.count += u32::from(counts);
            }
            self.store_score(score, place, scores);
        }
    }

    /// The gradient of the sum of the losses. The optimizer divides it by their number.
    pub(super) fn token_gradient(
        &mut self,
        action: &Action,
        columns: &Range<usize>,
        logits: &mut [f32],
        [statistics, text]: [&[f32]; 2],
    ) {
        let (len, width, isa) = (self.network.dense(action.value).rows, columns.len(), self.isa);
        for (example, logits) in logits.chunks_mut(logits.len() / action.examples.len()).enumerate()
        {
            let (text, statistics) =
                (tokens(text, example, len), of_example(statistics, example, len));
            self.in_parts(&mut logits[..len * width], (width, width), |row, line| {
                let ([top, total, _], (counts, is_here, column)) =
                    (statistics[row], expected(text, row, columns));
                exponentiate(isa, line, top);
                let factor = f32::from(counts) / total;
                line.iter_mut().for_each(|value| *value *= factor);
                line[column] -= f32::from(counts & is_here);
            });
        }
    }
}

fn of_example(statistics: &[f32], example: usize, len: usize) -> &[[f32; TOKEN_STATS_LEN]] {
    &statistics[example * (len * TOKEN_STATS_LEN).next_multiple_of(LANES)..].as_chunks().0[..len]
}

/// About the token after `row`: whether it counts, whether `columns` has it, and a place in them
/// that is its own if so.
fn expected([ids, flags]: [&[i32]; 2], row: usize, columns: &Range<usize>) -> (bool, bool, usize) {
    let next = |list: &[i32]| list.get(row + 1).copied().unwrap_or(0);
    let column = (next(ids) as u32 as usize).wrapping_sub(columns.start);
    (next(flags) != 0, column < columns.len(), column.min(columns.len() - 1))
}
