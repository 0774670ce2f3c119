//! Batch normalisation, and other steps with constants for each channel, one plane at a time.

use super::{Bend, Block};
use crate::simd::{Kernel, Simd};
use crate::{Isa, LANES};

/// Two sums over a plane.
pub type Moments = [Block; 2];

/// What a step knows of one block of channels.
#[derive(Clone, Copy, Default)]
pub struct Norm {
    pub mean: Block,
    /// One over the deviation.
    pub inverse: Block,
    pub gain: Block,
    pub shift: Block,
    /// What each pixel's gradient loses through the mean, and through the variance for each unit
    /// that the pixel is from the mean.
    pub losses: [Block; 2],
}

/// The sum, and that of the squared distances from the plane's own mean.
pub fn measure(isa: Isa, plane: &[Block], out: &mut Moments) {
    isa.run_exact(Measure(plane, out));
}

pub fn scale(isa: Isa, [gain, shift]: [Block; 2], plane: &[Block], out: &mut [Block]) {
    Norm { inverse: [1.0; LANES], gain, shift, ..Norm::default() }.apply(
        isa,
        Bend::NONE,
        plane,
        out,
    );
}

impl Norm {
    pub const BLOCKS: usize = 6;

    pub fn from_blocks([mean, inverse, gain, shift, first, second]: [Block; Self::BLOCKS]) -> Self {
        Self { mean, inverse, gain, shift, losses: [first, second] }
    }

    pub fn to_blocks(self) -> [Block; Self::BLOCKS] {
        [self.mean, self.inverse, self.gain, self.shift, self.losses[0], self.losses[1]]
    }

    pub fn apply(self, isa: Isa, bend: Bend, plane: &[Block], out: &mut [Block]) {
        isa.run_exact(Sweep { norm: self, bend, plane, goal: Goal::Output(out) });
    }

    /// The sum of the gradients before the bend, and of each times its pixel's distance from the mean.
    pub fn tally(self, isa: Isa, bend: Bend, [plane, gradient]: [&[Block]; 2], out: &mut Moments) {
        isa.run_exact(Sweep { norm: self, bend, plane, goal: Goal::Tally(gradient, out) });
    }

    pub fn back(self, isa: Isa, bend: Bend, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.run_exact(Sweep { norm: self, bend, plane, goal: Goal::Back(gradient, out) });
    }
}

struct Measure<'a>(&'a [Block], &'a mut Moments);

impl Kernel for Measure<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (Self(plane, out), mut sum, mut squares) = (self, s.splat(0.0), s.splat(0.0));
        for pixel in plane {
            sum = s.add(sum, s.load(pixel));
        }
        s.store(sum, &mut out[0]);
        let mean = s.load(&out[0].map(|sum| sum / plane.len() as f32));
        for pixel in plane {
            let apart = s.sub(s.load(pixel), mean);
            squares = s.add(squares, s.mul(apart, apart));
        }
        s.store(squares, &mut out[1]);
    }
}

/// Left to itself, the compiler would gather each lane across pixels, at a tenth of the speed.
struct Sweep<'a> {
    norm: Norm,
    bend: Bend,
    plane: &'a [Block],
    goal: Goal<'a>,
}

/// The last two have the output's gradient.
enum Goal<'a> {
    Output(&'a mut [Block]),
    Tally(&'a [Block], &'a mut Moments),
    Back(&'a [Block], &'a mut [Block]),
}

impl Kernel for Sweep<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { norm, bend, plane, goal } = self;
        let (mean, shift) = (s.load(&norm.mean), s.load(&norm.shift));
        let factor = s.mul(s.load(&norm.inverse), s.load(&norm.gain));
        match goal {
            Goal::Output(out) => {
                for (to, x) in out.iter_mut().zip(plane) {
                    let z = s.add(s.mul(s.sub(s.load(x), mean), factor), shift);
                    s.store(bend.at(s, z), to);
                }
            }
            Goal::Tally(gradient, out) => {
                let (mut sum, mut weighted) = (s.splat(0.0), s.splat(0.0));
                for (x, dy) in plane.iter().zip(gradient) {
                    let apart = s.sub(s.load(x), mean);
                    let dz = bend.back(s, s.add(s.mul(apart, factor), shift), s.load(dy));
                    (sum, weighted) = (s.add(sum, dz), s.add(weighted, s.mul(dz, apart)));
                }
                s.store(sum, &mut out[0]);
                s.store(weighted, &mut out[1]);
            }
            Goal::Back(gradient, out) => {
                let (even, spread) = (s.load(&norm.losses[0]), s.load(&norm.losses[1]));
                for ((to, x), dy) in out.iter_mut().zip(plane).zip(gradient) {
                    let apart = s.sub(s.load(x), mean);
                    let dz = bend.back(s, s.add(s.mul(apart, factor), shift), s.load(dy));
                    s.store(s.mul(s.sub(s.sub(dz, even), s.mul(apart, spread)), factor), to);
                }
            }
        }
    }
}
