//! The actions of the forward pass.

use cloister_kernels::LANES;
use cloister_kernels::training::BatchNorm;

use super::{Builder, NONE, Task};
use crate::network::LayerKind;

impl Builder<'_> {
    pub(super) fn forward(&mut self, index: usize) {
        self.layer = index;
        let layer = &self.network.layers[index];
        let x = self.values[layer.inputs[0]].clone();
        if matches!(layer.kind, LayerKind::Dropout { .. }) && !self.is_training {
            return self.values.push(x);
        }
        let y = self.tensor(index + 1);
        match layer.kind {
            LayerKind::Conv { weights, bias, .. } => {
                let bias = bias.map_or(NONE, |bias| self.vector(bias));
                self.each_shard(weights, |this, shard| {
                    this.each(Task::Conv(shard.blocks.clone()), |s| {
                        ([y[s]], [x[s], shard.tiles[0], bias])
                    });
                });
            }
            LayerKind::BatchNorm { parameters, .. } => {
                let [scale, shift, mean, variance] =
                    parameters.map(|parameter| self.vector(parameter));
                let coefficients =
                    self.tile(self.network.shapes[index + 1].blocks() * BatchNorm::BLOCKS * LANES);
                let mut sums = NONE;
                if self.is_training && layer.is_trainable {
                    sums = self.sums();
                    self.each(Task::PlaneStats, |s| ([sums], [x[s]]));
                    self.flush();
                }
                self.before_queued(
                    Task::BatchNormStats,
                    &[coefficients, mean, variance],
                    &[scale, shift, sums],
                );
                self.each(Task::BatchNorm, |s| ([y[s]], [x[s], coefficients]));
                self.coefficients[index] = coefficients;
            }
            LayerKind::Add | LayerKind::Concat => {
                let (is_sum, mut start) = (matches!(layer.kind, LayerKind::Add), 0);
                for (position, &part) in layer.inputs.iter().enumerate() {
                    let span = self.span(part, (index + 1, start), is_sum && position > 0);
                    self.copy(span, &y, &self.values[part].clone());
                    start += if is_sum { 0 } else { span.len };
                }
            }
            _ => self.each(Task::Planewise, |s| ([y[s]], [x[s]])),
        }
        self.values.push(y);
    }
}
