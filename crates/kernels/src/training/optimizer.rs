//! One step of an optimizer, with PyTorch's formulas.

use crate::Isa;

/// A moment below this is dropped, since subnormal numbers are slow on many CPUs.
const TINY: f32 = 1e-30;

#[derive(Clone, Copy, Debug)]
pub enum Update {
    Sgd {
        rate: f32,
        momentum: f32,
    },
    /// `corrections` are one less each beta to the power of the step.
    AdamW {
        rate: f32,
        betas: [f32; 2],
        corrections: [f32; 2],
        epsilon: f32,
    },
}

impl Update {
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
                    Self::Sgd { rate, .. } if first.is_empty() => {
                        for (value, slope) in pairs {
                            *value -= rate * (slope + decay * *value);
                        }
                    }
                    Self::Sgd { rate, momentum } => {
                        for ((value, slope), speed) in pairs.zip(first) {
                            *speed = flush(momentum * *speed + (slope + decay * *value));
                            *value -= rate * *speed;
                        }
                    }
                    Self::AdamW { rate, betas: [a, b], corrections, epsilon } => {
                        let (pace, root) = (rate / corrections[0], corrections[1].sqrt());
                        for (((value, slope), mean), square) in pairs.zip(first).zip(second) {
                            *mean = flush(a * *mean + (1.0 - a) * slope);
                            *square = flush(b * *square + (1.0 - b) * slope * slope);
                            *value = *value * (1.0 - rate * decay)
                                - pace * *mean / (square.sqrt() / root + epsilon);
                        }
                    }
                }
            },
        );
    }
}
