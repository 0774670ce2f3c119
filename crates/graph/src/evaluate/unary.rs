use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::Scalar;

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    BitwiseNot,
    Ceil,
    Celu {
        alpha: f32,
    },
    Clamp {
        min: f32,
        max: f32,
    },
    Cos,
    Cosh,
    Erf,
    Exp,
    Expm1,
    Floor,
    Gelu {
        approximate: bool,
    },
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    HardSwish,
    IsInf {
        negative: bool,
        positive: bool,
    },
    IsNan,
    LeakyRelu {
        alpha: f32,
    },
    Log,
    Log1p,
    Mish,
    Neg,
    Not,
    /// Rounds, adds `zero` and clamps. NaN becomes `min`.
    Quantize {
        zero: f32,
        min: f32,
        max: f32,
    },
    Reciprocal,
    Round,
    /// ELU is this with a `gamma` of one.
    Selu {
        alpha: f32,
        gamma: f32,
    },
    Shrink {
        bias: f32,
        lambda: f32,
    },
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Sinh,
    Softplus,
    Softsign,
    Sqrt,
    Tan,
    Tanh,
    ThresholdedRelu {
        alpha: f32,
    },
}

impl Unary {
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f32::INFINITY };

    pub(crate) fn is_predicate(self) -> bool {
        matches!(self, Self::IsInf { .. } | Self::IsNan | Self::Not)
    }

    #[inline]
    pub(crate) fn apply(self, value: Scalar) -> Scalar {
        match (self, value) {
            (Self::Abs, Scalar::Whole(x)) => Scalar::Whole(x.abs()),
            (Self::Neg, Scalar::Whole(x)) => Scalar::Whole(-x),
            (Self::RELU, Scalar::Whole(x)) => Scalar::Whole(x.max(0)),
            (Self::BitwiseNot, _) => Scalar::Whole(!value.whole()),
            _ => Scalar::Real(self.real(value.real())),
        }
    }

    #[inline]
    fn real(self, x: f64) -> f64 {
        let sigmoid = || 1.0 / (1.0 + (-x).exp());
        let softplus = || x.max(0.0) + (-x.abs()).exp().ln_1p();
        let below_zero = |value: f64| if x < 0.0 { value } else { x };
        match self {
            Self::Abs => x.abs(),
            Self::Acos => x.acos(),
            Self::Acosh => x.acosh(),
            Self::Asin => x.asin(),
            Self::Asinh => x.asinh(),
            Self::Atan => x.atan(),
            Self::Atanh => x.atanh(),
            Self::BitwiseNot => -x - 1.0,
            Self::Ceil => x.ceil(),
            Self::Celu { alpha } => below_zero(f64::from(alpha) * (x / f64::from(alpha)).exp_m1()),
            Self::Clamp { .. } if x.is_nan() => x,
            Self::Clamp { min, max } => x.max(min.into()).min(max.into()),
            Self::Cos => x.cos(),
            Self::Cosh => x.cosh(),
            Self::Erf => libm::erf(x),
            Self::Exp => x.exp(),
            Self::Expm1 => x.exp_m1(),
            Self::Floor => x.floor(),
            Self::Gelu { approximate: false } => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            Self::Gelu { approximate: true } => {
                0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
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
            Self::Log => x.ln(),
            Self::Log1p => x.ln_1p(),
            Self::Mish => x * softplus().tanh(),
            Self::Neg => -x,
            Self::Not => (x == 0.0).into(),
            Self::Quantize { zero, min, max } => {
                (x.round_ties_even() + f64::from(zero)).max(min.into()).min(max.into())
            }
            Self::Reciprocal => x.recip(),
            Self::Round => x.round_ties_even(),
            Self::Selu { alpha, gamma } => {
                f64::from(gamma) * below_zero(f64::from(alpha) * x.exp_m1())
            }
            Self::Shrink { bias, lambda } if x.abs() > lambda.into() => {
                x - x.signum() * f64::from(bias)
            }
            Self::Shrink { .. } => 0.0,
            Self::Sigmoid => sigmoid(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Silu => x * sigmoid(),
            Self::Sin => x.sin(),
            Self::Sinh => x.sinh(),
            Self::Softplus => softplus(),
            Self::Softsign => x / (1.0 + x.abs()),
            Self::Sqrt => x.sqrt(),
            Self::Tan => x.tan(),
            Self::Tanh => x.tanh(),
            Self::ThresholdedRelu { alpha } if x > alpha.into() => x,
            Self::ThresholdedRelu { .. } => 0.0,
        }
    }
}
