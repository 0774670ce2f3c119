//! Sums, softmax and smooth activations of a line of floats.

use super::Block;
use crate::exponential::{
    DecayingExp, Formula, Gelu, GeluSlope, GeluTanh, GeluTanhSlope, Silu, SiluSlope,
};
use crate::simd::{Kernel, Simd};
use crate::{Isa, LANES};

/// An activation that is made of `e^x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Smooth {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
}

impl Smooth {
    /// Applies the function to `input`.
    pub fn forward(self, isa: Isa, input: &[f32], out: &mut [f32]) {
        isa.run_reproducible(SmoothKernel { function: self, input, gradient: None, out });
    }

    /// Computes the gradient of the `input` from the output's `gradient`.
    pub fn backward(self, isa: Isa, [input, gradient]: [&[f32]; 2], out: &mut [f32]) {
        isa.run_reproducible(SmoothKernel { function: self, input, gradient: Some(gradient), out });
    }
}

struct SmoothKernel<'a> {
    function: Smooth,
    input: &'a [f32],
    gradient: Option<&'a [f32]>,
    out: &'a mut [f32],
}

impl Kernel for SmoothKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // Each part stays in the L1 cache.
        const PART: usize = 1024;
        for (out, at) in self.out.chunks_mut(PART).zip((0..).step_by(PART)) {
            out.copy_from_slice(&self.input[at..][..out.len()]);
            match (self.function, self.gradient.is_some()) {
                (Smooth::Silu, false) => Silu::apply(s, out),
                (Smooth::Silu, true) => SiluSlope::apply(s, out),
                (Smooth::Gelu, false) => Gelu::apply(s, out),
                (Smooth::Gelu, true) => GeluSlope::apply(s, out),
                (Smooth::GeluTanh, false) => GeluTanh::apply(s, out),
                (Smooth::GeluTanh, true) => GeluTanhSlope::apply(s, out),
            }
            for (slope, gradient) in
                out.iter_mut().zip(self.gradient.map_or(&[][..], |it| &it[at..]))
            {
                *slope *= gradient;
            }
        }
    }
}

/// Replaces each `x` by `e^(x - top)`, where no `x` is above `top`. A result below 1e-20 becomes
/// zero, since its products would be subnormal, and those are slow on many CPUs.
pub fn exponentiate(isa: Isa, line: &mut [f32], top: f32) {
    struct Exponentiate<'a>(&'a mut [f32], f32);
    impl Kernel for Exponentiate<'_> {
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            for value in &mut *self.0 {
                *value -= self.1;
            }
            DecayingExp::apply(s, self.0);
        }
    }
    isa.run_reproducible(Exponentiate(line, top));
}

/// The softmax of `line`, in place.
pub fn softmax(isa: Isa, line: &mut [f32]) {
    exponentiate(isa, line, largest(isa, line));
    let factor = sum(isa, line).recip();
    isa.vectorize(
        #[inline(always)]
        || line.iter_mut().for_each(|value| *value *= factor),
    );
}

/// The sum of `line`.
pub fn sum(isa: Isa, line: &[f32]) -> f32 {
    fold(isa, [line; 2], 0.0, |a, _| a, |a, b| a + b)
}

/// The sum of the products of two lines.
pub fn dot(isa: Isa, lines: [&[f32]; 2]) -> f32 {
    fold(isa, lines, 0.0, |a, b| a * b, |a, b| a + b)
}

/// The largest element of `line` that is not NaN.
pub fn largest(isa: Isa, line: &[f32]) -> f32 {
    fold(isa, [line; 2], f32::NEG_INFINITY, |a, _| a, |a, b| if b > a { b } else { a })
}

/// Combines the terms in each lane, and then the lanes by halves.
#[inline(always)]
fn fold(
    isa: Isa,
    [a, b]: [&[f32]; 2],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut result = start;
    isa.vectorize(
        #[inline(always)]
        || {
            let ((a, last_a), (b, last_b)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
            let mut totals: Block = [start; LANES];
            for (a, b) in a.iter().zip(b) {
                totals = super::lanes(|lane| combine(totals[lane], term(a[lane], b[lane])));
            }
            // Going through memory keeps the loop above in whole vectors.
            let mut totals = std::hint::black_box(totals);
            for ((total, &a), &b) in totals.iter_mut().zip(last_a).zip(last_b) {
                *total = combine(*total, term(a, b));
            }
            for half in [8, 4, 2, 1] {
                for lane in 0..half {
                    totals[lane] = combine(totals[lane], totals[lane + half]);
                }
            }
            result = totals[0];
        },
    );
    result
}
