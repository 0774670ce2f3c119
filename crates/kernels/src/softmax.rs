//! Softmax over the middle axis of a plain `[outer][extent][inner]` tensor.

use crate::activation::exp;
use crate::simd::{Isa, Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    pub extent: usize,
    pub inner: usize,
    pub logarithm: bool,
}

impl Softmax {
    /// Reads `input`, or without one, works on `output` in place.
    pub fn run(&self, isa: Isa, input: Option<&[f32]>, output: &mut [f32]) {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        isa.run(InPlace(*self, output));
    }

    #[inline(always)]
    fn normalise(&self, line: &mut [f32], stride: usize) {
        let most = line.iter().step_by(stride).copied().fold(f32::NEG_INFINITY, f32::max);
        let mut sum = 0.0;
        for value in line.iter_mut().step_by(stride) {
            let power = exp(*value - most);
            sum += f64::from(power);
            *value = if self.logarithm { *value - most } else { power };
        }
        let (scale, shift) = if self.logarithm { (1.0, -sum.ln()) } else { (sum.recip(), 0.0) };
        for value in line.iter_mut().step_by(stride) {
            *value = *value * scale as f32 + shift as f32;
        }
    }
}

struct InPlace<'a>(Softmax, &'a mut [f32]);

impl Kernel for InPlace<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self(layer, values) = self;
        for slab in values.chunks_mut(layer.extent * layer.inner) {
            for start in 0..layer.inner {
                layer.normalise(&mut slab[start..], layer.inner);
            }
        }
    }
}
