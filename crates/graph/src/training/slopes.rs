//! The derivatives of the element-wise functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use crate::Unary;

impl Unary {
    /// The derivative, if there is one. `at` is the function's result if it
    /// [has its slope from that](Self::has_slope_from_output), and otherwise its argument.
    #[inline]
    pub fn slope(self, at: f64) -> Option<f64> {
        let (x, y) = (at, at);
        let between = |low: f64, high: f64| f64::from(low < at && at < high);
        let sigmoid = || Self::Sigmoid.of(x);
        Some(match self {
            Self::Abs => Self::Sign.of(x),
            Self::Acos => -(1.0 - x * x).sqrt().recip(),
            Self::Acosh => (x * x - 1.0).sqrt().recip(),
            Self::Asin => (1.0 - x * x).sqrt().recip(),
            Self::Asinh => (x * x + 1.0).sqrt().recip(),
            Self::Atan => (1.0 + x * x).recip(),
            Self::Atanh => (1.0 - x * x).recip(),
            Self::Celu { alpha } => libm::exp(x.min(0.0) / f64::from(alpha)),
            Self::Clamp { min, max } => between(min.into(), max.into()),
            Self::Cos => -libm::sin(x),
            Self::Cosh => libm::sinh(x),
            Self::Erf => FRAC_2_SQRT_PI * libm::exp(-x * x),
            Self::Exp => y,
            Self::Expm1 => libm::exp(x),
            Self::Gelu { approximate: false } => {
                let density = 0.5 * FRAC_2_PI.sqrt() * libm::exp(-0.5 * x * x);
                0.5 * libm::erfc(-x * FRAC_1_SQRT_2) + x * density
            }
            Self::Gelu { approximate: true } => {
                let tanh = libm::tanh(FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x));
                let growth = FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
                0.5 * (1.0 + tanh + x * (1.0 - tanh * tanh) * growth)
            }
            Self::HardSigmoid { alpha, .. } => f64::from(alpha) * between(0.0, 1.0),
            Self::HardSwish => f64::from(x >= 3.0) + between(-3.0, 3.0) * (x / 3.0 + 0.5),
            Self::LeakyRelu { alpha } if at <= 0.0 => alpha.into(),
            Self::LeakyRelu { .. } => 1.0,
            Self::Log => x.recip(),
            Self::Log1p => (1.0 + x).recip(),
            Self::Mish => {
                let tanh = libm::tanh(Self::Softplus.of(x));
                tanh + x * (1.0 - tanh * tanh) * sigmoid()
            }
            Self::Neg => -1.0,
            Self::Reciprocal => -(x * x).recip(),
            Self::Selu { gamma, .. } if x > 0.0 => gamma.into(),
            Self::Selu { alpha, gamma } => f64::from(gamma) * f64::from(alpha) * libm::exp(x),
            Self::Shrink { lambda, .. } => f64::from(x.abs() > lambda.into()),
            Self::Sigmoid => y * (1.0 - y),
            Self::Silu => sigmoid() * (1.0 + x * (1.0 - sigmoid())),
            Self::Sin => libm::cos(x),
            Self::Sinh => libm::cosh(x),
            Self::Softplus => sigmoid(),
            Self::Softsign => ((1.0 + x.abs()) * (1.0 + x.abs())).recip(),
            Self::Sqrt => 0.5 / y,
            Self::Tan => 1.0 + y * y,
            Self::Tanh => 1.0 - y * y,
            Self::ThresholdedRelu { alpha } => f64::from(x > alpha.into()),
            _ => return None,
        })
    }

    /// Whether the [slope](Self::slope) follows from the result, so that the argument need not be
    /// kept.
    pub fn has_slope_from_output(self) -> bool {
        use Unary::*;
        match self {
            LeakyRelu { alpha } => alpha >= 0.0,
            Clamp { .. } | Exp | HardSigmoid { .. } | Sigmoid | Sqrt | Tan | Tanh => true,
            _ => false,
        }
    }

    /// Whether it is a ReLU, leaky or bounded.
    pub fn is_piecewise_linear(self) -> bool {
        match self {
            Self::Clamp { min, max } => min.is_finite() && min < max,
            other => matches!(other, Self::LeakyRelu { .. }),
        }
    }

    /// Whether it is constant between jumps, so that no gradient passes through it.
    pub(super) fn is_step(self) -> bool {
        matches!(self, Self::Ceil | Self::Floor | Self::Round | Self::Sign)
    }
}

#[cfg(test)]
mod tests {
    use super::Unary::{self, *};

    #[test]
    fn each_slope_is_that_of_its_function() {
        let (alpha, approximate) = (0.3, true);
        #[rustfmt::skip]
        let functions: [Unary; 35] = [
            Abs, Acos, Acosh, Asin, Asinh, Atan, Atanh, Celu { alpha }, Clamp { min: -0.5, max: 2.0 },
            Cos, Cosh, Erf, Exp, Expm1, Gelu { approximate }, Gelu { approximate: false },
            HardSigmoid { alpha, beta: 0.5 }, HardSwish, LeakyRelu { alpha },
            LeakyRelu { alpha: -alpha }, Log, Log1p, Mish, Neg, Reciprocal,
            Selu { alpha, gamma: 1.1 }, Shrink { bias: 0.1, lambda: 0.5 }, Sigmoid, Silu, Sin, Sinh,
            Softplus, Softsign, Sqrt, ThresholdedRelu { alpha },
        ];
        for function in functions.into_iter().chain([Tan, Tanh]) {
            let points = [-3.7, -1.2, -0.4, 0.2, 0.8, 1.3, 3.4].into_iter();
            for x in points.filter(|&x| function.of(x).is_finite()) {
                let expected = (function.of(x + 1e-6) - function.of(x - 1e-6)) / 2e-6;
                let at = if function.has_slope_from_output() { function.of(x) } else { x };
                let found = function.slope(at).unwrap();
                assert!(
                    (found - expected).abs() < 1e-6,
                    "{function:?} at {x}: {found}, {expected}"
                );
            }
        }
    }
}
