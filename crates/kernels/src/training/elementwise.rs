//! Activations with their gradients, and copies between images.

use super::Block;
use crate::simd::{Kernel, Simd};
use crate::{ImageLayout, ImageShape, Isa, LANES};

/// ReLU, leaky ReLU or a clamp: `x` between the bounds, `high` above them, and `slope * x + floor`
/// below.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PiecewiseLinear {
    low: f32,
    high: f32,
    slope: f32,
    floor: f32,
}

/// Copies a range of elements from one blocked image to another, each of one example. Positions
/// count in the plain order. Training uses it to concatenate, split and reshape.
#[derive(Clone, Copy, Debug)]
pub struct RangeCopy {
    /// The source's size, and the position of the range in it.
    pub from: (ImageShape, usize),
    /// The destination's size, and the position of the range in it.
    pub to: (ImageShape, usize),
    /// The number of elements.
    pub len: usize,
}

impl PiecewiseLinear {
    /// Leaves every value as it is.
    pub const IDENTITY: Self = Self { low: f32::NEG_INFINITY, ..Self::leaky_relu(1.0) };

    /// `x`, or `slope * x` below zero.
    pub const fn leaky_relu(slope: f32) -> Self {
        Self { low: 0.0, high: f32::INFINITY, slope, floor: 0.0 }
    }

    /// Limits values to a range. ReLU is a clamp from zero to infinity.
    pub fn clamp(low: f32, high: f32) -> Self {
        Self { low, high, slope: 0.0, floor: low }
    }

    /// Applies the function to `plane`.
    pub fn forward(self, isa: Isa, plane: &[Block], out: &mut [Block]) {
        isa.run_reproducible(PiecewiseLinearKernel {
            activation: self,
            plane,
            gradient: None,
            out,
        });
    }

    /// Computes the gradient of the input `plane` from the output's `gradient`. Unless the slope is
    /// negative, the output may stand in for the input.
    pub fn backward(self, isa: Isa, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.run_reproducible(PiecewiseLinearKernel {
            activation: self,
            plane,
            gradient: Some(gradient),
            out,
        });
    }

    #[inline(always)]
    pub(super) fn value<S: Simd>(self, s: S, x: S::Vector) -> S::Vector {
        let below = s.add(s.mul(x, s.splat(self.slope)), s.splat(self.floor));
        s.if_greater([x, s.splat(self.low)], [s.min(x, s.splat(self.high)), below])
    }

    #[inline(always)]
    pub(super) fn gradient<S: Simd>(self, s: S, x: S::Vector, gradient: S::Vector) -> S::Vector {
        let above = s.if_greater([s.splat(self.high), x], [gradient, s.splat(0.0)]);
        s.if_greater([x, s.splat(self.low)], [above, s.mul(gradient, s.splat(self.slope))])
    }
}

struct PiecewiseLinearKernel<'a> {
    activation: PiecewiseLinear,
    plane: &'a [Block],
    /// The output's gradient, in a backward pass.
    gradient: Option<&'a [Block]>,
    out: &'a mut [Block],
}

impl Kernel for PiecewiseLinearKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (at, (to, x)) in self.out.iter_mut().zip(self.plane).enumerate() {
            let result = match self.gradient {
                Some(gradient) => self.activation.gradient(s, s.load(x), s.load(&gradient[at])),
                None => self.activation.value(s, s.load(x)),
            };
            s.store(result, to);
        }
    }
}

impl RangeCopy {
    /// Copies the range from `input` to `output`.
    pub fn run(self, input: &[f32], output: &mut [f32]) {
        let Self { from: (from, skipped), to: (to, start), len } = self;
        let block = LANES * to.pixels();
        let ends = skipped + len == from.len(ImageLayout::Plain)
            && start + len == to.len(ImageLayout::Plain);
        let is_aligned = from.pixels() == to.pixels() && skipped % block == 0 && start % block == 0;
        if is_aligned && (ends || len % block == 0) {
            let [skipped, start, len] =
                [skipped, start, len].map(|at| at.div_ceil(block) * to.plane_stride() * LANES);
            return output[start..][..len].copy_from_slice(&input[skipped..][..len]);
        }
        let (mut from, mut to) = (blocked_offsets(from, skipped), blocked_offsets(to, start));
        for _ in 0..len {
            output[to()] = input[from()];
        }
    }
}

/// Yields the offset in the blocked layout of each element, in plain order from `first` on.
fn blocked_offsets(image: ImageShape, first: usize) -> impl FnMut() -> usize {
    let (plane, pixels) = (image.plane_stride(), image.pixels());
    let (mut channel, mut pixel) = (first / pixels, first % pixels);
    move || {
        let offset = (channel / LANES * plane + pixel) * LANES + channel % LANES;
        (channel, pixel) = if pixel + 1 < pixels { (channel, pixel + 1) } else { (channel + 1, 0) };
        offset
    }
}
