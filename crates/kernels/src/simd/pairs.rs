//! Integer products on the code of the float ones: a lane holds two `i16` where that has an
//! `f32`, and its sum is an `i32`.

use super::{Block, Kernel, Simd};

/// Runs a kernel with that arithmetic.
pub(crate) struct OnPairs<K>(pub K);

#[derive(Clone, Copy)]
struct Pairs<S>(S);

impl<K: Kernel> Kernel for OnPairs<K> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        self.0.run(Pairs(simd));
    }
}

impl<S: Simd> Simd for Pairs<S> {
    type Vector = S::Vector;

    const TILE_PIXELS: usize = S::TILE_PIXELS;
    const TILE_PANELS: usize = S::TILE_PANELS;
    const FUSES: bool = S::FUSES;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) {
        self.0.run(OnPairs(kernel));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> S::Vector {
        self.0.splat(value)
    }

    #[inline(always)]
    fn load(self, from: &Block) -> S::Vector {
        self.0.load(from)
    }

    #[inline(always)]
    fn store(self, value: S::Vector, to: &mut Block) {
        self.0.store(value, to);
    }

    #[inline(always)]
    fn add(self, a: S::Vector, b: S::Vector) -> S::Vector {
        self.0.add_whole(a, b)
    }

    fn sub(self, _: S::Vector, _: S::Vector) -> S::Vector {
        unreachable!("products only add")
    }

    #[inline(always)]
    fn mul(self, a: S::Vector, b: S::Vector) -> S::Vector {
        self.mul_add(a, b, self.splat(0.0))
    }

    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.0.add_pairs(a, b, c)
    }

    // Whole sums are never clamped, and the bounds are the first operands.
    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        self.0.if_greater([a, b], [yes, no])
    }

    #[inline(always)]
    fn max(self, _: S::Vector, sum: S::Vector) -> S::Vector {
        sum
    }

    #[inline(always)]
    fn min(self, _: S::Vector, sum: S::Vector) -> S::Vector {
        sum
    }

    #[inline(always)]
    fn add_whole(self, a: S::Vector, b: S::Vector) -> S::Vector {
        self.add(a, b)
    }

    #[inline(always)]
    fn add_pairs(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.mul_add(a, b, c)
    }
}
