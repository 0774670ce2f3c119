//! The loss of each example, and its gradient.

use cloister_graph::Target;
use cloister_kernels::LANES;

use super::Pass;
use crate::program::Action;
use crate::{Loss, Score};

/// A smaller error in a probability would carry subnormal numbers back, which are slow on many CPUs.
const LEAST_MISS: f64 = 1e-12;

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    loss: f64,
    /// Of those that have a class.
    right: Option<u64>,
    examples: u64,
}

impl Tally {
    pub fn score(self) -> Score {
        let mean = |sum: f64| (sum / self.examples as f64) as f32;
        Score { loss: mean(self.loss), accuracy: self.right.map(|right| mean(right as f64)) }
    }
}

impl Pass<'_> {
    pub(super) fn judge(
        &mut self,
        action: &Action,
        gradient: &mut [f32],
        [outputs, targets]: [&[f32]; 2],
    ) {
        let (count, batch, target) =
            (self.network.outputs(), self.settings.batch, self.feed.set.target);
        let (has_class, width) =
            (matches!(target, Target::Class(_)), count.next_multiple_of(LANES));
        // A validation's last batch is filled up with examples that have been counted.
        let left = if self.learns { u64::MAX } else { self.feed.set.count - self.tally.examples };
        gradient.fill(0.0);
        let mut gradients = gradient.chunks_mut(width);
        let examples = outputs.chunks(width).zip(targets.chunks(target.stored_values()));
        for (found, stored) in examples.take(left.min(action.examples.len() as u64) as usize) {
            // No address depends on the class.
            let wanted = || {
                (0..count).map(|at| {
                    if has_class { f32::from(stored[0] == at as f32) } else { stored[at] }
                })
            };
            let pairs = || {
                found
                    .iter()
                    .zip(wanted())
                    .map(|(&found, wanted)| (f64::from(found), f64::from(wanted)))
            };
            let slopes = gradients.next().unwrap_or_default().iter_mut().zip(pairs());
            match self.loss {
                Loss::CrossEntropy => {
                    let most = pairs().map(|(found, _)| found).fold(f64::MIN, f64::max);
                    let level =
                        most + libm::log(pairs().map(|(found, _)| libm::exp(found - most)).sum());
                    let mass: f64 = pairs().map(|(_, wanted)| wanted).sum();
                    self.tally.loss +=
                        pairs().map(|(found, wanted)| wanted * (level - found)).sum::<f64>();
                    for (slope, (found, wanted)) in slopes {
                        let miss = libm::exp(found - level) * mass - wanted;
                        *slope = (miss * f64::from(miss.abs() >= LEAST_MISS) / batch as f64) as f32;
                    }
                }
                Loss::SquaredError => {
                    let squares =
                        pairs().map(|(found, wanted)| (found - wanted) * (found - wanted));
                    self.tally.loss += squares.sum::<f64>() / count as f64;
                    for (slope, (found, wanted)) in slopes {
                        *slope = (2.0 * (found - wanted) / (count * batch) as f64) as f32;
                    }
                }
            }
            if has_class || self.loss == Loss::CrossEntropy {
                let is_right = greatest(found[..count].iter().copied()) == greatest(wanted());
                *self.tally.right.get_or_insert(0) += u64::from(is_right);
            }
            self.tally.examples += 1;
        }
    }
}

fn greatest(values: impl Iterator<Item = f32>) -> Option<usize> {
    values
        .enumerate()
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .map(|(at, _)| at)
}
