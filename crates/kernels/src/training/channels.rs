//! Batch normalisation, and other steps with constants for each channel, one plane at a time.

use super::{Block, PiecewiseLinear};
use crate::simd::{Kernel, Simd};
use crate::{Isa, LANES};

/// Two sums over a plane.
pub type PlaneSums = [Block; 2];

/// What a step knows of one block of channels.
#[derive(Clone, Copy, Default)]
pub struct BatchNorm {
    pub mean: Block,
    /// One over the deviation.
    pub inverse_std: Block,
    pub scale: Block,
    pub shift: Block,
    /// What each pixel's gradient loses through the mean, and through the variance for each unit
    /// that the pixel is from the mean.
    pub corrections: [Block; 2],
}

/// The sum, and that of the squared distances from the plane's own mean.
pub fn plane_statistics(isa: Isa, plane: &[Block], out: &mut PlaneSums) {
    isa.run_reproducible(Measure(plane, out));
}

pub fn scale_and_shift(isa: Isa, [scale, shift]: [Block; 2], plane: &[Block], out: &mut [Block]) {
    BatchNorm { inverse_std: [1.0; LANES], scale, shift, ..BatchNorm::default() }.forward(
        isa,
        PiecewiseLinear::IDENTITY,
        plane,
        out,
    );
}

impl BatchNorm {
    pub const BLOCKS: usize = 6;

    pub fn from_blocks(
        [mean, inverse_std, scale, shift, first, second]: [Block; Self::BLOCKS],
    ) -> Self {
        Self { mean, inverse_std, scale, shift, corrections: [first, second] }
    }

    pub fn to_blocks(self) -> [Block; Self::BLOCKS] {
        [
            self.mean,
            self.inverse_std,
            self.scale,
            self.shift,
            self.corrections[0],
            self.corrections[1],
        ]
    }

    pub fn forward(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        plane: &[Block],
        out: &mut [Block],
    ) {
        isa.run_reproducible(Sweep { norm: self, activation, plane, goal: Goal::Output(out) });
    }

    /// The sum of the gradients before the bend, and of each times its pixel's distance from the mean.
    pub fn gradient_sums(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        [plane, gradient]: [&[Block]; 2],
        out: &mut PlaneSums,
    ) {
        isa.run_reproducible(Sweep {
            norm: self,
            activation,
            plane,
            goal: Goal::Tally(gradient, out),
        });
    }

    pub fn backward(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        [plane, gradient]: [&[Block]; 2],
        out: &mut [Block],
    ) {
        isa.run_reproducible(Sweep {
            norm: self,
            activation,
            plane,
            goal: Goal::Back(gradient, out),
        });
    }
}

struct Measure<'a>(&'a [Block], &'a mut PlaneSums);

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
    norm: BatchNorm,
    activation: PiecewiseLinear,
    plane: &'a [Block],
    goal: Goal<'a>,
}

/// The last two have the output's gradient.
enum Goal<'a> {
    Output(&'a mut [Block]),
    Tally(&'a [Block], &'a mut PlaneSums),
    Back(&'a [Block], &'a mut [Block]),
}

impl Kernel for Sweep<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { norm, activation, plane, goal } = self;
        let (mean, shift) = (s.load(&norm.mean), s.load(&norm.shift));
        let factor = s.mul(s.load(&norm.inverse_std), s.load(&norm.scale));
        match goal {
            Goal::Output(out) => {
                for (to, x) in out.iter_mut().zip(plane) {
                    let z = s.add(s.mul(s.sub(s.load(x), mean), factor), shift);
                    s.store(activation.at(s, z), to);
                }
            }
            Goal::Tally(gradient, out) => {
                let (mut sum, mut weighted) = (s.splat(0.0), s.splat(0.0));
                for (x, dy) in plane.iter().zip(gradient) {
                    let apart = s.sub(s.load(x), mean);
                    let dz = activation.back(s, s.add(s.mul(apart, factor), shift), s.load(dy));
                    (sum, weighted) = (s.add(sum, dz), s.add(weighted, s.mul(dz, apart)));
                }
                s.store(sum, &mut out[0]);
                s.store(weighted, &mut out[1]);
            }
            Goal::Back(gradient, out) => {
                let (even, spread) = (s.load(&norm.corrections[0]), s.load(&norm.corrections[1]));
                for ((to, x), dy) in out.iter_mut().zip(plane).zip(gradient) {
                    let apart = s.sub(s.load(x), mean);
                    let dz = activation.back(s, s.add(s.mul(apart, factor), shift), s.load(dy));
                    s.store(s.mul(s.sub(s.sub(dz, even), s.mul(apart, spread)), factor), to);
                }
            }
        }
    }
}
