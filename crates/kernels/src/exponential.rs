//! The functions of `e^x` on which networks spend their time: sigmoid, SiLU, GELU and softmax.

use std::f32::consts::{LN_2, LOG2_E};

use crate::LANES;
use crate::simd::{Block, Simd, Wide};

/// Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits. The 127 is the
/// bias of an exponent.
const ROUND: f32 = 12_582_912.0 + 127.0;
/// A fit of `2^x` from -0.5 to 0.5, with a relative error of about 2e-7.
const EXP2: [f32; 6] = [0.001_326_473_9, 0.009_671_517, 0.055_507_336, 0.240_222_42, LN_2, 1.0];
/// A fit of `log2` of the normal distribution's tail beyond `x`, weighted for the error of GELU. It
/// falls until well past [`GELU_REACH`].
const LOG2_TAIL: [f32; 7] = [
    2.657_346_5e-5,
    -0.000_711_012_6,
    0.007_885_676,
    -0.053_105_216,
    -0.459_001_84,
    -1.151_127_7,
    -1.0,
];
/// Beyond this, GELU differs from ReLU by less than 1e-22.
const GELU_REACH: f32 = 10.0;

/// `e` to this power is 1e-20.
const NEGLIGIBLE: f32 = -46.0;
/// The argument of the sigmoid in GELU's approximation, over `x`, as a polynomial of `x²`.
const GELU_GATE: [f32; 2] = [0.071_354_814, 1.595_769_2];

/// A function of one element.
pub(crate) trait Formula {
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N>;

    /// An element's result does not depend on its place in `values`.
    #[inline(always)]
    fn apply<S: Simd>(s: S, values: &mut [f32]) {
        let (blocks, rest) = values.as_chunks_mut::<LANES>();
        let (pairs, odd) = blocks.as_chunks_mut::<2>();
        for pair in pairs {
            Self::of(Wide::load(s, pair)).store(pair);
        }
        for block in odd.as_chunks_mut::<1>().0 {
            Self::of(Wide::load(s, block)).store(block);
        }
        if !rest.is_empty() {
            let mut last = [[0.0; LANES]];
            last[0][..rest.len()].copy_from_slice(rest);
            Self::of(Wide::load(s, &last)).store(&mut last);
            rest.copy_from_slice(&last[0][..rest.len()]);
        }
    }
}

pub(crate) struct Sigmoid;
pub(crate) struct Silu;
pub(crate) struct Gelu;
pub(crate) struct GeluTanh;
/// The derivatives of those three.
pub(crate) struct SiluSlope;
pub(crate) struct GeluSlope;
pub(crate) struct GeluTanhSlope;
/// `e^x` up to zero, flushed to zero below [`NEGLIGIBLE`].
pub(crate) struct DecayingExp;

impl Formula for Sigmoid {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        gated(x.splat(1.0), x)
    }
}

impl Formula for Silu {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        gated(x, x)
    }
}

impl Formula for Gelu {
    /// `max(x, 0) - |x| * tail(|x|)`, which needs no division.
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        let distance = x.abs().at_most(GELU_REACH);
        let exponent = distance.polynomial(LOG2_TAIL);
        let shifted = exponent + ROUND;
        let fraction = (exponent - (shifted - ROUND)).polynomial(EXP2);
        x.at_least(0.0) - distance * shifted.low_bits_as_exponent() * fraction
    }
}

impl Formula for GeluTanh {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        gated(x, x * (x * x).polynomial(GELU_GATE))
    }
}

impl Formula for SiluSlope {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        let x = x.at_least(NEGLIGIBLE).at_most(-NEGLIGIBLE);
        gated_slope(x, x, x.splat(1.0))
    }
}

impl Formula for GeluSlope {
    /// Below zero it is `tail(|x|) - |x| * density(x)`, and above zero one minus that.
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        let distance = x.abs().at_most(GELU_REACH);
        let [tail, density] = [
            exp2_of_product(distance.polynomial(LOG2_TAIL), 1.0),
            exp2_of_product(distance * distance, -0.5 * LOG2_E),
        ];
        let below = tail[0] * tail[1] - distance * 0.398_942_3 * density[0] * density[1];
        x.choose_above(0.0, [x.splat(1.0) - below, below])
    }
}

