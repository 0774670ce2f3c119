//! Windows that slide over each channel on its own: pooling and depthwise convolution.

use std::ops::Range;

use crate::simd::{Block, Isa, Kernel, Simd};
use crate::{Convolution, Epilogue, ImageShape, LANES, OutputRegion, Panels, Residual};

/// A window's geometry along the rows or the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub rows: WindowAxis,
    pub columns: WindowAxis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingMode {
    Max,
    Sum,
    Average { count_padding: bool },
}

/// Pooling of blocked images.
#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub input: ImageShape,
    pub output: ImageShape,
    pub window: Window,
    pub mode: PoolingMode,
}

impl WindowAxis {
    /// The input positions from a window's first tap through its last.
    pub fn dilated_size(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The windows, of `outputs`, that lie wholly on an input of `extent` positions.
    fn interior(&self, extent: usize, outputs: usize) -> Range<usize> {
        let last = (extent + self.pad_before).checked_sub(self.dilated_size());
        let end = last.map_or(0, |last| last / self.stride + 1).min(outputs);
        self.pad_before.div_ceil(self.stride).min(end)..end
    }

    /// The input position under `tap` of the window at `output`. In the padding before the
    /// input it wraps, so one comparison with the input's extent finds either padding.
    #[inline(always)]
    pub(crate) fn position(&self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.pad_before)
    }

    /// The windows, of `outputs`, whose `tap` falls on an input of `extent` positions.
    #[inline(always)]
    pub(crate) fn touching(&self, tap: usize, extent: usize, outputs: usize) -> Range<usize> {
        let before = |limit: usize| limit.saturating_sub(tap * self.dilation).div_ceil(self.stride);
        before(self.pad_before).min(outputs)..before(self.pad_before + extent).min(outputs)
    }

    /// The window, of `outputs`, that has `tap` on the input's position `at`.
    #[inline(always)]
    pub(crate) fn window_over(&self, at: usize, tap: usize, outputs: usize) -> Option<usize> {
        let start = (at + self.pad_before).checked_sub(tap * self.dilation)?;
        let window = if self.stride == 1 { start } else { start / self.stride };
        (window * self.stride == start && window < outputs).then_some(window)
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
    pub(crate) fn inside(&self, output: usize, extent: usize) -> Range<usize> {
        self.taps_before(output, self.pad_before)
            ..self.taps_before(output, self.pad_before + extent)
    }

    /// The taps that fall on the input or its padding; a last window may reach past both.
    #[inline(always)]
    pub(crate) fn padded(&self, output: usize, extent: usize) -> usize {
        self.taps_before(output, self.pad_before + extent + self.pad_after)
    }
}

impl Window {
    pub fn taps(&self) -> usize {
        self.rows.size * self.columns.size
    }
}

impl Pooling {
    /// Takes any number of planes.
    pub fn run(&self, isa: Isa, input: &[f32], output: &mut [f32]) {
        isa.run(Pool { layer: self, input: input.as_chunks().0, output: output.as_chunks_mut().0 });
    }
}

/// What is made of the input under a window.
trait Fold<S: Simd> {
    /// `held` is what the output's pixel `at` holds so far.
    fn start(&self, s: S, at: usize, held: &Block) -> S::Vector;
    #[inline(always)]
    fn weight(&self, s: S, _tap: usize) -> S::Vector {
        s.splat(1.0)
    }
    fn step(&self, s: S, value: S::Vector, pixel: S::Vector, weight: S::Vector) -> S::Vector;
    /// `taps` of the window at `(y, x)` lay on the input.
    fn finish(&self, s: S, value: S::Vector, at: (usize, usize), taps: usize) -> S::Vector;
}

/// Windows over one plane.
struct Sweep {
    window: Window,
    input: ImageShape,
    output: ImageShape,
    interior: Range<usize>,
}

impl Sweep {
    fn new(window: Window, input: ImageShape, output: ImageShape) -> Self {
        Self { window, input, output, interior: window.columns.interior(input.width, output.width) }
    }

    /// Away from the edges, several neighbours go together, since each alone is a chain of waits.
    #[inline(always)]
    fn row<S: Simd>(
        &self,
        s: S,
        fold: &impl Fold<S>,
        plane: &[Block],
        y: usize,
        row: &mut [Block],
    ) {
        assert!(plane.len() >= self.input.pixels() && row.len() == self.output.width);
        let (Window { rows, columns }, mut x) = (self.window, 0);
        let rows = rows.inside(y, self.input.height);
        while x < row.len() {
            let left =
                if x < self.interior.start { 0 } else { self.interior.end.saturating_sub(x) };
            let taps = if left > 0 { 0..columns.size } else { columns.inside(x, self.input.width) };
            let (at, taps) = ((y, x), (rows.clone(), taps));
            // SAFETY: the taps are inside for `x`, and for all of the interior if they are whole.
            x += unsafe {
                match left {
                    4.. => self.pixels::<S, 4>(s, fold, plane, at, taps, row),
                    2.. => self.pixels::<S, 2>(s, fold, plane, at, taps, row),
                    _ => self.pixels::<S, 1>(s, fold, plane, at, taps, row),
                }
            };
        }
    }

