//! Depthwise convolution. No channels are mixed, so each lane computes one channel.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::operands::{Convolution, Epilogue, Panels, Residual};
use crate::element::Element;
use crate::simd::{Kernel, Simd};
use crate::sliding::{SlidingWindow, WindowFold};
use crate::{Activation, LANES, OutputRegion};

/// Neighbouring outputs that are computed together, and the taps of a filter's row whose weights
/// are in registers with them. An input pixel is loaded once for all that it adds to those.
const TILE_PIXELS: usize = 4;
const TILE_TAPS: usize = 3;
/// About this many pixels are activated together, while they are still in the cache.
const ACTIVATED_PIXELS: usize = 128;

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
                let (from, to) = (
                    &inputs[plane * input.plane_stride()..][..input.pixels()],
                    self.output.plane::<E::Sum>(image, block),
                );
                let plane = Plane { layer: self.layer, filter: &fold, rest, from, to };
                match (window.columns.size, window.columns.stride, window.columns.dilation) {
                    (3, 1, 1) => s.run(TiledPlane::<E, 3, 1>(plane)),
                    (3, 2, 1) => s.run(TiledPlane::<E, 3, 2>(plane)),
                    (5, 1, 1) => s.run(TiledPlane::<E, 5, 1>(plane)),
                    (5, 2, 1) => s.run(TiledPlane::<E, 5, 2>(plane)),
                    (7, 1, 1) => s.run(TiledPlane::<E, 7, 1>(plane)),
                    _ => {
                        for (y, row) in plane.to.chunks_mut(output.width).enumerate() {
                            windows.row(s, &fold, from, y, row);
                            rest.apply(s, bytemuck::cast_slice_mut(row.as_flattened_mut()));
                        }
                    }
                }
            }
        }
    }
}

struct Plane<'a, E: Element> {
    layer: &'a Convolution,
    filter: &'a PlaneFilter<'a, E>,
    /// What the filter's clamp leaves of the activation.
    rest: Activation,
    from: &'a [[E; LANES]],
    to: &'a mut [[E::Sum; LANES]],
}

/// The kernel for the usual widths and strides of a filter. It adds the taps in the same order as
/// [`SlidingWindow`] does.
struct TiledPlane<'a, E: Element, const WIDTH: usize, const STRIDE: usize>(Plane<'a, E>);

impl<E: Element, const WIDTH: usize, const STRIDE: usize> Kernel
    for TiledPlane<'_, E, WIDTH, STRIDE>
{
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let Convolution { input, output, window, .. } = *self.0.layer;
        assert!(
            self.0.from.len() == input.pixels() && self.0.filter.weights.len() == window.taps()
        );
        let (interior, mut activated) = (window.columns.interior(input.width, output.width), 0);
        for y in 0..output.height {
            let rows = window.rows.taps_inside(y, input.height);
            for x in (0..output.width).step_by(TILE_PIXELS) {
                match interior.start <= x && x + TILE_PIXELS <= interior.end {
                    // SAFETY: these rows are inside, and so are the columns of the interior.
                    true => unsafe { self.tile::<S, true>(s, (y, x), rows.clone()) },
                    // SAFETY: these rows are inside.
                    false => unsafe { self.tile::<S, false>(s, (y, x), rows.clone()) },
                }
            }
            let done = (y + 1) * output.width;
            if done - activated >= ACTIVATED_PIXELS || y + 1 == output.height {
                let pixels = self.0.to[activated..done].as_flattened_mut();
                self.0.rest.apply(s, bytemuck::cast_slice_mut(pixels));
                activated = done;
            }
        }
    }
}

impl<E: Element, const WIDTH: usize, const STRIDE: usize> TiledPlane<'_, E, WIDTH, STRIDE> {
    /// Computes the outputs from `(y, x)` on, as far as their row goes.
    ///
    /// # Safety
    /// `rows` must be rows of the filter that lie on the input. With `INSIDE`, so must all columns
    /// of all [`TILE_PIXELS`] windows.
    #[inline(always)]
    unsafe fn tile<S: Simd, const INSIDE: bool>(
        &mut self,
        s: S,
        (y, x): (usize, usize),
        rows: Range<usize>,
    ) {
        let Plane { layer: Convolution { input, output, window, .. }, filter, from, .. } = self.0;
        let count = if INSIDE { TILE_PIXELS } else { TILE_PIXELS.min(output.width - x) };
        let (at, left) = (y * output.width + x, window.columns.position(x, 0));
        let (to, mut sums) = (&mut self.0.to[at..][..count], [E::zeros(s); TILE_PIXELS]);
        for pixel in 0..TILE_PIXELS {
            if pixel < count {
                sums[pixel] = filter.start(s, at + pixel, &to[pixel]);
            }
        }
        for row in rows {
            let line = from.as_ptr().wrapping_add(window.rows.position(y, row) * input.width);
            let taps = filter.weights.as_ptr().wrapping_add(row * WIDTH);
            // Spelled out, since only constant indices keep the vectors in registers.
            macro_rules! add {
                ($($first:literal)*) => {$(if $first < WIDTH {
                    let mut weights = [E::zeros(s); TILE_TAPS];
                    for tap in 0..TILE_TAPS.min(WIDTH.saturating_sub($first)) {
                        // SAFETY: the filter has this row and this column.
                        weights[tap] = E::load(s, unsafe { &*taps.add($first + tap) });
                    }
                    let weights = &weights[..TILE_TAPS.min(WIDTH.saturating_sub($first))];
                    add!(weights, $first: 0 1 2 3 4 5 6 7 8);
                })*};
                ($weights:ident, $first:literal: $($offset:literal)*) => {$(
                    let column = left.wrapping_add($first + $offset);
                    if $offset < (TILE_PIXELS - 1) * STRIDE + $weights.len() && (INSIDE || column < input.width) {
                        // SAFETY: this row and this column are on the plane.
                        let value = E::load(s, unsafe { &*line.wrapping_add(column) });
                        for pixel in 0..TILE_PIXELS {
                            let tap = usize::wrapping_sub($offset, pixel * STRIDE);
                            if let Some(&weight) = $weights.get(tap) {
                                sums[pixel] = E::mul_add(s, value, weight, sums[pixel]);
                            }
                        }
                    }
                )*};
            }
            const { assert!(WIDTH <= 3 * TILE_TAPS && (TILE_PIXELS - 1) * STRIDE + TILE_TAPS <= 9) };
            add!(0 3 6);
        }
        for pixel in 0..TILE_PIXELS {
            if pixel < count {
                E::store_sums(s, E::clamp(s, sums[pixel], filter.clamp), &mut to[pixel]);
            }
        }
    }
}