impl Formula for GeluTanhSlope {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        let x = x.at_least(-8.0).at_most(8.0);
        let growth = (x * x).polynomial([3.0 * GELU_GATE[0], GELU_GATE[1]]);
        gated_slope(x, x * (x * x).polynomial(GELU_GATE), growth)
    }
}

impl Formula for DecayingExp {
    #[inline(always)]
    fn of<S: Simd, const N: usize>(x: Wide<S, N>) -> Wide<S, N> {
        let [power, fraction] = exp2_of_product(x.at_least(NEGLIGIBLE), LOG2_E);
        (x.splat(NEGLIGIBLE) - x).choose_above(0.0, [x.splat(0.0), power * fraction])
    }
}

/// The derivative of [`gated`]. `growth` is that of the gate.
#[inline(always)]
fn gated_slope<S: Simd, const N: usize>(
    x: Wide<S, N>,
    gate: Wide<S, N>,
    growth: Wide<S, N>,
) -> Wide<S, N> {
    let sigmoid = Sigmoid::of(gate);
    sigmoid * (x * growth * (x.splat(1.0) - sigmoid) + 1.0)
}

/// `x * sigmoid(gate)`. Far below zero the divisor is infinite, so that even a huge `x` gives zero.
#[inline(always)]
fn gated<S: Simd, const N: usize>(x: Wide<S, N>, gate: Wide<S, N>) -> Wide<S, N> {
    let [power, fraction] = exp2_of_product(gate.at_least(-88.7).at_most(88.0), -LOG2_E);
    x / power.mul_add(fraction, x.splat(1.0))
}

/// Two factors of `2^(x * scale)`. The first is a power of two, which is zero if that exponent
/// rounds to -127, and infinite if it rounds to 128. It must not lie beyond those.
#[inline(always)]
fn exp2_of_product<S: Simd, const N: usize>(x: Wide<S, N>, scale: f32) -> [Wide<S, N>; 2] {
    let shifted = x.mul_add(x.splat(scale), x.splat(ROUND));
    let negated = x.splat(ROUND) - shifted;
    let fraction = match S::HAS_FMA {
        true => x.mul_add(x.splat(scale), negated),
        // The product of a large `x` would lose the fraction's digits, so it is made of two parts.
        false => {
            let (sign, ln_2) = (scale.signum(), [355.0 / 512.0, -2.121_944_4e-4]);
            (x * sign + negated * ln_2[0] + negated * ln_2[1]) * scale.abs()
        }
    };
    [shifted.low_bits_as_exponent(), fraction.polynomial(EXP2)]
}

/// The largest element, or one that is NaN. A NaN may also be skipped.
#[inline(always)]
pub(crate) fn largest<S: Simd>(s: S, line: &[Block]) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for block in line {
        largest = s.max(largest, s.load(block));
    }
    s.max_of_lanes(largest)
}

/// Replaces each `x` by `e^(x - largest)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, line: &mut [Block], largest: f32) -> f32 {
    #[inline(always)]
    fn add<S: Simd, const N: usize>(
        s: S,
        parts: &mut [[Block; N]],
        largest: f32,
        mut sum: S::Vector,
    ) -> S::Vector {
        for part in parts {
            let x = (Wide::load(s, part) - largest).at_least(-88.0);
            let [power, fraction] = exp2_of_product(x, LOG2_E);
            let result = power * fraction;
            result.store(part);
            for vector in result.vectors {
                sum = s.add(sum, vector);
            }
        }
        sum
    }

    let (pairs, odd) = line.as_chunks_mut::<2>();
    let sum = add(s, pairs, largest, s.splat(0.0));
    s.sum_of_lanes(add(s, odd.as_chunks_mut::<1>().0, largest, sum))
}
