//! One step of an optimizer, with PyTorch's formulas.

use crate::Isa;

/// A moment below this is dropped, since subnormal numbers are slow on many CPUs.
const TINY: f32 = 1e-30;

#[derive(Clone, Copy, Debug)]
pub enum OptimizerStep {
    Sgd {
        learning_rate: f32,
        momentum: f32,
    },
    /// `bias_corrections` are one less each beta to the power of the step.
    AdamW {
        learning_rate: f32,
        betas: [f32; 2],
        bias_corrections: [f32; 2],
        epsilon: f32,
    },
}

impl OptimizerStep {
    /// Moments that the optimizer does not keep are empty.
    pub fn apply(
        self,
        isa: Isa,
        decay: f32,
        gradient: &[f32],
        [values, first, second]: [&mut [f32]; 3],
    ) {
        let flush = |moment: f32| if moment.abs() < TINY { 0.0 } else { moment };
        isa.with(
            #[inline(always)]
            move || {
                let pairs = values.iter_mut().zip(gradient);
                match self {
                    Self::Sgd { learning_rate, .. } if first.is_empty() => {
                        for (value, slope) in pairs {
                            *value -= learning_rate * (slope + decay * *value);
                        }
                    }
                    Self::Sgd { learning_rate, momentum } => {
                        for ((value, slope), speed) in pairs.zip(first) {
                            *speed = flush(momentum * *speed + (slope + decay * *value));
                            *value -= learning_rate * *speed;
                        }
                    }
                    Self::AdamW { learning_rate, betas: [a, b], bias_corrections, epsilon } => {
                        let (pace, root) =
                            (learning_rate / bias_corrections[0], bias_corrections[1].sqrt());
                        for (((value, slope), mean), square) in pairs.zip(first).zip(second) {
                            *mean = flush(a * *mean + (1.0 - a) * slope);
                            *square = flush(b * *square + (1.0 - b) * slope * slope);
                            *value = *value * (1.0 - learning_rate * decay)
                                - pace * *mean / (square.sqrt() / root + epsilon);
                        }
                    }
                }
            },
        );
    }
}