    /// Returns `N`.
    ///
    /// # Safety
    /// For the `N` windows from `(y, x)` on, the taps in `rows` and `columns` must lie on `plane`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn pixels<S: Simd, const N: usize>(
        &self,
        s: S,
        fold: &impl Fold<S>,
        plane: &[Block],
        (y, x): (usize, usize),
        (rows, columns): (Range<usize>, Range<usize>),
        out: &mut [Block],
    ) -> usize {
        let (window, out) = (&self.window, &mut out[x..][..N]);
        let mut values = [s.splat(0.0); N];
        for n in 0..N {
            values[n] = fold.start(s, y * self.output.width + x + n, &out[n]);
        }
        for row in rows.clone() {
            let start = window.rows.position(y, row) * self.input.width;
            for column in columns.clone() {
                let weight = fold.weight(s, row * window.columns.size + column);
                let first = start + window.columns.position(x, column);
                for n in 0..N {
                    // SAFETY: by this function's contract.
                    let pixel = unsafe { plane.get_unchecked(first + n * window.columns.stride) };
                    values[n] = fold.step(s, values[n], s.load(pixel), weight);
                }
            }
        }
        for n in 0..N {
            s.store(fold.finish(s, values[n], (y, x + n), rows.len() * columns.len()), &mut out[n]);
        }
        N
    }
}

struct Greatest;

impl<S: Simd> Fold<S> for Greatest {
    #[inline(always)]
    fn start(&self, s: S, _: usize, _: &Block) -> S::Vector {
        s.splat(f32::NEG_INFINITY)
    }

    #[inline(always)]
    fn step(&self, s: S, most: S::Vector, pixel: S::Vector, _: S::Vector) -> S::Vector {
        s.max(most, pixel)
    }

    #[inline(always)]
    fn finish(&self, _: S, most: S::Vector, _: (usize, usize), _: usize) -> S::Vector {
        most
    }
}

/// Sums and averages.
impl<S: Simd> Fold<S> for Pooling {
    #[inline(always)]
    fn start(&self, s: S, _: usize, _: &Block) -> S::Vector {
        s.splat(0.0)
    }

    #[inline(always)]
    fn step(&self, s: S, sum: S::Vector, pixel: S::Vector, _: S::Vector) -> S::Vector {
        s.add(sum, pixel)
    }

    #[inline(always)]
    fn finish(&self, s: S, sum: S::Vector, (y, x): (usize, usize), taps: usize) -> S::Vector {
        let (Window { rows, columns }, ImageShape { height, width, .. }) =
            (self.window, self.input);
        let count = match self.mode {
            PoolingMode::Average { count_padding: true } if taps < self.window.taps() => {
                rows.padded(y, height) * columns.padded(x, width)
            }
            PoolingMode::Average { .. } => taps,
            _ => 1,
        };
        s.mul(sum, s.splat(1.0 / count.max(1) as f32))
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
        let Pooling { input, output, window, mode } = *self.layer;
        let sweep = Sweep::new(window, input, output);
        for (from, to) in self
            .input
            .chunks(input.plane_stride())
            .zip(self.output.chunks_mut(output.plane_stride()))
        {
            for (y, row) in to[..output.pixels()].chunks_mut(output.width).enumerate() {
                match mode {
                    PoolingMode::Max => sweep.row(s, &Greatest, from, y, row),
                    _ => sweep.row(s, self.layer, from, y, row),
                }
            }
        }
    }
}

/// One plane of a depthwise convolution.
struct Weighted<'a> {
    weights: &'a [Block],
    bias: Block,
    residual: Option<&'a [Block]>,
    in_output: bool,
    clamp: [f32; 2],
}

impl<S: Simd> Fold<S> for Weighted<'_> {
    #[inline(always)]
    fn start(&self, s: S, at: usize, held: &Block) -> S::Vector {
        match self.residual {
            Some(other) => s.add(s.load(&self.bias), s.load(&other[at])),
            None if self.in_output => s.add(s.load(&self.bias), s.load(held)),
            None => s.load(&self.bias),
        }
    }

    #[inline(always)]
    fn weight(&self, s: S, tap: usize) -> S::Vector {
        s.load(&self.weights[tap])
    }

    #[inline(always)]
    fn step(&self, s: S, sum: S::Vector, pixel: S::Vector, weight: S::Vector) -> S::Vector {
        s.mul_add(pixel, weight, sum)
    }

    #[inline(always)]
    fn finish(&self, s: S, sum: S::Vector, _: (usize, usize), _: usize) -> S::Vector {
        s.min(s.splat(self.clamp[1]), s.max(s.splat(self.clamp[0]), sum))
    }
}

/// A convolution with one input channel for each output channel.
pub(crate) struct Depthwise<'a, 'b> {
    pub layer: &'a Convolution,
    pub input: &'a [f32],
    pub panels: &'a Panels<'a>,
    pub epilogue: &'a Epilogue<'a>,
    pub output: &'a mut OutputRegion<'b>,
}

impl Kernel for Depthwise<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Convolution { input, output, window, .. } = *self.layer;
        let (sweep, inputs) = (Sweep::new(window, input, output), self.input.as_chunks().0);
        let (clamp, rest) = self.epilogue.activation.split();
        let panels = self.panels.weights.as_chunks::<LANES>().0.chunks(window.taps());
        for (block, weights) in self.panels.blocks.clone().zip(panels) {
            let bias = self.epilogue.bias.map_or([0.0; LANES], |bias| bias.as_chunks().0[block]);
            for image in 0..input.batch {
                let plane = image * input.blocks() + block;
                let residual = match self.epilogue.residual {
                    Residual::Separate(other) => {
                        Some(&other.as_chunks().0[plane * output.plane_stride()..])
                    }
                    _ => None,
                };
                let in_output = matches!(self.epilogue.residual, Residual::InOutput);
                let fold = Weighted { weights, bias, residual, in_output, clamp };
                let rows = self.output.plane(image, block).chunks_mut(output.width);
                for (y, row) in rows.enumerate() {
                    sweep.row(s, &fold, &inputs[plane * input.plane_stride()..], y, row);
                    rest.apply::<S>(row.as_flattened_mut());
                }
            }
        }
    }
}
