//! Windows that slide over each channel on its own: pooling and depthwise convolution.

use std::ops::Range;

use crate::simd::{Block, Isa, Kernel, Simd};
use crate::{Convolution, Epilogue, Image, LANES, Layout, Panels, Residual};

/// A window's geometry along the rows or the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub rows: Axis,
    pub columns: Axis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Max,
    Sum,
    Average { count_padding: bool },
}

/// Pooling of blocked images.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub input: Image,
    pub output: Image,
    pub window: Window,
    pub reduction: Reduction,
}

impl Axis {
    /// The input position under `tap` of the window at `output`. In the padding before the
    /// input it wraps, so one comparison with the input's extent finds either padding.
    #[inline(always)]
    pub(crate) fn position(&self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.pad_before)
    }

    /// How many taps of the window at `output` lie before `limit`, a padded position.
    #[inline(always)]
    fn taps_before(&self, output: usize, limit: usize) -> usize {
        let reach = limit.saturating_sub(output * self.stride);
        let taps = if self.dilation == 1 { reach } else { reach.div_ceil(self.dilation) };
        taps.min(self.size)
    }

    /// The taps of the window at `output` that fall on an input of `extent` positions.
    #[inline(always)]
    fn inside(&self, output: usize, extent: usize) -> Range<usize> {
        self.taps_before(output, self.pad_before)
            ..self.taps_before(output, self.pad_before + extent)
    }

    /// The taps that fall on the input or its padding; a last window may reach past both.
    #[inline(always)]
    fn padded(&self, output: usize, extent: usize) -> usize {
        self.taps_before(output, self.pad_before + extent + self.pad_after)
    }
}

impl Window {
    pub fn taps(&self) -> usize {
        self.rows.size * self.columns.size
    }

    /// Folds the input under the window at `(y, x)`. `step` also gets the number of the tap.
    #[inline(always)]
    fn fold<V>(
        &self,
        (image, plane): (&Image, &[Block]),
        (y, x): (usize, usize),
        mut value: V,
        step: impl Fn(V, &Block, usize) -> V,
    ) -> V {
        let columns = self.columns.inside(x, image.width);
        for row in self.rows.inside(y, image.height) {
            let start = self.rows.position(y, row) * image.width;
            for column in columns.clone() {
                let pixel = &plane[start + self.columns.position(x, column)];
                value = step(value, pixel, row * self.columns.size + column);
            }
        }
        value
    }
}

impl Pooling {
    pub fn run(&self, isa: Isa, input: &[f32], output: &mut [f32]) {
        isa.run(Pool { layer: self, input: input.as_chunks().0, output: output.as_chunks_mut().0 });
    }

    #[inline(always)]
    fn divisor(&self, y: usize, x: usize) -> usize {
        let (Window { rows, columns }, Image { height, width, .. }) = (self.window, self.input);
        match self.reduction {
            Reduction::Average { count_padding: true } => {
                rows.padded(y, height) * columns.padded(x, width)
            }
            Reduction::Average { .. } => {
                rows.inside(y, height).len() * columns.inside(x, width).len()
            }
            _ => 1,
        }
    }
}

struct Pool<'a> {
    layer: &'a Pooling,
    input: &'a [Block],
    output: &'a mut [Block],
}

impl Kernel for Pool<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Pooling { input, output, window, reduction } = *self.layer;
        for plane in 0..input.batch * input.blocks() {
            let from = (&input, &self.input[plane * input.plane()..][..input.pixels()]);
            let to = &mut self.output[plane * output.plane()..][..output.pixels()];
            for (y, row) in to.chunks_mut(output.width).enumerate() {
                for (x, pixel) in row.iter_mut().enumerate() {
                    let value = match reduction {
                        Reduction::Max => window.fold(
                            from,
                            (y, x),
                            s.splat(f32::NEG_INFINITY),
                            #[inline(always)]
                            |most, pixel, _| s.max(most, s.load(pixel)),
                        ),
                        Reduction::Sum | Reduction::Average { .. } => {
                            let sum = window.fold(
                                from,
                                (y, x),
                                s.splat(0.0),
                                #[inline(always)]
                                |sum, pixel, _| s.add(sum, s.load(pixel)),
                            );
                            let count = self.layer.divisor(y, x).max(1);
                            s.mul(sum, s.splat(1.0 / count as f32))
                        }
                    };
                    s.store(value, pixel);
                }
            }
        }
    }
}

/// A convolution with one input channel for each output channel.
pub(crate) struct Depthwise<'a> {
    pub layer: &'a Convolution,
    pub input: &'a [f32],
    pub panels: &'a Panels<'a>,
    pub epilogue: &'a Epilogue<'a>,
    pub output: &'a mut [f32],
}

impl Kernel for Depthwise<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Convolution { input, output, window, layout, .. } = *self.layer;
        debug_assert_eq!(layout, Layout::Blocked);
        let (inputs, outputs) = (self.input.as_chunks().0, self.output.as_chunks_mut().0);
        let panels = self.panels.weights.as_chunks::<LANES>().0.chunks(window.taps());
        for (block, weights) in self.panels.blocks.clone().zip(panels) {
            let bias = match self.epilogue.bias {
                Some(bias) => s.load(&bias.as_chunks().0[block]),
                None => s.splat(0.0),
            };
            for image in 0..input.batch {
                let plane = image * input.blocks() + block;
                let from = (&input, &inputs[plane * input.plane()..][..input.pixels()]);
                for y in 0..output.height {
                    let start = plane * output.plane() + y * output.width;
                    let row = &mut outputs[start..][..output.width];
                    for (x, pixel) in row.iter_mut().enumerate() {
                        let seed = match self.epilogue.residual {
                            Residual::None => bias,
                            Residual::InOutput => s.add(bias, s.load(pixel)),
                            Residual::Separate(other) => {
                                s.add(bias, s.load(&other.as_chunks().0[start + x]))
                            }
                        };
                        let sum = window.fold(
                            from,
                            (y, x),
                            seed,
                            #[inline(always)]
                            |sum, pixel, tap| s.mul_add(s.load(pixel), s.load(&weights[tap]), sum),
                        );
                        s.store(sum, pixel);
                    }
                    self.epilogue.activation.apply(row.as_flattened_mut());
                }
            }
        }
    }
}
