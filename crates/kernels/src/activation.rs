//! Functions of one element. They have no branches, so each loop compiles to vector code.

use crate::simd::{Isa, Kernel, Simd};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    /// ReLU is a clamp from zero to infinity.
    Clamp {
        min: f32,
        max: f32,
    },
    LeakyRelu {
        slope: f32,
    },
    HardSigmoid {
        slope: f32,
        offset: f32,
    },
    HardSwish,
    Sigmoid,
    Silu,
    Tanh,
    Sqrt,
}

/// Applies `activation` to `input`, or without one, to `output` in place.
pub fn activate(isa: Isa, activation: Activation, input: Option<&[f32]>, output: &mut [f32]) {
    if let Some(input) = input {
        output.copy_from_slice(input);
    }
    isa.run(InPlace(activation, output));
}

struct InPlace<'a>(Activation, &'a mut [f32]);

impl Kernel for InPlace<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        self.0.apply(self.1);
    }
}

impl Activation {
    /// The clamp that a kernel can do in registers, and what remains to be done after it.
    pub(crate) fn split(self) -> ([f32; 2], Self) {
        match self {
            Self::Clamp { min, max } => ([min, max], Self::Identity),
            rest => ([f32::NEG_INFINITY, f32::INFINITY], rest),
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, values: &mut [f32]) {
        match self {
            Self::Identity => {}
            Self::Clamp { min, max } => map(values, |x| clamp(x, min, max)),
            Self::LeakyRelu { slope } => map(values, |x| if x < 0.0 { x * slope } else { x }),
            Self::HardSigmoid { slope, offset } => {
                map(values, |x| clamp(x * slope + offset, 0.0, 1.0));
            }
            Self::HardSwish => map(values, |x| x * clamp(x * (1.0 / 6.0) + 0.5, 0.0, 1.0)),
            Self::Sigmoid => map(values, sigmoid),
            Self::Silu => map(values, silu),
            Self::Tanh => map(values, tanh),
            Self::Sqrt => map(values, f32::sqrt),
        }
    }
}

#[inline(always)]
fn map(values: &mut [f32], f: impl Fn(f32) -> f32) {
    for value in values {
        *value = f(*value);
    }
}

/// Keeps NaN, and gives `max` if the bounds cross, as ONNX does.
#[inline(always)]
fn clamp(x: f32, min: f32, max: f32) -> f32 {
    let x = if min > x { min } else { x };
    if max < x { max } else { x }
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    // Near zero the closed form cancels, so the series takes over.
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    let closed = 1.0 - 2.0 / (1.0 + exp(2.0 * x));
    if square < 0.04 { series } else { closed }
}

/// `e^x` as `2^n * e^r`, within 3e-7 of the result. It is zero below -87 and levels off at 88.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let bounded = clamp(x, -87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = bounded - n * LN_2_HIGH - n * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}
