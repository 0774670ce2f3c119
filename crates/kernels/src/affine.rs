//! A scale and a shift for each channel: a batch norm that could not be folded into a layer.

use crate::simd::{Block, Isa, Kernel, Simd};
use crate::{Activation, ImageShape, LANES};

/// `activation(x * scale + shift)` on a blocked image, with a scale and a shift for each channel.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    /// The size of the input and of the output.
    pub image: ImageShape,
    /// Applied last.
    pub activation: Activation,
}

impl Affine {
    /// Computes as many planes as `output` holds, starting with the image's plane number `first`.
    /// Without `input`, it works on `output` in place.
    pub fn run(
        &self,
        isa: Isa,
        [scales, shifts]: [&[f32]; 2],
        (first, input): (usize, Option<&[f32]>),
        output: &mut [f32],
    ) {
        let [scales, shifts] = [scales, shifts].map(|values| values.as_chunks().0);
        let (input, output) = (input.map(|input| input.as_chunks().0), output.as_chunks_mut().0);
        isa.run(AffineKernel { affine: self, scales, shifts, first, input, output });
    }
}

struct AffineKernel<'a> {
    affine: &'a Affine,
    scales: &'a [Block],
    shifts: &'a [Block],
    first: usize,
    input: Option<&'a [Block]>,
    output: &'a mut [Block],
}

impl Kernel for AffineKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Affine { image, activation } = *self.affine;
        let (([min, max], rest), len) = (activation.split_clamp(), image.plane_stride());
        let blocks = (0..image.blocks()).cycle().skip(self.first % image.blocks());
        for ((index, plane), block) in self.output.chunks_mut(len).enumerate().zip(blocks) {
            let (scale, shift) = (s.load(&self.scales[block]), s.load(&self.shifts[block]));
            let input = self.input.map(|input| &input[index * len..][..plane.len()]);
            for (pixel, to) in plane.iter_mut().enumerate() {
                let value = s.load(input.map_or(&*to, |input| &input[pixel]));
                let value = s.add(s.mul(value, scale), shift);
                s.store(s.min(s.splat(max), s.max(s.splat(min), value)), to);
            }
            rest.apply(s, &mut plane.as_flattened_mut()[..image.pixels() * LANES]);
        }
    }
}
