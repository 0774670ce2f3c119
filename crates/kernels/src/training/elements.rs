//! Steps that take each element on its own.

use super::{Block, lanes};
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
        isa.with(
            #[inline(always)]
            move || {
                for (to, &x) in out.as_flattened_mut().iter_mut().zip(plane.as_flattened()) {
                    *to = self.at(x);
                }
            },
        );
    }

    pub fn apply_back(self, isa: Isa, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.with(
            #[inline(always)]
            move || {
                let given = plane.as_flattened().iter().zip(gradient.as_flattened());
                for (to, (&x, &dy)) in out.as_flattened_mut().iter_mut().zip(given) {
                    *to = self.back(x, dy);
                }
            },
        );
    }

    /// Whether the result lies on the same side of each bound as `x`, and so can stand in for it.
    pub fn keeps_sides(self) -> bool {
        self.slope >= 0.0
    }

    #[inline(always)]
    pub(super) fn at(self, x: f32) -> f32 {
        let (below, above) =
            (x * self.slope + self.floor, if x < self.high { x } else { self.high });
        if x > self.low { above } else { below }
    }

    #[inline(always)]
    pub(super) fn back(self, x: f32, gradient: f32) -> f32 {
        let (below, above) = (gradient * self.slope, if x < self.high { gradient } else { 0.0 });
        if x > self.low { above } else { below }
    }
}

pub fn scale(isa: Isa, [factor, shift]: [Block; 2], plane: &[Block], out: &mut [Block]) {
    isa.with(
        #[inline(always)]
        move || {
            for (to, &x) in out.iter_mut().zip(plane) {
                *to = lanes(|l| x[l] * factor[l] + shift[l]);
            }
        },
    );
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
        for (from, to) in places(from, skipped).zip(places(to, start)).take(len) {
            output[to] = if adds { output[to] + input[from] } else { input[from] };
        }
    }
}

/// Where the elements lie, from the `first` on.
fn places(image: Image, first: usize) -> impl Iterator<Item = usize> {
    let (strides, pixels) = (image.strides(Layout::Blocked), image.pixels());
    let channel =
        move |channel| (0..pixels).map(move |pixel| strides.offset(channel) + pixel * LANES);
    (first / pixels..image.channels).flat_map(channel).skip(first % pixels)
}
