//! The transforms along one axis, for the points 0, ±1, ±2 and infinity.
//!
//! The weights' transform leaves out its fractions (1/4, -1/6, -1/6, 1/24, 1/24, 1), since it runs
//! most often. The outputs' transform has them instead.

use super::{SIDE, WIDE};
use crate::simd::Simd;

/// `factor * a + b`.
#[inline(always)]
fn scaled<S: Simd>(s: S, factor: f32, a: S::Vector, b: S::Vector) -> S::Vector {
    s.mul_add(s.splat(factor), a, b)
}

#[inline(always)]
pub(super) fn inputs<S: Simd>(s: S, d: [S::Vector; WIDE]) -> [S::Vector; WIDE] {
    let (even, odd) = (scaled(s, -4.0, d[2], d[4]), scaled(s, -4.0, d[1], d[3]));
    let (outer, inner) = (s.sub(d[4], d[2]), s.sub(d[3], d[1]));
    [
        scaled(s, 4.0, s.sub(d[0], d[2]), outer),
        s.add(even, odd),
        s.sub(even, odd),
        scaled(s, 2.0, inner, outer),
        scaled(s, -2.0, inner, outer),
        scaled(s, -4.0, inner, s.sub(d[5], d[3])),
    ]
}

/// One of the six. Inlined with a constant `point`, it is at most two operations.
#[inline(always)]
pub(super) fn weight<S: Simd>(s: S, point: usize, [a, b, c]: [S::Vector; 3]) -> S::Vector {
    match point {
        0 => a,
        1 => s.add(s.add(a, c), b),
        2 => s.sub(s.add(a, c), b),
        3 => scaled(s, 2.0, b, scaled(s, 4.0, c, a)),
        4 => scaled(s, -2.0, b, scaled(s, 4.0, c, a)),
        _ => c,
    }
}

#[inline(always)]
pub(super) fn outputs<S: Simd>(s: S, m: [S::Vector; WIDE]) -> [S::Vector; SIDE] {
    let sixth = s.splat(-1.0 / 6.0);
    let (even, odd) = (s.mul(sixth, s.add(m[1], m[2])), s.mul(sixth, s.sub(m[1], m[2])));
    let (sum, difference) = (s.add(m[3], m[4]), s.sub(m[3], m[4]));
    [
        scaled(s, 1.0 / 24.0, sum, scaled(s, 0.25, m[0], even)),
        scaled(s, 1.0 / 12.0, difference, odd),
        scaled(s, 1.0 / 6.0, sum, even),
        scaled(s, 1.0 / 3.0, difference, s.add(odd, m[5])),
    ]
}
