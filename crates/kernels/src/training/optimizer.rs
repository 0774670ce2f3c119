//! One step of an optimizer, with PyTorch's formulas.

use crate::Isa;

/// A moment below this is dropped, since subnormal numbers are slow on many CPUs.
const TINY: f32 = 1e-30;

/// An optimizer with its settings for one step.
#[derive(Clone, Copy, Debug)]
pub enum OptimizerStep {
    /// Stochastic gradient descent.
    Sgd {
        /// The learning rate at this step.
        learning_rate: f32,
        /// The factor by which the velocity decays.
        momentum: f32,
    },
    /// Adam with decoupled weight decay.
    AdamW {
        /// The learning rate at this step.
        learning_rate: f32,
        /// The factors by which the first and the second moment decay.
        betas: [f32; 2],
        /// `1 - beta^step` for each beta.
        bias_corrections: [f32; 2],
        /// Added to the denominator.
        epsilon: f32,
    },
}

impl OptimizerStep {
    /// Updates the weights in `values` and their `first` and `second` moments, with weight decay
    /// `decay`. Pass an empty slice for a moment that the optimizer does not keep.
    pub fn apply(
        self,
        isa: Isa,
        decay: f32,
        gradient: &[f32],
        [values, first, second]: [&mut [f32]; 3],
    ) {
        let flush = |moment: f32| if moment.abs() < TINY { 0.0 } else { moment };
        isa.vectorize(
            #[inline(always)]
            move || {
                let pairs = values.iter_mut().zip(gradient);
                match self {
                    Self::Sgd { learning_rate, .. } if first.is_empty() => {
                        for (value, grad) in pairs {
                            *value -= learning_rate * (grad + decay * *value);
                        }
                    }
                    Self::Sgd { learning_rate, momentum } => {
                        for ((value, grad), velocity) in pairs.zip(first) {
                            *velocity = flush(momentum * *velocity + (grad + decay * *value));
                            *value -= learning_rate * *velocity;
                        }
                    }
                    Self::AdamW {
                        learning_rate,
                        betas: [beta1, beta2],
                        bias_corrections,
                        epsilon,
                    } => {
                        let (step_size, root) =
                            (learning_rate / bias_corrections[0], bias_corrections[1].sqrt());
                        for (((value, grad), mean), square) in pairs.zip(first).zip(second) {
                            *mean = flush(beta1 * *mean + (1.0 - beta1) * grad);
                            *square = flush(beta2 * *square + (1.0 - beta2) * grad * grad);
                            *value = *value * (1.0 - learning_rate * decay)
                                - step_size * *mean / (square.sqrt() / root + epsilon);
                        }
                    }
                }
            },
        );
    }
}
