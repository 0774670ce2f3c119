//! The loss of each example, and its gradient.

use cloister_graph::Target;
use cloister_kernels::LANES;

use super::Pass;
use crate::program::Action;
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
    examples: u64,
}

impl ScoreSums {
    pub fn score(self) -> Score {
        let mean = |sum: f64| (sum / self.examples as f64) as f32;
        Score { loss: mean(self.loss), accuracy: self.correct.map(|correct| mean(correct as f64)) }
    }
}

impl Pass<'_> {
    pub(super) fn loss(
        &mut self,
        action: &Action,
        gradient: &mut [f32],
        [outputs, targets]: [&[f32]; 2],
    ) {
        let (count, batch, target) =
            (self.network.outputs(), self.settings.batch, self.loader.set.target);
        let (has_class, width) =
            (matches!(target, Target::Class(_)), count.next_multiple_of(LANES));
        // The last validation batch wraps around. Do not count those examples twice.
        let remaining = if self.is_training {
            u64::MAX
        } else {
            self.loader.set.count - self.score_sums.examples
        };
        gradient.fill(0.0);
        let mut gradients = gradient.chunks_mut(width);
        let examples = outputs.chunks(width).zip(targets.chunks(target.stored_values()));
        for (output, stored) in examples.take(remaining.min(action.examples.len() as u64) as usize)
        {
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
                    self.score_sums.loss += pairs()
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
                    self.score_sums.loss += squares.sum::<f64>() / count as f64;
                    for (gradient, (output, expected)) in gradient_pairs {
                        *gradient = (2.0 * (output - expected) / (count * batch) as f64) as f32;
                    }
                }
            }
            if has_class || self.loss == Loss::CrossEntropy {
                let is_correct = argmax(output[..count].iter().copied()) == argmax(expected());
                *self.score_sums.correct.get_or_insert(0) += u64::from(is_correct);
            }
            self.score_sums.examples += 1;
        }
    }
}

fn argmax(values: impl Iterator<Item = f32>) -> Option<usize> {
    values
        .enumerate()
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .map(|(at, _)| at)
}
