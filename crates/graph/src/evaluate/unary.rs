//! Element-wise functions of one operand.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::Scalar;

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    /// The absolute value.
    Abs,
    /// The inverse cosine.
    Acos,
    /// The inverse hyperbolic cosine.
    Acosh,
    /// The inverse sine.
    Asin,
    /// The inverse hyperbolic sine.
    Asinh,
    /// The inverse tangent.
    Atan,
    /// The inverse hyperbolic tangent.
    Atanh,
    /// Inverts each bit of an integer.
    BitwiseNot,
    /// Rounds up.
    Ceil,
    /// `alpha * (exp(x / alpha) - 1)` below zero, and otherwise `x`.
    Celu {
        /// The function tends to `-alpha` for very negative `x`.
        alpha: f32,
    },
    /// Limits `x` to a range. NaN stays NaN.
    Clamp {
        /// The lower bound.
        min: f32,
        /// The upper bound.
        max: f32,
    },
    /// The cosine.
    Cos,
    /// The hyperbolic cosine.
    Cosh,
    /// The Gauss error function.
    Erf,
    /// `e` to the power of `x`.
    Exp,
    /// `exp(x) - 1`, accurate near zero.
    Expm1,
    /// Rounds down.
    Floor,
    /// The Gaussian error linear unit.
    Gelu {
        /// Whether to use the approximation by `tanh`.
        approximate: bool,
    },
    /// `alpha * x + beta`, clamped to the range from 0 to 1.
    HardSigmoid {
        /// The slope.
        alpha: f32,
        /// The value at zero.
        beta: f32,
    },
    /// `x * clamp(x / 6 + 0.5, 0, 1)`.
    HardSwish,
    /// Whether `x` is infinite.
    IsInf {
        /// Whether negative infinity counts.
        negative: bool,
        /// Whether positive infinity counts.
        positive: bool,
    },
    /// Whether `x` is NaN.
    IsNan,
    /// `alpha * x` below zero, and otherwise `x`.
    LeakyRelu {
        /// The slope below zero.
        alpha: f32,
    },
    /// The natural logarithm.
    Log,
    /// `ln(1 + x)`, accurate near zero.
    Log1p,
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `-x`.
    Neg,
    /// Logical negation.
    Not,
    /// Rounds halves to even, adds `zero` and clamps. NaN becomes `min`.
    Quantize {
        /// The zero point.
        zero: f32,
        /// The least value of the quantized type.
        min: f32,
        /// The greatest value of the quantized type.
        max: f32,
    },
    /// `1 / x`.
    Reciprocal,
    /// Rounds to the nearest integer, and halves to even.
    Round,
    /// The scaled exponential linear unit. ELU is this with a `gamma` of one.
    Selu {
        /// Multiplies `exp(x) - 1` below zero.
        alpha: f32,
        /// Multiplies the whole result.
        gamma: f32,
    },
    /// Soft or hard thresholding, as ONNX's `Shrink`.
    Shrink {
        /// How far a value beyond the threshold moves towards zero.
        bias: f32,
        /// Values up to this magnitude become zero.
        lambda: f32,
    },
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// -1, 0 or 1.
    Sign,
    /// `x * sigmoid(x)`, also called swish.
    Silu,
    /// The sine.
    Sin,
    /// The hyperbolic sine.
    Sinh,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `x / (1 + abs(x))`.
    Softsign,
    /// The square root.
    Sqrt,
    /// The tangent.
    Tan,
    /// The hyperbolic tangent.
    Tanh,
    /// `x` above a threshold, and otherwise zero.
    ThresholdedRelu {
        /// The threshold.
        alpha: f32,
    },
}

impl Unary {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f32::INFINITY };

    pub(crate) fn is_predicate(self) -> bool {
        matches!(self, Self::IsInf { .. } | Self::IsNan | Self::Not)
    }

    #[inline]
    pub(crate) fn apply(self, value: Scalar) -> Scalar {
        match (self, value) {
            (Self::Abs, Scalar::Int(x)) => Scalar::Int(x.abs()),
            (Self::Neg, Scalar::Int(x)) => Scalar::Int(-x),
            (Self::RELU, Scalar::Int(x)) => Scalar::Int(x.max(0)),
            (Self::BitwiseNot, _) => Scalar::Int(!value.whole()),
            _ => Scalar::Float(self.of(value.real())),
        }
    }

    /// The function of a real number. It has the same bits on every machine, which the system's own
    /// library of functions would not give.
    #[inline]
    pub fn of(self, x: f64) -> f64 {
        let sigmoid = || 1.0 / (1.0 + libm::exp(-x));
        let softplus = || x.max(0.0) + libm::log1p(libm::exp(-x.abs()));
        let below_zero = |value: f64| if x < 0.0 { value } else { x };
        match self {
            Self::Abs => x.abs(),
            Self::Acos => libm::acos(x),
            Self::Acosh => libm::acosh(x),
            Self::Asin => libm::asin(x),
            Self::Asinh => libm::asinh(x),
            Self::Atan => libm::atan(x),
            Self::Atanh => libm::atanh(x),
            Self::BitwiseNot => -x - 1.0,
            Self::Ceil => x.ceil(),
            Self::Celu { alpha } => {
                below_zero(f64::from(alpha) * libm::expm1(x / f64::from(alpha)))
            }
            Self::Clamp { .. } if x.is_nan() => x,
            Self::Clamp { min, max } => x.max(min.into()).min(max.into()),
            Self::Cos => libm::cos(x),
            Self::Cosh => libm::cosh(x),
            Self::Erf => libm::erf(x),
            Self::Exp => libm::exp(x),
            Self::Expm1 => libm::expm1(x),
            Self::Floor => x.floor(),
            Self::Gelu { approximate: false } => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            Self::Gelu { approximate: true } => {
                0.5 * x * (1.0 + libm::tanh(FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)))
            }
            Self::HardSigmoid { alpha, beta } => {
                (x * f64::from(alpha) + f64::from(beta)).clamp(0.0, 1.0)
            }
            Self::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
            Self::IsInf { negative, positive } => {
                (x.is_infinite() && if x < 0.0 { negative } else { positive }).into()
            }
            Self::IsNan => x.is_nan().into(),
            Self::LeakyRelu { alpha } => below_zero(x * f64::from(alpha)),
            Self::Log => libm::log(x),
            Self::Log1p => libm::log1p(x),
            Self::Mish => x * libm::tanh(softplus()),
            Self::Neg => -x,
            Self::Not => (x == 0.0).into(),
            Self::Quantize { zero, min, max } => {
                (x.round_ties_even() + f64::from(zero)).max(min.into()).min(max.into())
            }
            Self::Reciprocal => x.recip(),
            Self::Round => x.round_ties_even(),
            Self::Selu { alpha, gamma } => {
                f64::from(gamma) * below_zero(f64::from(alpha) * libm::expm1(x))
            }
            Self::Shrink { bias, lambda } if x.abs() > lambda.into() => {
                x - x.signum() * f64::from(bias)
            }
            Self::Shrink { .. } => 0.0,
            Self::Sigmoid => sigmoid(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Silu => x * sigmoid(),
            Self::Sin => libm::sin(x),
            Self::Sinh => libm::sinh(x),
            Self::Softplus => softplus(),
            Self::Softsign => x / (1.0 + x.abs()),
            Self::Sqrt => x.sqrt(),
            Self::Tan => libm::tan(x),
            Self::Tanh => libm::tanh(x),
            Self::ThresholdedRelu { alpha } if x > alpha.into() => x,
            Self::ThresholdedRelu { .. } => 0.0,
        }
    }
}
