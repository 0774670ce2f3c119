//! The norm of the gradient, and the optimizer's step.

use cloister_kernels::LANES;
use cloister_kernels::training::dot;

use super::{MIN_PARALLEL_LEN, Pass};
use crate::network::ParameterKind;

/// The floats of a gradient that are scaled at once, on the stack.
const PART_LEN: usize = 1024;

/// Which of a shard's floats are weights. The others are padding, and must stay zero.
#[derive(Clone, Copy)]
struct Padding {
    /// Where the last panel begins, and how many lanes of its blocks are in use.
    last: usize,
    lanes: usize,
    /// Where it ends.
    end: usize,
}

impl Pass<'_> {
    pub(super) fn add_to_norm(&mut self, parameter: usize, shard: usize, gradient: &[f32]) {
        let (padding, mut buffer) = (self.padding(parameter, shard), [0.0; PART_LEN]);
        for (part, at) in gradient.chunks(PART_LEN).zip((0..).step_by(PART_LEN)) {
            let part = padding.cleared((part, at), 1.0, &mut buffer);
            self.totals.squares += f64::from(dot(self.isa, [part; 2]));
        }
    }

    pub(super) fn update(
        &mut self,
        parameter: usize,
        shard: usize,
        [values, first, second]: [&mut [f32]; 3],
        gradient: &[f32],
    ) {
        let decays = self.network.parameters[parameter].decays;
        let decay = if decays { self.settings.weight_decay as f32 } else { 0.0 };
        let (update, isa, len) = (self.settings.update(self.done), self.isa, MIN_PARALLEL_LEN);
        let (padding, factor) = (self.padding(parameter, shard), self.gradient_factor());
        let (mut first, mut second) = (first.chunks_mut(len), second.chunks_mut(len));
        let shares = values.chunks_mut(len).map(|part| {
            [part, first.next().unwrap_or_default(), second.next().unwrap_or_default()]
        });
        self.thread_pool.for_each(shares.zip((0..).step_by(len)), |(share, start)| {
            let (mut buffer, count) = ([0.0; PART_LEN], share[0].len());
            let mut parts = share.map(|it| it.chunks_mut(PART_LEN));
            for (part, at) in
                gradient[start..][..count].chunks(PART_LEN).zip((start..).step_by(PART_LEN))
            {
                let own = parts.each_mut().map(|it| it.next().unwrap_or_default());
                update.apply(isa, decay, padding.cleared((part, at), factor, &mut buffer), own);
            }
        });
    }

    /// Makes a sum over tokens their mean, and then clips its norm as PyTorch does.
    fn gradient_factor(&self) -> f32 {
        let mean = if self.predicts_tokens() {
            (self.totals.scores.count.max(1) as f64).recip()
        } else {
            1.0
        };
        let norm = self.totals.squares.sqrt() * mean;
        (mean * self.settings.clip.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0))) as f32
    }

    fn padding(&self, parameter: usize, shard: usize) -> Padding {
        let (shard, parameter) =
            (&self.persistent.shards[parameter][shard], &self.network.parameters[parameter]);
        let (count, depth) = match parameter.kind {
            ParameterKind::Panels | ParameterKind::Blocks(_) => {
                (shard.outputs.len(), parameter.depth)
            }
            _ => (shard.len, 1),
        };
        let [last, end] =
            [count / LANES, count.div_ceil(LANES)].map(|panels| panels * depth * LANES);
        Padding { last, lanes: count % LANES, end }
    }
}

impl Padding {
    /// The `part` of a gradient that begins `at` there, times `factor` and with zeros as padding.
    fn cleared<'a>(
        self,
        (part, at): (&[f32], usize),
        factor: f32,
        buffer: &'a mut [f32],
    ) -> &'a [f32] {
        let buffer = &mut buffer[..part.len()];
        buffer.iter_mut().zip(part).for_each(|(to, from)| *to = from * factor);
        for (block, at) in buffer.chunks_mut(LANES).zip((at..).step_by(LANES)) {
            if at >= self.last {
                block[if at < self.end { self.lanes } else { 0 }..].fill(0.0);
            }
        }
        buffer
    }
}
