//! Batch normalisation, and the bias gradient, which also sums over a whole batch. Each plane is
//! summed separately, and the planes' sums are then added in order as `f64`.

use cloister_graph::Op;
use cloister_kernels::LANES;
use cloister_kernels::training::{BatchNorm, Block, PiecewiseLinear, PlaneSums, plane_statistics};

use super::elementwise::piecewise_linear;
use super::{Pass, blocks, blocks_mut, plane};
use crate::program::Action;

impl Pass<'_> {
    pub(super) fn plane_stats(&mut self, action: &Action, sums: &mut [f32], x: &[f32]) {
        let ([_, image], isa) = (self.images(action), self.isa);
        self.each_plane_sums(action, sums, |index, out| {
            plane_statistics(isa, plane(x, image, index), out)
        });
    }

    pub(super) fn bias_grad(&mut self, action: &Action, gradient: &mut [f32], sums: &[f32]) {
        let [_, image] = self.images(action);
        for (channel, total) in gradient[..image.channels].iter_mut().enumerate() {
            self.add_term(
                total,
                of_channel(sums, image.blocks(), channel).map(|[sum, _]| sum).sum(),
            );
        }
    }

    pub(super) fn batch_norm_stats(
        &mut self,
        action: &Action,
        [coefficients, means, variances]: [&mut [f32]; 3],
        [scales, shifts, sums]: [&[f32]; 3],
    ) {
        let ([_, image], (epsilon, momentum, _)) = (self.images(action), self.constants(action));
        let (pixels, count) = (image.pixels() as f64, (image.batch * image.pixels()) as f64);
        for (block, out) in blocks_mut(coefficients).as_chunks_mut().0.iter_mut().enumerate() {
            let mut norm = BatchNorm {
                scale: blocks(scales)[block],
                shift: blocks(shifts)[block],
                ..BatchNorm::default()
            };
            for (lane, channel) in (block * LANES..image.channels).take(LANES).enumerate() {
                let (mut mean, mut variance) =
                    (f64::from(means[channel]), f64::from(variances[channel]));
                if !sums.is_empty() {
                    let planes = || of_channel(sums, image.blocks(), channel);
                    let moving_average =
                        |old: f64, new: f64| (old * momentum + new * (1.0 - momentum)) as f32;
                    let batch_mean = planes().map(|[sum, _]| sum).sum::<f64>() / count;
                    let deviation = |sum: f64| sum / pixels - batch_mean;
                    let squares: f64 = planes()
                        .map(|[sum, squares]| squares + pixels * deviation(sum) * deviation(sum))
                        .sum();
                    (means[channel], variances[channel]) = (
                        moving_average(mean, batch_mean),
                        moving_average(variance, squares / (count - 1.0)),
                    );
                    (mean, variance) = (batch_mean, squares / count);
                }
                (norm.mean[lane], norm.inverse_std[lane]) =
                    (mean as f32, (variance + epsilon).sqrt().recip() as f32);
            }
            *out = norm.to_blocks();
        }
    }

    pub(super) fn batch_norm(
        &mut self,
        action: &Action,
        y: &mut [f32],
        [x, coefficients]: [&[f32]; 2],
    ) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_plane(y, image, |index, out| {
            norm(coefficients, index).forward(isa, activation, plane(x, image, index), out)
        });
    }

    pub(super) fn batch_norm_grad_sums(
        &mut self,
        action: &Action,
        sums: &mut [f32],
        [x, dy, coefficients]: [&[f32]; 3],
    ) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_plane_sums(action, sums, |index, out| {
            norm(coefficients, index).gradient_sums(
                isa,
                activation,
                [x, dy].map(|tensor| plane(tensor, image, index)),
                out,
            );
        });
    }

    pub(super) fn batch_norm_grad_params(
        &mut self,
        action: &Action,
        [coefficients, scales, shifts]: [&mut [f32]; 3],
        sums: &[f32],
    ) {
        let [_, image] = self.images(action);
        let count = (image.batch * image.pixels()) as f64;
        for (block, stored) in blocks_mut(coefficients).as_chunks_mut().0.iter_mut().enumerate() {
            let mut norm = BatchNorm::from_blocks(*stored);
            for (lane, channel) in (block * LANES..image.channels).take(LANES).enumerate() {
                let planes = of_channel(sums, image.blocks(), channel);
                let [sum, weighted] = planes.fold([0.0; 2], |[a, b], [c, d]| [a + c, b + d]);
                let inverse_std = f64::from(norm.inverse_std[lane]);
                self.add_term(&mut scales[channel], weighted * inverse_std);
                self.add_term(&mut shifts[channel], sum);
                norm.corrections[0][lane] = (sum / count) as f32;
                norm.corrections[1][lane] = (weighted * inverse_std * inverse_std / count) as f32;
            }
            *stored = norm.to_blocks();
        }
    }

    pub(super) fn batch_norm_grad_input(
        &mut self,
        action: &Action,
        dx: &mut [f32],
        [x, dy, coefficients]: [&[f32]; 3],
    ) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_plane(dx, image, |index, out| {
            norm(coefficients, index).backward(
                isa,
                activation,
                [x, dy].map(|tensor| plane(tensor, image, index)),
                out,
            );
        });
    }

    /// Adds this batch's term to a gradient over the step.
    fn add_term(&self, total: &mut f32, term: f64) {
        *total = if self.batch == 0 { term } else { f64::from(*total) + term } as f32;
    }

    /// Calls `work` on the sums of each plane of this micro-batch. `sums` is the whole batch's.
    fn each_plane_sums(
        &mut self,
        action: &Action,
        sums: &mut [f32],
        work: impl Fn(usize, &mut PlaneSums) + Sync,
    ) {
        let ([_, image], len) = (self.images(action), 2 * LANES);
        let own = &mut sums[action.examples.start * image.blocks() * len..]
            [..image.batch * image.blocks() * len];
        self.in_parts(own, (len, image.pixels() * LANES), |index, out| {
            work(index, &mut blocks_mut(out).as_chunks_mut().0[0])
        });
    }

    /// The layer's epsilon, momentum and fused activation.
    fn constants(&self, action: &Action) -> (f64, f64, PiecewiseLinear) {
        match self.network.graph[action.value].op() {
            Some(&Op::BatchNorm { epsilon, momentum, activation }) => {
                let activation = activation.and_then(piecewise_linear);
                (epsilon.into(), momentum.into(), activation.unwrap_or(PiecewiseLinear::IDENTITY))
            }
            _ => unreachable!("the layer is a batch normalisation"),
        }
    }
}

fn norm(coefficients: &[f32], plane: usize) -> BatchNorm {
    let all: &[[Block; BatchNorm::BLOCKS]] = blocks(coefficients).as_chunks().0;
    BatchNorm::from_blocks(all[plane % all.len()])
}

/// The two sums of `channel` for each example. `count` is the number of planes in one example.
fn of_channel(sums: &[f32], count: usize, channel: usize) -> impl Iterator<Item = [f64; 2]> {
    let planes: &[PlaneSums] = blocks(sums).as_chunks().0;
    planes[channel / LANES..]
        .iter()
        .step_by(count)
        .map(move |plane| plane.map(|sums| sums[channel % LANES].into()))
}
