//! Batch normalisation, one plane at a time.

use super::{Bend, Block, lanes};
use crate::Isa;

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
    isa.with(
        #[inline(always)]
        || {
            let (mut sum, mut squares) = Default::default();
            for pixel in plane {
                sum = add(sum, *pixel);
            }
            let mean = lanes(|l| sum[l] / plane.len() as f32);
            for pixel in plane {
                squares = add(squares, lanes(|l| (pixel[l] - mean[l]) * (pixel[l] - mean[l])));
            }
            *out = [sum, squares];
        },
    );
}

#[inline(always)]
fn add(a: Block, b: Block) -> Block {
    lanes(|l| a[l] + b[l])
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
        isa.with(
            #[inline(always)]
            move || {
                for (to, &x) in out.iter_mut().zip(plane) {
                    let z = self.normalized(x);
                    *to = lanes(|l| bend.at(z[l]));
                }
            },
        );
    }

    /// The sum of the gradients before the bend, and of each times its pixel's distance from the mean.
    pub fn tally(self, isa: Isa, bend: Bend, [plane, gradient]: [&[Block]; 2], out: &mut Moments) {
        isa.with(
            #[inline(always)]
            move || {
                let (mut sum, mut weighted) = Default::default();
                for (&x, &dy) in plane.iter().zip(gradient) {
                    let z = self.normalized(x);
                    let dz = lanes(|l| bend.back(z[l], dy[l]));
                    sum = add(sum, dz);
                    weighted = add(weighted, lanes(|l| dz[l] * (x[l] - self.mean[l])));
                }
                *out = [sum, weighted];
            },
        );
    }

    pub fn back(self, isa: Isa, bend: Bend, [plane, gradient]: [&[Block]; 2], out: &mut [Block]) {
        isa.with(
            #[inline(always)]
            move || {
                let Self { mean, inverse, gain, losses: [even, spread], .. } = self;
                for ((to, &x), &dy) in out.iter_mut().zip(plane).zip(gradient) {
                    let z = self.normalized(x);
                    let dz = lanes(|l| bend.back(z[l], dy[l]));
                    *to = lanes(|l| {
                        (dz[l] - even[l] - (x[l] - mean[l]) * spread[l]) * (inverse[l] * gain[l])
                    });
                }
            },
        );
    }

    #[inline(always)]
    fn normalized(&self, x: Block) -> Block {
        lanes(|l| (x[l] - self.mean[l]) * (self.inverse[l] * self.gain[l]) + self.shift[l])
    }
}
