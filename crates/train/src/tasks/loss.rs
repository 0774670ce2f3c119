//! The loss of each example, and its gradient.

use cloister_graph::Target;
use cloister_kernels::LANES;

use super::Pass;
use crate::program::{Action, SCORE_LEN};
use crate::{Loss, Score};

/// Smaller errors in a probability are flushed to zero. Backpropagating them would produce
/// subnormal numbers, which are slow on many CPUs.
const MIN_ERROR: f64 = 1e-12;

/// Running totals, from which a [`Score`] is computed.
#[derive(Clone, Copy, Default)]
pub(crate) struct ScoreSums {
    loss: f64,
    /// The number of correct predictions. `None` in a regression.
    correct: Option<u64>,
    /// The number of examples, or for a language model of the tokens that count.
    pub(super) count: u64,
}

/// One example's terms of those.
#[derive(Clone, Copy, Default)]
pub(super) struct ExampleScore {
    pub loss: f64,
    pub correct: u32,
    pub count: u32,
}

impl ScoreSums {
    pub fn score(self) -> Score {
        let mean = |sum: f64| (sum / self.count.max(1) as f64) as f32;
        Score { loss: mean(self.loss), accuracy: self.correct.map(|correct| mean(correct as f64)) }
    }
}

impl Pass<'_> {
    pub(super) fn store_score(&self, score: ExampleScore, place: usize, scores: &mut [f32]) {
        let loss = if self.totals.is_faulty { f64::NAN } else { score.loss };
        let counts = u64::from(score.correct) << 32 | u64::from(score.count);
        let words: [f32; SCORE_LEN] = bytemuck::cast([loss.to_bits(), counts]);
        scores.as_chunks_mut().0[place] = words;
    }

    pub(super) fn score(&mut self, scores: &[f32]) {
        // The last validation batch wraps around. Do not count those examples twice.
        let remaining =
            if self.is_training { u64::MAX } else { self.loader.set.count - self.first_position() };
        let has_classes =
            matches!(self.loader.set.target, Target::Class(_)) || self.loss == Loss::CrossEntropy;
        let sums = &mut self.totals.scores;
        for &words in
            &scores.as_chunks::<SCORE_LEN>().0[..remaining.min(self.settings.batch as u64) as usize]
        {
            let [loss, counts]: [u64; 2] = bytemuck::cast(words);
            sums.loss += f64::from_bits(loss);
            sums.correct = has_classes.then(|| sums.correct.unwrap_or(0) + (counts >> 32));
            sums.count += u64::from(counts as u32);
        }
    }

    pub(super) fn loss(
        &mut self,
        action: &Action,
        [scores, gradient]: [&mut [f32]; 2],
        [outputs, targets]: [&[f32]; 2],
    ) {
        let (count, target) = (self.network.outputs(), self.loader.set.target);
        let batch = self.settings.batch * self.settings.batches() as usize;
        let (has_class, width) =
            (matches!(target, Target::Class(_)), count.next_multiple_of(LANES));
        gradient.fill(0.0);
        let mut gradients = gradient.chunks_mut(width);
        let examples =
            outputs.chunks(width).zip(targets.chunks(targets.len() / action.examples.len()));
        for (place, (output, stored)) in action.examples.clone().zip(examples) {
            let mut score = ExampleScore { count: 1, ..ExampleScore::default() };
            // Build the one-hot target by comparing, so that no memory address depends on the
            // class.
            let expected = || {
                (0..count).map(|at| {
                    if has_class { f32::from(stored[0] == at as f32) } else { stored[at] }
                })
            };
            let pairs = || {
                output
                    .iter()
                    .zip(expected())
                    .map(|(&output, expected)| (f64::from(output), f64::from(expected)))
            };
            let gradient_pairs = gradients.next().unwrap_or_default().iter_mut().zip(pairs());
            match self.loss {
                Loss::CrossEntropy => {
                    let max = pairs().map(|(output, _)| output).fold(f64::MIN, f64::max);
                    let log_sum_exp =
                        max + libm::log(pairs().map(|(output, _)| libm::exp(output - max)).sum());
                    let mass: f64 = pairs().map(|(_, expected)| expected).sum();
                    score.loss = pairs()
                        .map(|(output, expected)| expected * (log_sum_exp - output))
                        .sum::<f64>();
                    for (gradient, (output, expected)) in gradient_pairs {
                        let error = libm::exp(output - log_sum_exp) * mass - expected;
                        *gradient =
                            (error * f64::from(error.abs() >= MIN_ERROR) / batch as f64) as f32;
                    }
                }
                Loss::SquaredError => {
                    let squares =
                        pairs().map(|(output, expected)| (output - expected) * (output - expected));
                    score.loss = squares.sum::<f64>() / count as f64;
                    for (gradient, (output, expected)) in gradient_pairs {
                        *gradient = (2.0 * (output - expected) / (count * batch) as f64) as f32;
                    }
                }
            }
            score.correct = (argmax(output[..count].iter().copied()) == argmax(expected())).into();
            self.store_score(score, place, scores);
        }
    }
}

fn argmax(values: impl Iterator<Item = f32>) -> Option<usize> {
    values
        .enumerate()
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .map(|(at, _)| at)
}
