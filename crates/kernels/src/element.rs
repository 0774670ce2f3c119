//! The two number types that GEMM multiplies: `f32`, and pairs of `i16` with `i32` sums.

use bytemuck::Pod;

use crate::LANES;
use crate::simd::{I16Pair, Isa, Kernel, Simd};

/// The type of a GEMM's inputs and weights, with all the arithmetic that its loops need.
///
/// An element and a sum each fill one 32-bit lane, so both types share all layouts and loops.
pub(crate) trait Element: Pod {
    /// The type of the sums, and so of the bias and the residual.
    type Sum: Pod;
    /// Sixteen elements or sixteen sums, in registers.
    type Vector<S: Simd>: Copy;

    const ZERO: Self;
    const ZERO_SUM: Self::Sum;

    /// Runs `kernel` with the token of `isa` that is fastest for this type.
    fn run(isa: Isa, kernel: impl Kernel);

    fn splat<S: Simd>(s: S, value: Self) -> Self::Vector<S>;
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> Self::Vector<S>;
    fn load_sums<S: Simd>(s: S, from: &[Self::Sum; LANES]) -> Self::Vector<S>;
    fn store_sums<S: Simd>(s: S, sums: Self::Vector<S>, to: &mut [Self::Sum; LANES]);
    fn add_sums<S: Simd>(s: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// `a * b + sums`.
    fn mul_add<S: Simd>(
        s: S,
        a: Self::Vector<S>,
        b: Self::Vector<S>,
        sums: Self::Vector<S>,
    ) -> Self::Vector<S>;
    /// The same in a microkernel: see [`Simd::accumulate`].
    fn accumulate<S: Simd>(
        s: S,
        a: Self,
        b: Self::Vector<S>,
        sums: Self::Vector<S>,
    ) -> Self::Vector<S>;
    /// Applies a fused clamp, such as ReLU. Only float sums have one.
    fn clamp<S: Simd>(s: S, sums: Self::Vector<S>, bounds: [f32; 2]) -> Self::Vector<S>;

    #[inline(always)]
    fn zeros<S: Simd>(s: S) -> Self::Vector<S> {
        Self::splat(s, Self::ZERO)
    }
}

impl Element for f32 {
    type Sum = f32;
    type Vector<S: Simd> = S::Vector;

    const ZERO: Self = 0.0;
    const ZERO_SUM: f32 = 0.0;

    fn run(isa: Isa, kernel: impl Kernel) {
        isa.run(kernel);
    }

    #[inline(always)]
    fn splat<S: Simd>(s: S, value: f32) -> S::Vector {
        s.splat(value)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[f32; LANES]) -> S::Vector {
        s.load(from)
    }

    #[inline(always)]
    fn load_sums<S: Simd>(s: S, from: &[f32; LANES]) -> S::Vector {
        s.load(from)
    }

    #[inline(always)]
    fn store_sums<S: Simd>(s: S, sums: S::Vector, to: &mut [f32; LANES]) {
        s.store(sums, to);
    }

    #[inline(always)]
    fn add_sums<S: Simd>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
        s.add(a, b)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        s.mul_add(a, b, sums)
    }

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, a: f32, b: S::Vector, sums: S::Vector) -> S::Vector {
        s.accumulate(a, b, sums)
    }

    #[inline(always)]
    fn clamp<S: Simd>(s: S, sums: S::Vector, [min, max]: [f32; 2]) -> S::Vector {
        s.min(s.splat(max), s.max(s.splat(min), sums))
    }
}

impl Element for I16Pair {
    type Sum = i32;
    type Vector<S: Simd> = S::Integers;

    const ZERO: Self = Self(0);
    const ZERO_SUM: i32 = 0;

    fn run(isa: Isa, kernel: impl Kernel) {
        isa.run_integer(kernel);
    }

    #[inline(always)]
    fn splat<S: Simd>(s: S, value: Self) -> S::Integers {
        s.splat_i32(value.0)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::Integers {
        s.load_pairs(from)
    }

    #[inline(always)]
    fn load_sums<S: Simd>(s: S, from: &[i32; LANES]) -> S::Integers {
        s.load_i32(from)
    }

    #[inline(always)]
    fn store_sums<S: Simd>(s: S, sums: S::Integers, to: &mut [i32; LANES]) {
        s.store_i32(sums, to);
    }

    #[inline(always)]
    fn add_sums<S: Simd>(s: S, a: S::Integers, b: S::Integers) -> S::Integers {
        s.add_i32(a, b)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, a: S::Integers, b: S::Integers, sums: S::Integers) -> S::Integers {
        s.dot_pairs(a, b, sums)
    }

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, a: Self, b: S::Integers, sums: S::Integers) -> S::Integers {
        s.accumulate_pairs(a, b, sums)
    }

    #[inline(always)]
    fn clamp<S: Simd>(_: S, sums: S::Integers, _: [f32; 2]) -> S::Integers {
        sums
    }
}
