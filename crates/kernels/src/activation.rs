//! Functions of one element. They have no branches, so each loop compiles to vector code.

use crate::exponential::{Formula, Gelu, GeluTanh, Sigmoid, Silu};
use crate::simd::{Isa, Kernel, Simd};

/// A function of one element, which most kernels can apply to their results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// Leaves the value as it is.
    Identity,
    /// Limits the value to a range. ReLU is a clamp from zero to infinity.
    Clamp {
        /// The lower bound.
        min: f32,
        /// The upper bound, which wins if the bounds cross.
        max: f32,
    },
    /// `x`, or `slope * x` below zero.
    LeakyRelu {
        /// The factor for negative values.
        slope: f32,
    },
    /// `slope * x + offset`, clamped from zero to one.
    HardSigmoid {
        /// ONNX's `alpha`.
        slope: f32,
        /// ONNX's `beta`.
        offset: f32,
    },
    /// `x * clamp(x / 6 + 0.5, 0, 1)`.
    HardSwish,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * sigmoid(x)`, also called Swish.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// The square root.
    Sqrt,
    /// The absolute value.
    Abs,
    /// The Gauss error function.
    Erf,
    /// `e` to the power of `x`.
    Exp,
    /// Rounds down.
    Floor,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    /// `x * tanh(ln(1 + exp(x)))`.
    Mish,
    /// `-x`.
    Neg,
    /// `1 / x`.
    Reciprocal,
    /// Rounds to the nearest integer, with ties to even.
    Round,
    /// -1, 0 or 1.
    Sign,
    /// Rounds, adds `zero` and clamps. NaN becomes `min`.
    Quantize {
        /// The zero point.
        zero: f32,
        /// The least quantized value.
        min: f32,
        /// The greatest quantized value.
        max: f32,
    },
    /// A cast in place: the element holds an `i32` before, and its value as an `f32` after.
    I32ToF32,
    /// The opposite cast, which rounds towards zero and saturates.
    F32ToI32,
}

/// Applies `activation` to `input`, or without one, to `output` in place.
pub fn activate(isa: Isa, activation: Activation, input: Option<&[f32]>, output: &mut [f32]) {
    if let Some(input) = input {
        output.copy_from_slice(input);
    }
    isa.run(ActivationKernel(activation, output));
}

struct ActivationKernel<'a>(Activation, &'a mut [f32]);

impl Kernel for ActivationKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.0.compute(s, self.1);
    }
}

impl Activation {
    /// Splits it into a clamp, which a kernel can do in registers, and what remains to be done.
    pub(crate) fn split_clamp(self) -> ([f32; 2], Self) {
        match self {
            Self::Clamp { min, max } => ([min, max], Self::Identity),
            rest => ([f32::NEG_INFINITY, f32::INFINITY], rest),
        }
    }

    /// Calls one function that all kernels share, so that none holds a copy of every formula.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, values: &mut [f32]) {
        if !matches!(self, Self::Identity) {
            s.run(ActivationKernel(self, values));
        }
    }

    #[inline(always)]
    fn compute<S: Simd>(self, s: S, values: &mut [f32]) {
        match self {
            Self::Identity => {}
            Self::Clamp { min, max } => map(values, |x| clamp(x, min, max)),
            Self::LeakyRelu { slope } => map(values, |x| if x < 0.0 { x * slope } else { x }),
            Self::HardSigmoid { slope, offset } => {
                map(values, |x| clamp(x * slope + offset, 0.0, 1.0));
            }
            Self::HardSwish => map(values, |x| x * clamp(x * (1.0 / 6.0) + 0.5, 0.0, 1.0)),
            Self::Sigmoid => Sigmoid::apply(s, values),
            Self::Silu => Silu::apply(s, values),
            Self::Tanh => map(values, tanh::<S>),
            Self::Sqrt => map(values, f32::sqrt),
            Self::Abs => map(values, f32::abs),
            Self::Erf => map(values, erf::<S>),
            Self::Exp => map(values, wide_exp::<S>),
            Self::Floor => map(values, f32::floor),
            Self::Gelu => Gelu::apply(s, values),
            Self::GeluTanh => GeluTanh::apply(s, values),
            Self::Mish => map(values, mish::<S>),
            Self::Neg => map(values, |x| -x),
            Self::Reciprocal => map(values, f32::recip),
            Self::Round => map(values, f32::round_ties_even),
            Self::Sign => map(values, |x| if x == 0.0 { 0.0 } else { x.signum() }),
            Self::Quantize { zero, min, max } => map(values, |x| {
                let quantized = x.round_ties_even() + zero;
                let quantized = if quantized > min { quantized } else { min };
                if quantized < max { quantized } else { max }
            }),
            Self::I32ToF32 => map(values, |x| x.to_bits() as i32 as f32),
            Self::F32ToI32 => map(values, |x| f32::from_bits(x as i32 as u32)),
        }
    }
}

#[inline(always)]
fn map(values: &mut [f32], f: impl Fn(f32) -> f32) {
    for value in values {
        *value = f(*value);
    }
}

#[inline(always)]
fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
}

/// Horner's rule. The coefficient of the highest power comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32, factors: [f32; N]) -> f32 {
    let mut sum = factors[0];
    for factor in &factors[1..] {
        sum = mul_add::<S>(sum, x, *factor);
    }
    sum
}

/// Keeps NaN, and gives `max` if the bounds cross, as ONNX does.
#[inline(always)]
fn clamp(x: f32, min: f32, max: f32) -> f32 {
    let x = if min > x { min } else { x };
    if max < x { max } else { x }
}

#[inline(always)]
fn tanh<S: Simd>(x: f32) -> f32 {
    // Near zero the closed form loses its digits to cancellation, so a series is used there.
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    let closed = 1.0 - 2.0 / (1.0 + exp::<S>(2.0 * x));
    if square < 0.04 { series } else { closed }
}

/// `1 - erf(x)` for `x >= 0`, within 3e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn erfc<S: Simd>(x: f32) -> f32 {
    let t = 1.0 / mul_add::<S>(0.327_591_1, x, 1.0);
    let factors = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    t * polynomial::<S, 5>(t, factors) * exp::<S>(-x * x)
}

#[inline(always)]
fn erf<S: Simd>(x: f32) -> f32 {
    let square = x * x;
    let series = 1.0 + square * (-1.0 / 3.0 + square * (0.1 - square * (1.0 / 42.0)));
    let (near, far) =
        (x * series * std::f32::consts::FRAC_2_SQRT_PI, (1.0 - erfc::<S>(x.abs())).copysign(x));
    if square < 0.06 { near } else { far }
}

#[inline(always)]
fn mish<S: Simd>(x: f32) -> f32 {
    let power = exp::<S>(if x > 20.0 { 20.0 } else { x });
    let grown = power * (power + 2.0);
    x * (grown / (grown + 2.0))
}

/// `e^x` over the whole range of `f32`. Computed as a square, it overflows and underflows where the
/// true function does.
#[inline(always)]
fn wide_exp<S: Simd>(x: f32) -> f32 {
    let root = exp::<S>(0.5 * x);
    root * root
}

/// `e^x` as `2^n * e^r`, with a relative error of 3e-7. It is zero below -87, and constant above
/// 88.
#[inline(always)]
pub(crate) fn exp<S: Simd>(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let bounded = clamp(x, -87.0, 88.0);
    let shifted = mul_add::<S>(bounded, std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = mul_add::<S>(n, -LN_2_LOW, mul_add::<S>(n, -LN_2_HIGH, bounded));
    let series =
        polynomial::<S, 7>(r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}
