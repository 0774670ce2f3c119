//! Element-wise functions of two operands.

use std::cmp::Ordering;

use crate::{Fault, Scalar};

/// A function of two elements. On booleans, the bitwise ones are the logical ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `a + b`. Integers wrap, as they do in `Sub` and `Mul`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. An integer quotient is truncated towards zero.
    Div,
    /// `a` to the power of `b`.
    Pow,
    /// The greater operand, or NaN if either is NaN.
    Max,
    /// The lesser operand, or NaN if either is NaN.
    Min,
    /// The remainder with the divisor's sign.
    Mod,
    /// The remainder with the dividend's sign.
    Fmod,
    /// `a * b` if `a` is negative, and otherwise `a`.
    Prelu,
    /// `a == b`.
    Equal,
    /// `a < b`.
    Less,
    /// `a <= b`.
    LessOrEqual,
    /// `a > b`.
    Greater,
    /// `a >= b`.
    GreaterOrEqual,
    /// `a & b`.
    And,
    /// `a | b`.
    Or,
    /// `a ^ b`.
    Xor,
    /// `a << b`.
    ShiftLeft,
    /// `a >> b`.
    ShiftRight,
    /// Checks `a` as an index into an axis of length `b`. A negative index counts from the end.
    Index,
    /// `a`, after checking that `b`, the number of categories that a value matched, is not zero.
    Category,
}

impl Binary {
    pub(crate) fn is_comparison(self) -> bool {
        use Binary::*;
        matches!(self, Equal | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    pub(crate) fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight)
    }

    #[inline(always)]
    pub(crate) fn apply(self, a: Scalar, b: Scalar) -> Result<Scalar, Fault> {
        let ordered = |test: fn(Ordering) -> bool| a.compare(b).is_some_and(test);
        // NaN wins, as in NumPy.
        let extreme = |test| if ordered(test) || a.real().is_nan() { a } else { b };
        let shift = || (b.whole() as u128).min(64) as u32;
        let arithmetic = |whole: fn(i128, i128) -> Option<i128>, real: fn(f64, f64) -> f64| {
            if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
                return whole(a, b).map(Scalar::Int).ok_or(Fault::DivisionByZero);
            }
            Ok(Scalar::Float(real(a.real(), b.real())))
        };
        Ok(match self {
            Self::Add => arithmetic(|a, b| Some(a.wrapping_add(b)), |a, b| a + b)?,
            Self::Sub => arithmetic(|a, b| Some(a.wrapping_sub(b)), |a, b| a - b)?,
            Self::Mul => arithmetic(|a, b| Some(a.wrapping_mul(b)), |a, b| a * b)?,
            Self::Div => arithmetic(i128::checked_div, |a, b| a / b)?,
            Self::Pow => arithmetic(|a, b| Some(whole_power(a, b)), libm::pow)?,
            Self::Mod => arithmetic(
                |a, b| a.checked_rem(b).map(|r| (r + b) % b),
                |a, b| {
                    if a % b != 0.0 && (a < 0.0) != (b < 0.0) {
                        a % b + b
                    } else {
                        (a % b).copysign(b)
                    }
                },
            )?,
            Self::Fmod => arithmetic(i128::checked_rem, |a, b| a % b)?,
            Self::Prelu if a.real() < 0.0 => {
                arithmetic(|a, b| Some(a.wrapping_mul(b)), |a, b| a * b)?
            }
            Self::Prelu => a,
            Self::Max => extreme(Ordering::is_ge),
            Self::Min => extreme(Ordering::is_le),
            Self::Equal => ordered(Ordering::is_eq).into(),
            Self::Less => ordered(Ordering::is_lt).into(),
            Self::LessOrEqual => ordered(Ordering::is_le).into(),
            Self::Greater => ordered(Ordering::is_gt).into(),
            Self::GreaterOrEqual => ordered(Ordering::is_ge).into(),
            Self::And => Scalar::Int(a.whole() & b.whole()),
            Self::Or => Scalar::Int(a.whole() | b.whole()),
            Self::Xor => Scalar::Int(a.whole() ^ b.whole()),
            Self::ShiftLeft => Scalar::Int(a.whole() << shift()),
            Self::ShiftRight => Scalar::Int(a.whole() >> shift()),
            Self::Category => b.is_true().then_some(a).ok_or(Fault::Category)?,
            Self::Index => a.index(b.whole() as usize)?.into(),
        })
    }
}

/// See [`Op::Rescale`](crate::Op::Rescale).
pub(super) fn rescale(x: Scalar, multiplier: Scalar, shift: Scalar) -> Scalar {
    let shift = shift.whole().clamp(-31, 30);
    let x = i128::from((x.whole() << shift.max(0)) as i32);
    let product = i128::from(((x * multiplier.whole() + (1 << 30)) >> 31) as i32);
    let unit = 1 << (-shift).max(0);
    Scalar::Int(product.signum() * ((product.abs() + unit / 2) / unit))
}

fn whole_power(base: i128, exponent: i128) -> i128 {
    match u32::try_from(exponent) {
        Ok(exponent) => base.wrapping_pow(exponent),
        Err(_) => (base as f64).powf(exponent as f64) as i128,
    }
}
