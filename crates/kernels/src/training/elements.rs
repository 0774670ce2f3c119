//! Steps that take each element on its own.

use super::Block;
use crate::simd::{Kernel, Simd};
use crate::{Image, Isa, LANES, Layout};

/// ReLU, leaky ReLU or a clamp: `x` between the bounds, and `slope * x + floor` below them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bend {
    low: f32,
    high: f32,
    slope: f32,
    floor: f32,
}

/// `len` elements of two blocked images of one example, counted in the plain order. It adds,
/// concatenates and flattens.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: (Image, usize),
    pub to: (Image, usize),
    pub len: usize,
    pub adds: bool,
}

impl Bend {
    pub const NONE: Self = Self { low: f32::NEG_INFINITY, ..Self::leaky(1.0) };

    pub const fn leaky(slope: f32) -> Self {
        Self { low: 0.0, high: f32::INFINITY, slope, floor: 0.0 }
    }

    pub fn clamp(low: f32, high: f32) -> Self {
        Self { low, high, slope: 0.0, floor: low }
    }

    pub fn apply(self, isa: Isa, plane: &[Block], out: &mut [Block]) {
        isa.run_exact(Bending { bend: self, plane, gradient: None, out });
    }

    pub fn apply_back(self, isa: Isa, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.run_exact(Bending { bend: self, plane, gradient: Some(gradient), out });
    }

    /// Whether the result lies on the same side of each bound as `x`, and so can stand in for it.
    pub fn keeps_sides(self) -> bool {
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
    bend: Bend,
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
                Some(gradient) => self.bend.back(s, s.load(x), s.load(&gradient[at])),
                None => self.bend.at(s, s.load(x)),
            };
            s.store(result, to);
        }
    }
}

impl Span {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, adds: false, ..self }
    }

    pub fn run(self, isa: Isa, input: &[f32], output: &mut [f32]) {
        let Self { from: (from, skipped), to: (to, start), len, adds } = self;
        let block = LANES * to.pixels();
        let ends = skipped + len == from.len(Layout::Plain) && start + len == to.len(Layout::Plain);
        let is_aligned = from.pixels() == to.pixels() && skipped % block == 0 && start % block == 0;
        if is_aligned && (ends || len % block == 0) {
            let [skipped, start, len] =
                [skipped, start, len].map(|at| at.div_ceil(block) * to.plane() * LANES);
            let (input, output) = (&input[skipped..][..len], &mut output[start..][..len]);
            return match adds {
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
            output[to] = if adds { output[to] + input[from] } else { input[from] };
        }
    }
}

/// Says where each element lies, from the `first` on.
fn places(image: Image, first: usize) -> impl FnMut() -> usize {
    let (plane, pixels) = (image.plane(), image.pixels());
    let (mut channel, mut pixel) = (first / pixels, first % pixels);
    move || {
        let place = (channel / LANES * plane + pixel) * LANES + channel % LANES;
        (channel, pixel) = if pixel + 1 < pixels { (channel, pixel + 1) } else { (channel + 1, 0) };
        place
    }
}
