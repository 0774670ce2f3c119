//! The transforms along one axis, for the points 0, ±`NEAR`, ±`FAR` and infinity.
//!
//! The weights' transform leaves out each point's divisor, since it runs most often. The outputs'
//! transform has them instead.

use super::{INPUT_SIDE, OUTPUT_SIDE};
use crate::simd::Simd;

/// These points give smaller rounding errors than the textbook's 1 and 2. Their squares are exact.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const NEAR_2: f32 = NEAR * NEAR;
const FAR_2: f32 = FAR * FAR;

/// `factor * a + b`.
#[inline(always)]
fn scaled<S: Simd>(s: S, factor: f32, a: S::Vector, b: S::Vector) -> S::Vector {
    s.mul_add(s.splat(factor), a, b)
}

#[inline(always)]
pub(super) fn inputs<S: Simd>(s: S, d: [S::Vector; INPUT_SIDE]) -> [S::Vector; INPUT_SIDE] {
    let near = (scaled(s, -FAR_2, d[2], d[4]), scaled(s, -FAR_2, d[1], d[3]));
    let far = (scaled(s, -NEAR_2, d[2], d[4]), scaled(s, -NEAR_2, d[1], d[3]));
    [
        scaled(s, NEAR_2 * FAR_2, d[0], scaled(s, -(NEAR_2 + FAR_2), d[2], d[4])),
        scaled(s, NEAR, near.1, near.0),
        scaled(s, -NEAR, near.1, near.0),
        scaled(s, FAR, far.1, far.0),
        scaled(s, -FAR, far.1, far.0),
        scaled(s, NEAR_2 * FAR_2, d[1], scaled(s, -(NEAR_2 + FAR_2), d[3], d[5])),
    ]
}

/// Where the polynomial of a filter's taps is evaluated, for the points 1 to 4.
pub(super) const NODES: [f32; INPUT_SIDE] = [0.0, NEAR, -NEAR, FAR, -FAR, 0.0];

/// The polynomial of `TAPS` taps at `node`. See [`points`](super::parts::points) for their places.
#[inline(always)]
pub(super) fn weight<S: Simd, const TAPS: usize>(
    s: S,
    node: f32,
    taps: [S::Vector; TAPS],
) -> S::Vector {
    match TAPS {
        1 => s.mul(s.splat(node), taps[0]),
        2 => scaled(s, node, taps[1], taps[0]),
        _ => scaled(s, node, taps[1], scaled(s, node * node, taps[2], taps[0])),
    }
}

#[inline(always)]
pub(super) fn outputs<S: Simd>(s: S, m: [S::Vector; INPUT_SIDE]) -> [S::Vector; OUTPUT_SIDE] {
    let near = |power: f32| power / (2.0 * NEAR_2 * (NEAR_2 - FAR_2));
    let far = |power: f32| power / (2.0 * FAR_2 * (FAR_2 - NEAR_2));
    let (even, odd) =
        ([s.add(m[1], m[2]), s.add(m[3], m[4])], [s.sub(m[1], m[2]), s.sub(m[3], m[4])]);
    let first = s.mul(s.splat(1.0 / (NEAR_2 * FAR_2)), m[0]);
    [
        scaled(s, near(1.0), even[0], scaled(s, far(1.0), even[1], first)),
        scaled(s, near(NEAR), odd[0], s.mul(s.splat(far(FAR)), odd[1])),
        scaled(s, near(NEAR_2), even[0], s.mul(s.splat(far(FAR_2)), even[1])),
        scaled(s, near(NEAR * NEAR_2), odd[0], scaled(s, far(FAR * FAR_2), odd[1], m[5])),
    ]
}
