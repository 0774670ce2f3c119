//! Depthwise convolution. No channels are mixed, so each lane computes one channel.

use super::operands::{Convolution, Epilogue, Panels, Residual};
use crate::element::Element;
use crate::simd::{Kernel, Simd};
use crate::sliding::{SlidingWindow, WindowFold};
use crate::{LANES, OutputRegion};

/// One plane of a depthwise convolution.
struct PlaneFilter<'a, E: Element> {
    weights: &'a [[E; LANES]],
    bias: [E::Sum; LANES],
    residual: Option<&'a [[E::Sum; LANES]]>,
    in_output: bool,
    clamp: [f32; 2],
}

impl<S: Simd, E: Element> WindowFold<S, E> for PlaneFilter<'_, E> {
    #[inline(always)]
    fn start(&self, s: S, at: usize, current: &[E::Sum; LANES]) -> E::Vector<S> {
        match self.residual {
            Some(other) => E::add_sums(s, E::load_sums(s, &self.bias), E::load_sums(s, &other[at])),
            None if self.in_output => {
                E::add_sums(s, E::load_sums(s, &self.bias), E::load_sums(s, current))
            }
            None => E::load_sums(s, &self.bias),
        }
    }

    #[inline(always)]
    fn weight(&self, s: S, tap: usize) -> E::Vector<S> {
        E::load(s, &self.weights[tap])
    }

    #[inline(always)]
    fn step(
        &self,
        s: S,
        sum: E::Vector<S>,
        pixel: E::Vector<S>,
        weight: E::Vector<S>,
    ) -> E::Vector<S> {
        E::mul_add(s, pixel, weight, sum)
    }

    #[inline(always)]
    fn finish(&self, s: S, sum: E::Vector<S>, _: (usize, usize), _: usize) -> E::Vector<S> {
        E::clamp(s, sum, self.clamp)
    }
}

/// A convolution with one input channel for each output channel.
pub(super) struct Depthwise<'a, 'b, E: Element> {
    pub layer: &'a Convolution,
    pub input: &'a [E],
    pub panels: &'a Panels<'a, E>,
    pub epilogue: &'a Epilogue<'a, E::Sum>,
    pub output: &'a mut OutputRegion<'b>,
}

impl<E: Element> Kernel for Depthwise<'_, '_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Convolution { input, output, window, .. } = *self.layer;
        let (windows, inputs) =
            (SlidingWindow::new(window, input, output), self.input.as_chunks().0);
        let (clamp, rest) = self.epilogue.activation.split_clamp();
        let panels = self.panels.weights.as_chunks::<LANES>().0.chunks(window.taps());
        for (block, weights) in self.panels.blocks.clone().zip(panels) {
            let bias =
                self.epilogue.bias.map_or([E::ZERO_SUM; LANES], |bias| bias.as_chunks().0[block]);
            for image in 0..input.batch {
                let plane = image * input.blocks() + block;
                let residual = match self.epilogue.residual {
                    Residual::Separate(other) => {
                        Some(&other.as_chunks().0[plane * output.plane_stride()..])
                    }
                    _ => None,
                };
                let in_output = matches!(self.epilogue.residual, Residual::InOutput);
                let fold = PlaneFilter { weights, bias, residual, in_output, clamp };
                let rows = self.output.plane::<E::Sum>(image, block).chunks_mut(output.width);
                for (y, row) in rows.enumerate() {
                    windows.row(s, &fold, &inputs[plane * input.plane_stride()..], y, row);
                    rest.apply::<S>(bytemuck::cast_slice_mut(row.as_flattened_mut()));
                }
            }
        }
    }
}
