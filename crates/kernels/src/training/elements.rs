//! Steps that take each element on its own.

use super::Block;
use crate::simd::{Kernel, Simd};
use crate::{ImageLayout, ImageShape, Isa, LANES};

/// ReLU, leaky ReLU or a clamp: `x` between the bounds, and `slope * x + floor` below them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PiecewiseLinear {
    low: f32,
    high: f32,
    slope: f32,
    floor: f32,
}

/// `len` elements of two blocked images of one example, counted in the plain order. It adds,
/// concatenates and flattens.
#[derive(Clone, Copy, Debug)]
pub struct RangeCopy {
    pub from: (ImageShape, usize),
    pub to: (ImageShape, usize),
    pub len: usize,
    pub accumulates: bool,
}

impl PiecewiseLinear {
    pub const IDENTITY: Self = Self { low: f32::NEG_INFINITY, ..Self::leaky_relu(1.0) };

    pub const fn leaky_relu(slope: f32) -> Self {
        Self { low: 0.0, high: f32::INFINITY, slope, floor: 0.0 }
    }

    pub fn clamp(low: f32, high: f32) -> Self {
        Self { low, high, slope: 0.0, floor: low }
    }

    pub fn forward(self, isa: Isa, plane: &[Block], out: &mut [Block]) {
        isa.run_reproducible(Bending { activation: self, plane, gradient: None, out });
    }

    pub fn backward(self, isa: Isa, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.run_reproducible(Bending { activation: self, plane, gradient: Some(gradient), out });
    }

    /// Whether the result lies on the same side of each bound as `x`, and so can stand in for it.
    pub fn has_gradient_from_output(self) -> bool {
        self.slope >= 0.0
    }

    #[inline(always)]
    pub(super) fn at<S: Simd>(self, s: S, x: S::Vector) -> S::Vector {
        let below = s.add(s.mul(x, s.splat(self.slope)), s.splat(self.floor));
        s.if_greater([x, s.splat(self.low)], [s.min(x, s.splat(self.high)), below])
    }

    #[inline(always)]
    pub(super) fn back<S: Simd>(self, s: S, x: S::Vector, gradient: S::Vector) -> S::Vector {
        let above = s.if_greater([s.splat(self.high), x], [gradient, s.splat(0.0)]);
        s.if_greater([x, s.splat(self.low)], [above, s.mul(gradient, s.splat(self.slope))])
    }
}

struct Bending<'a> {
    activation: PiecewiseLinear,
    plane: &'a [Block],
    /// On the way back.
    gradient: Option<&'a [Block]>,
    out: &'a mut [Block],
}

impl Kernel for Bending<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (at, (to, x)) in self.out.iter_mut().zip(self.plane).enumerate() {
            let result = match self.gradient {
                Some(gradient) => self.activation.back(s, s.load(x), s.load(&gradient[at])),
                None => self.activation.at(s, s.load(x)),
            };
            s.store(result, to);
        }
    }
}

impl RangeCopy {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, accumulates: false, ..self }
    }

    pub fn run(self, isa: Isa, input: &[f32], output: &mut [f32]) {
        let Self { from: (from, skipped), to: (to, start), len, accumulates } = self;
        let block = LANES * to.pixels();
        let ends = skipped + len == from.len(ImageLayout::Plain)
            && start + len == to.len(ImageLayout::Plain);
        let is_aligned = from.pixels() == to.pixels() && skipped % block == 0 && start % block == 0;
        if is_aligned && (ends || len % block == 0) {
            let [skipped, start, len] =
                [skipped, start, len].map(|at| at.div_ceil(block) * to.plane_stride() * LANES);
            let (input, output) = (&input[skipped..][..len], &mut output[start..][..len]);
            return match accumulates {
                true => isa.with(
                    #[inline(always)]
                    || output.iter_mut().zip(input).for_each(|(to, from)| *to += from),
                ),
                false => output.copy_from_slice(input),
            };
        }
        let (mut from, mut to) = (places(from, skipped), places(to, start));
        for _ in 0..len {
            let (from, to) = (from(), to());
            output[to] = if accumulates { output[to] + input[from] } else { input[from] };
        }
    }
}

/// Says where each element lies, from the `first` on.
fn places(image: ImageShape, first: usize) -> impl FnMut() -> usize {
    let (plane, pixels) = (image.plane_stride(), image.pixels());
    let (mut channel, mut pixel) = (first / pixels, first % pixels);
    move || {
        let place = (channel / LANES * plane + pixel) * LANES + channel % LANES;
        (channel, pixel) = if pixel + 1 < pixels { (channel, pixel + 1) } else { (channel + 1, 0) };
        place
    }
}
