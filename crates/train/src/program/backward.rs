//! The actions of the backward pass. Each parameter is updated as soon as its gradient is complete,
//! so few gradients exist at once.

use cloister_kernels::{LANES, PoolingMode};

use super::{BatchTiles, Builder, NONE, Shard, Task, Tile};
use crate::network::LayerKind;

impl Builder<'_> {
    pub(super) fn backward(&mut self, last: BatchTiles) {
        let layers = &self.network.layers;
        // A tensor needs a gradient if a trainable layer comes before it.
        let mut requires_grad = vec![false];
        for layer in layers {
            requires_grad
                .push(layer.is_trainable || layer.inputs.iter().any(|&input| requires_grad[input]));
        }
        let mut gradients: Vec<Option<BatchTiles>> = vec![None; layers.len()];
        gradients.push(Some(last));
        for (index, layer) in layers.iter().enumerate().rev() {
            self.layer = index;
            let Some(dy) = gradients[index + 1].take() else { continue };
            let mut start = 0;
            for &input in &layer.inputs {
                let (whole, part) = (
                    self.span(input, (input, 0), false),
                    self.span(input, (index + 1, start), false),
                );
                start += part.len;
                if !requires_grad[input] {
                    self.layer_backward(&dy, None);
                    continue;
                }
                let earlier = gradients[input].take();
                // Both inputs of an addition share its gradient's tiles, until more is accumulated
                // into one.
                if matches!(layer.kind, LayerKind::Add) && earlier.is_none() {
                    gradients[input] = Some(dy.clone());
                    continue;
                }
                let dx = self.tensor(input);
                match layer.kind {
                    LayerKind::Add => self.copy(whole, &dx, &dy),
                    LayerKind::Concat => self.copy(part.reversed(), &dx, &dy),
                    _ => self.layer_backward(&dy, Some(&dx)),
                }
                if let Some(earlier) = earlier {
                    self.copy(self.span(input, (input, 0), true), &dx, &earlier);
                }
                gradients[input] = Some(dx);
            }
        }
    }

    /// Adds the backward actions of a layer with one input. `dx` is `None` if that input needs no
    /// gradient.
    fn layer_backward(&mut self, dy: &BatchTiles, dx: Option<&BatchTiles>) {
        let layer = &self.network.layers[self.layer];
        let (x, y) = (self.values[layer.inputs[0]].clone(), self.values[self.layer + 1].clone());
        match (&layer.kind, dx) {
            (&LayerKind::Conv { weights, bias, .. }, _) => {
                if let Some(bias) = bias.filter(|_| layer.is_trainable) {
                    let (sums, gradient) = (self.sums(), self.gradient_of(bias));
                    self.each(Task::PlaneStats, |s| ([sums], [dy[s]]));
                    self.after_queued(Task::BiasGrad, &[gradient], &[sums]);
                    self.update(bias, &self.persistent.shards[bias][0], gradient);
                }
                self.each_shard(weights, |this, shard| {
                    this.conv_backward(weights, shard, [&x, dy], dx)
                });
            }
            (&LayerKind::BatchNorm { parameters: [scale, shift, ..], .. }, _) => {
                let coefficients = self.coefficients[self.layer];
                if layer.is_trainable {
                    let (sums, gradients) =
                        (self.sums(), [scale, shift].map(|of| self.gradient_of(of)));
                    self.each(Task::BatchNormGradSums, |s| ([sums], [x[s], dy[s], coefficients]));
                    self.after_queued(
                        Task::BatchNormGradParams,
                        &[coefficients, gradients[0], gradients[1]],
                        &[sums],
                    );
                    for (parameter, gradient) in [scale, shift].into_iter().zip(gradients) {
                        self.update(parameter, &self.persistent.shards[parameter][0], gradient);
                    }
                    self.flush();
                }
                dx.inspect(|dx| {
                    self.each(Task::BatchNormGradInput, |s| ([dx[s]], [x[s], dy[s], coefficients]))
                });
            }
            (kind, Some(dx)) => {
                let (reads_input, reads_output) = match kind {
                    LayerKind::PiecewiseLinear(activation) => (
                        !activation.has_gradient_from_output(),
                        activation.has_gradient_from_output(),
                    ),
                    LayerKind::Sigmoid | LayerKind::Tanh => (false, true),
                    LayerKind::Pool { mode: PoolingMode::Max, .. } => (true, true),
                    _ => (false, false),
                };
                let wanted = |is_read: bool, tile: Tile| if is_read { tile } else { NONE };
                self.each(Task::PlanewiseGradInput, |s| {
                    ([dx[s]], [wanted(reads_input, x[s]), wanted(reads_output, y[s]), dy[s]])
                });
            }
            (_, None) => {}
        }
    }

    fn conv_backward(
        &mut self,
        weights: usize,
        shard: &Shard,
        [x, dy]: [&BatchTiles; 2],
        dx: Option<&BatchTiles>,
    ) {
        let (layer, blocks) =
            (self.network.convolution(self.layer, 1).expect("a product"), &shard.blocks);
        if self.network.layers[self.layer].is_trainable {
            let gradient = self.tile(shard.stored);
            self.each(Task::ConvGradWeight(blocks.clone()), |s| ([gradient], [x[s], dy[s]]));
            self.update(weights, shard, gradient);
        }
        let Some(dx) = dx else { return };
        let mut layer_backward = shard.tiles[0];
        if !layer.is_grouped() {
            let outputs = layer.output.channels.min(blocks.end * LANES) - blocks.start * LANES;
            layer_backward =
                self.tile(layer.input.blocks() * outputs * layer.window.taps() * LANES);
            self.before_queued(
                Task::TransposeWeights(blocks.clone()),
                &[layer_backward],
                &[shard.tiles[0]],
            );
        }
        self.each(Task::ConvGradInput(blocks.clone()), |s| ([dx[s]], [dy[s], layer_backward]));
    }

    fn gradient_of(&mut self, vector: usize) -> Tile {
        self.tile(self.network.parameters[vector].outputs)
    }

    fn update(&mut self, parameter: usize, shard: &Shard, gradient: Tile) {
        let [values, first, second] = shard.tiles;
        self.after_queued(
            Task::OptimizerStep(parameter, shard.blocks.clone()),
            &[values, first, second, gradient],
            &[],
        );
    }
}
