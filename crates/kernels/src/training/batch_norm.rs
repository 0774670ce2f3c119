//! Batch normalization, forward and backward, one plane at a time.

use super::{Block, PiecewiseLinear};
use crate::Isa;
use crate::simd::{Kernel, Simd};

/// Two sums over a plane, for each channel of its block.
pub type PlaneSums = [Block; 2];

/// Batch normalization of one block of channels: `(x - mean) * inverse_std * scale + shift`.
#[derive(Clone, Copy, Default)]
pub struct BatchNorm {
    /// The mean of each channel.
    pub mean: Block,
    /// One over the standard deviation.
    pub inverse_std: Block,
    /// The learned scale, or gamma.
    pub scale: Block,
    /// The learned shift, or beta.
    pub shift: Block,
    /// For the backward pass, the terms that account for the batch's statistics: each pixel's
    /// gradient is reduced by `corrections[0] + corrections[1] * (x - mean)`.
    pub corrections: [Block; 2],
}

/// Computes a plane's sum, and the sum of its squared deviations from its own mean.
pub fn plane_statistics(isa: Isa, plane: &[Block], out: &mut PlaneSums) {
    isa.run_reproducible(PlaneStatistics(plane, out));
}

impl BatchNorm {
    /// The number of blocks that it is stored in.
    pub const BLOCKS: usize = 6;

    /// Reads what [`to_blocks`](Self::to_blocks) wrote.
    pub fn from_blocks(
        [mean, inverse_std, scale, shift, first, second]: [Block; Self::BLOCKS],
    ) -> Self {
        Self { mean, inverse_std, scale, shift, corrections: [first, second] }
    }

    /// Its fields in order, to be stored in a tensor.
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

    /// Normalizes `plane`, and applies `activation`.
    pub fn forward(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        plane: &[Block],
        out: &mut [Block],
    ) {
        isa.run_reproducible(BatchNormKernel {
            norm: self,
            activation,
            plane,
            task: BatchNormTask::Forward(out),
        });
    }

    /// The first half of the backward pass. With `dz` as the gradient before `activation`, it sums
    /// `dz` and `dz * (x - mean)`, from which the caller computes the `corrections`.
    pub fn gradient_sums(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        [plane, gradient]: [&[Block]; 2],
        out: &mut PlaneSums,
    ) {
        isa.run_reproducible(BatchNormKernel {
            norm: self,
            activation,
            plane,
            task: BatchNormTask::GradientSums(gradient, out),
        });
    }

    /// The second half: the gradient of the input `plane`, from the output's `gradient`.
    pub fn backward(
        self,
        isa: Isa,
        activation: PiecewiseLinear,
        [plane, gradient]: [&[Block]; 2],
        out: &mut [Block],
    ) {
        isa.run_reproducible(BatchNormKernel {
            norm: self,
            activation,
            plane,
            task: BatchNormTask::Backward(gradient, out),
        });
    }
}

struct PlaneStatistics<'a>(&'a [Block], &'a mut PlaneSums);

impl Kernel for PlaneStatistics<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (Self(plane, out), mut sum, mut squares) = (self, s.splat(0.0), s.splat(0.0));
        for pixel in plane {
            sum = s.add(sum, s.load(pixel));
        }
        s.store(sum, &mut out[0]);
        let mean = s.load(&out[0].map(|sum| sum / plane.len() as f32));
        for pixel in plane {
            let centred = s.sub(s.load(pixel), mean);
            squares = s.add(squares, s.mul(centred, centred));
        }
        s.store(squares, &mut out[1]);
    }
}

/// Written with explicit vectors: the compiler would vectorize across pixels with gathers, at a
/// tenth of the speed.
struct BatchNormKernel<'a> {
    norm: BatchNorm,
    activation: PiecewiseLinear,
    plane: &'a [Block],
    task: BatchNormTask<'a>,
}

/// The last two hold the output's gradient, and then their result.
enum BatchNormTask<'a> {
    Forward(&'a mut [Block]),
    GradientSums(&'a [Block], &'a mut PlaneSums),
    Backward(&'a [Block], &'a mut [Block]),
}

impl Kernel for BatchNormKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { norm, activation, plane, task } = self;
        let (mean, shift) = (s.load(&norm.mean), s.load(&norm.shift));
        let factor = s.mul(s.load(&norm.inverse_std), s.load(&norm.scale));
        match task {
            BatchNormTask::Forward(out) => {
                for (to, x) in out.iter_mut().zip(plane) {
                    let z = s.add(s.mul(s.sub(s.load(x), mean), factor), shift);
                    s.store(activation.value(s, z), to);
                }
            }
            BatchNormTask::GradientSums(gradient, out) => {
                let (mut sum, mut weighted) = (s.splat(0.0), s.splat(0.0));
                for (x, dy) in plane.iter().zip(gradient) {
                    let centred = s.sub(s.load(x), mean);
                    let dz =
                        activation.gradient(s, s.add(s.mul(centred, factor), shift), s.load(dy));
                    (sum, weighted) = (s.add(sum, dz), s.add(weighted, s.mul(dz, centred)));
                }
                s.store(sum, &mut out[0]);
                s.store(weighted, &mut out[1]);
            }
            BatchNormTask::Backward(gradient, out) => {
                let (mean_term, variance_term) =
                    (s.load(&norm.corrections[0]), s.load(&norm.corrections[1]));
                for ((to, x), dy) in out.iter_mut().zip(plane).zip(gradient) {
                    let centred = s.sub(s.load(x), mean);
                    let dz =
                        activation.gradient(s, s.add(s.mul(centred, factor), shift), s.load(dy));
                    s.store(
                        s.mul(s.sub(s.sub(dz, mean_term), s.mul(centred, variance_term)), factor),
                        to,
                    );
                }
            }
        }
    }
}
