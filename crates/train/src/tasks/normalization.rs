//! Batch normalisation, and other sums over a whole batch. Each plane is summed on its own, and the
//! planes then in order, in 64 bits.

use cloister_kernels::LANES;
use cloister_kernels::training::{BatchNorm, Block, PiecewiseLinear, PlaneSums, plane_statistics};

use super::{Pass, blocks, blocks_mut, plane};
use crate::network::Kind;
use crate::program::Action;

impl Pass<'_> {
    pub(super) fn measure(&mut self, action: &Action, moments: &mut [f32], x: &[f32]) {
        let ([_, image], isa) = (self.images(action), self.isa);
        self.each_moments(action, moments, |index, out| {
            plane_statistics(isa, plane(x, image, index), out)
        });
    }

    pub(super) fn total(&mut self, action: &Action, gradient: &mut [f32], moments: &[f32]) {
        let [_, image] = self.images(action);
        for (channel, total) in gradient[..image.channels].iter_mut().enumerate() {
            *total = of_channel(moments, image.blocks(), channel).map(|[sum, _]| sum).sum::<f64>()
                as f32;
        }
    }

    pub(super) fn settle(
        &mut self,
        action: &Action,
        [norms, means, variances]: [&mut [f32]; 3],
        [gains, shifts, moments]: [&[f32]; 3],
    ) {
        let ([_, image], (epsilon, momentum, _)) = (self.images(action), self.constants(action));
        let (pixels, count) = (image.pixels() as f64, (image.batch * image.pixels()) as f64);
        for (block, out) in blocks_mut(norms).as_chunks_mut().0.iter_mut().enumerate() {
            let mut norm = BatchNorm {
                scale: blocks(gains)[block],
                shift: blocks(shifts)[block],
                ..BatchNorm::default()
            };
            for (lane, channel) in (block * LANES..image.channels).take(LANES).enumerate() {
                let (mut mean, mut variance) =
                    (f64::from(means[channel]), f64::from(variances[channel]));
                if !moments.is_empty() {
                    let planes = || of_channel(moments, image.blocks(), channel);
                    let follow =
                        |old: f64, new: f64| (old * momentum + new * (1.0 - momentum)) as f32;
                    let own = planes().map(|[sum, _]| sum).sum::<f64>() / count;
                    let apart = |sum: f64| sum / pixels - own;
                    let squares: f64 = planes()
                        .map(|[sum, squares]| squares + pixels * apart(sum) * apart(sum))
                        .sum();
                    (means[channel], variances[channel]) =
                        (follow(mean, own), follow(variance, squares / (count - 1.0)));
                    (mean, variance) = (own, squares / count);
                }
                (norm.mean[lane], norm.inverse_std[lane]) =
                    (mean as f32, (variance + epsilon).sqrt().recip() as f32);
            }
            *out = norm.to_blocks();
        }
    }

    pub(super) fn normalize(&mut self, action: &Action, y: &mut [f32], [x, norms]: [&[f32]; 2]) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_plane(y, image, |index, out| {
            norm(norms, index).forward(isa, activation, plane(x, image, index), out)
        });
    }

    pub(super) fn tally(
        &mut self,
        action: &Action,
        moments: &mut [f32],
        [x, dy, norms]: [&[f32]; 3],
    ) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_moments(action, moments, |index, out| {
            norm(norms, index).gradient_sums(
                isa,
                activation,
                [x, dy].map(|tensor| plane(tensor, image, index)),
                out,
            );
        });
    }

    pub(super) fn share(
        &mut self,
        action: &Action,
        [norms, gains, shifts]: [&mut [f32]; 3],
        moments: &[f32],
    ) {
        let [_, image] = self.images(action);
        let count = (image.batch * image.pixels()) as f64;
        for (block, stored) in blocks_mut(norms).as_chunks_mut().0.iter_mut().enumerate() {
            let mut norm = BatchNorm::from_blocks(*stored);
            for (lane, channel) in (block * LANES..image.channels).take(LANES).enumerate() {
                let planes = of_channel(moments, image.blocks(), channel);
                let [sum, weighted] = planes.fold([0.0; 2], |[a, b], [c, d]| [a + c, b + d]);
                let inverse_std = f64::from(norm.inverse_std[lane]);
                (gains[channel], shifts[channel]) = ((weighted * inverse_std) as f32, sum as f32);
                norm.corrections[0][lane] = (sum / count) as f32;
                norm.corrections[1][lane] = (weighted * inverse_std * inverse_std / count) as f32;
            }
            *stored = norm.to_blocks();
        }
    }

    pub(super) fn normalize_back(
        &mut self,
        action: &Action,
        dx: &mut [f32],
        [x, dy, norms]: [&[f32]; 3],
    ) {
        let ([_, image], (.., activation), isa) =
            (self.images(action), self.constants(action), self.isa);
        self.each_plane(dx, image, |index, out| {
            norm(norms, index).backward(
                isa,
                activation,
                [x, dy].map(|tensor| plane(tensor, image, index)),
                out,
            );
        });
    }

    /// `moments` are the whole batch's, of which this slab fills its own.
    fn each_moments(
        &mut self,
        action: &Action,
        moments: &mut [f32],
        work: impl Fn(usize, &mut PlaneSums) + Sync,
    ) {
        let ([_, image], len) = (self.images(action), 2 * LANES);
        let own = &mut moments[action.examples.start * image.blocks() * len..]
            [..image.batch * image.blocks() * len];
        self.in_parts(own, (len, image.pixels() * LANES), |index, out| {
            work(index, &mut blocks_mut(out).as_chunks_mut().0[0])
        });
    }

    fn constants(&self, action: &Action) -> (f64, f64, PiecewiseLinear) {
        match self.network.layers[action.layer].kind {
            Kind::Normalize { epsilon, momentum, activation, .. } => {
                (epsilon.into(), momentum.into(), activation)
            }
            _ => unreachable!("it is a normalisation"),
        }
    }
}

fn norm(norms: &[f32], plane: usize) -> BatchNorm {
    let all: &[[Block; BatchNorm::BLOCKS]] = blocks(norms).as_chunks().0;
    BatchNorm::from_blocks(all[plane % all.len()])
}

/// The moments of each example.
fn of_channel(moments: &[f32], count: usize, channel: usize) -> impl Iterator<Item = [f64; 2]> {
    let planes: &[PlaneSums] = blocks(moments).as_chunks().0;
    planes[channel / LANES..]
        .iter()
        .step_by(count)
        .map(move |plane| plane.map(|sums| sums[channel % LANES].into()))
}
