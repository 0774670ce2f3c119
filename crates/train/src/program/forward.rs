//! The actions that compute each layer.

use cloister_kernels::LANES;
use cloister_kernels::training::BatchNorm;

use super::{Builder, NONE, Task};
use crate::network::Kind;

impl Builder<'_> {
    pub(super) fn forward(&mut self, index: usize) {
        self.layer = index;
        let layer = &self.network.layers[index];
        let x = self.values[layer.inputs[0]].clone();
        if matches!(layer.kind, Kind::Dropout { .. }) && !self.learns {
            return self.values.push(x);
        }
        let y = self.tensor(index + 1);
        match layer.kind {
            Kind::Product { weights, bias, .. } => {
                let bias = bias.map_or(NONE, |bias| self.vector(bias));
                self.each_piece(weights, |this, piece| {
                    this.each(Task::Multiply(piece.blocks.clone()), |s| {
                        ([y[s]], [x[s], piece.tiles[0], bias])
                    });
                });
            }
            Kind::Normalize { parameters, .. } => {
                let [gain, shift, mean, variance] =
                    parameters.map(|parameter| self.vector(parameter));
                let norms =
                    self.tile(self.network.shapes[index + 1].blocks() * BatchNorm::BLOCKS * LANES);
                let mut moments = NONE;
                if self.learns && layer.learns {
                    moments = self.moments();
                    self.each(Task::Measure, |s| ([moments], [x[s]]));
                    self.flush();
                }
                self.now(Task::Settle, &[norms, mean, variance], &[gain, shift, moments]);
                self.each(Task::Normalize, |s| ([y[s]], [x[s], norms]));
                self.norms[index] = norms;
            }
            Kind::Sum | Kind::Join => {
                let (is_sum, mut start) = (matches!(layer.kind, Kind::Sum), 0);
                for (position, &part) in layer.inputs.iter().enumerate() {
                    let span = self.span(part, (index + 1, start), is_sum && position > 0);
                    self.copy(span, &y, &self.values[part].clone());
                    start += if is_sum { 0 } else { span.len };
                }
            }
            _ => self.each(Task::Map, |s| ([y[s]], [x[s]])),
        }
        self.values.push(y);
    }
}
