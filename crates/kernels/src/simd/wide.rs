//! Several vectors that go through one formula side by side.
//!
//! A long formula is a chain of dependent operations. The CPU looks too few instructions ahead to
//! overlap such chains by itself, so they are interleaved here.

use std::ops::{Add, Div, Mul, Sub};

use super::{Block, Simd};

/// `N` vectors, with element-wise operators. An `f32` operand stands for itself in every lane.
#[derive(Clone, Copy)]
pub(crate) struct Wide<S: Simd, const N: usize> {
    simd: S,
    pub vectors: [S::Vector; N],
}

impl<S: Simd, const N: usize> Wide<S, N> {
    #[inline(always)]
    pub fn load(simd: S, from: &[Block; N]) -> Self {
        let mut vectors = [simd.splat(0.0); N];
        for (vector, block) in vectors.iter_mut().zip(from) {
            *vector = simd.load(block);
        }
        Self { simd, vectors }
    }

    #[inline(always)]
    pub fn store(self, to: &mut [Block; N]) {
        for (&vector, block) in self.vectors.iter().zip(to) {
            self.simd.store(vector, block);
        }
    }

    #[inline(always)]
    pub fn splat(self, value: f32) -> Self {
        Self { vectors: [self.simd.splat(value); N], ..self }
    }

    /// `self * factor + addend`, in an order that the compiler keeps.
    #[inline(always)]
    pub fn mul_add(mut self, factor: Self, addend: Self) -> Self {
        for index in 0..N {
            let [a, b, c] = [self.vectors[index], factor.vectors[index], addend.vectors[index]];
            self.vectors[index] = self.simd.horner_step(a, b, c);
        }
        self
    }

    /// Horner's rule. The coefficient of the highest power comes first.
    #[inline(always)]
    pub fn polynomial<const TERMS: usize>(self, factors: [f32; TERMS]) -> Self {
        let mut sum = self.splat(factors[0]);
        for &factor in &factors[1..] {
            sum = sum.mul_add(self, self.splat(factor));
        }
        sum
    }

    /// Keeps NaN.
    #[inline(always)]
    pub fn at_least(mut self, bound: f32) -> Self {
        for vector in &mut self.vectors {
            *vector = self.simd.max(self.simd.splat(bound), *vector);
        }
        self
    }

    /// Keeps NaN.
    #[inline(always)]
    pub fn at_most(mut self, bound: f32) -> Self {
        for vector in &mut self.vectors {
            *vector = self.simd.min(self.simd.splat(bound), *vector);
        }
        self
    }

    #[inline(always)]
    pub fn abs(mut self) -> Self {
        for vector in &mut self.vectors {
            *vector = self.simd.abs(*vector);
        }
        self
    }

    /// The first of `choices` where it is above `bound`, and elsewhere the second.
    #[inline(always)]
    pub fn choose_above(mut self, bound: f32, [above, other]: [Self; 2]) -> Self {
        for index in 0..N {
            let sides = [self.vectors[index], self.simd.splat(bound)];
            self.vectors[index] =
                self.simd.if_greater(sides, [above.vectors[index], other.vectors[index]]);
        }
        self
    }

    /// Moves the lowest nine bits of each lane into its sign and exponent.
    #[inline(always)]
    pub fn low_bits_as_exponent(mut self) -> Self {
        for vector in &mut self.vectors {
            *vector = self.simd.as_floats(self.simd.shift(self.simd.as_integers(*vector), 23));
        }
        self
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        impl<S: Simd, const N: usize> $operator for Wide<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for (vector, &other) in self.vectors.iter_mut().zip(&other.vectors) {
                    *vector = self.simd.$method(*vector, other);
                }
                self
            }
        }

        impl<S: Simd, const N: usize> $operator<f32> for Wide<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.splat(other))
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);
