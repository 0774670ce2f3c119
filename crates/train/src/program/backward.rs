//! The actions that carry gradients back. Each parameter is updated as soon as its gradient is
//! whole, so few gradients exist at once.

use cloister_kernels::{LANES, PoolingMode};

use super::{Builder, NONE, Piece, Slabs, Task, Tile};
use crate::network::Kind;

impl Builder<'_> {
    pub(super) fn backward(&mut self, last: Slabs) {
        let layers = &self.network.layers;
        // Whether a layer that learns comes before each tensor.
        let mut matters = vec![false];
        for layer in layers {
            matters.push(layer.learns || layer.inputs.iter().any(|&input| matters[input]));
        }
        let mut gradients: Vec<Option<Slabs>> = vec![None; layers.len()];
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
                if !matters[input] {
                    self.back(&dy, None);
                    continue;
                }
                let earlier = gradients[input].take();
                // Both terms of a sum share its gradient, until more is added to one.
                if matches!(layer.kind, Kind::Sum) && earlier.is_none() {
                    gradients[input] = Some(dy.clone());
                    continue;
                }
                let dx = self.tensor(input);
                match layer.kind {
                    Kind::Sum => self.copy(whole, &dx, &dy),
                    Kind::Join => self.copy(part.reversed(), &dx, &dy),
                    _ => self.back(&dy, Some(&dx)),
                }
                if let Some(earlier) = earlier {
                    self.copy(self.span(input, (input, 0), true), &dx, &earlier);
                }
                gradients[input] = Some(dx);
            }
        }
    }

    /// For a layer with one input, whose gradient may not be needed.
    fn back(&mut self, dy: &Slabs, dx: Option<&Slabs>) {
        let layer = &self.network.layers[self.layer];
        let (x, y) = (self.values[layer.inputs[0]].clone(), self.values[self.layer + 1].clone());
        match (&layer.kind, dx) {
            (&Kind::Product { weights, bias, .. }, _) => {
                if let Some(bias) = bias.filter(|_| layer.learns) {
                    let (moments, gradient) = (self.moments(), self.gradient_of(bias));
                    self.each(Task::Measure, |s| ([moments], [dy[s]]));
                    self.afterwards(Task::Total, &[gradient], &[moments]);
                    self.update(bias, &self.kept.pieces[bias][0], gradient);
                }
                self.each_piece(weights, |this, piece| this.product(weights, piece, [&x, dy], dx));
            }
            (&Kind::Normalize { parameters: [gain, shift, ..], .. }, _) => {
                let norms = self.norms[self.layer];
                if layer.learns {
                    let (moments, gradients) =
                        (self.moments(), [gain, shift].map(|of| self.gradient_of(of)));
                    self.each(Task::Tally, |s| ([moments], [x[s], dy[s], norms]));
                    self.afterwards(Task::Share, &[norms, gradients[0], gradients[1]], &[moments]);
                    for (parameter, gradient) in [gain, shift].into_iter().zip(gradients) {
                        self.update(parameter, &self.kept.pieces[parameter][0], gradient);
                    }
                    self.flush();
                }
                dx.inspect(|dx| {
                    self.each(Task::NormalizeBack, |s| ([dx[s]], [x[s], dy[s], norms]))
                });
            }
            (kind, Some(dx)) => {
                let (reads_input, reads_output) = match kind {
                    Kind::PiecewiseLinear(activation) => (
                        !activation.has_gradient_from_output(),
                        activation.has_gradient_from_output(),
                    ),
                    Kind::Sigmoid | Kind::Tanh => (false, true),
                    Kind::Pool { mode: PoolingMode::Max, .. } => (true, true),
                    _ => (false, false),
                };
                let wanted = |is_read: bool, tile: Tile| if is_read { tile } else { NONE };
                self.each(Task::MapBack, |s| {
                    ([dx[s]], [wanted(reads_input, x[s]), wanted(reads_output, y[s]), dy[s]])
                });
            }
            (_, None) => {}
        }
    }

    fn product(&mut self, weights: usize, piece: &Piece, [x, dy]: [&Slabs; 2], dx: Option<&Slabs>) {
        let (layer, blocks) =
            (self.network.convolution(self.layer, 1).expect("a product"), &piece.blocks);
        if self.network.layers[self.layer].learns {
            let gradient = self.tile(piece.stored);
            self.each(Task::Gradient(blocks.clone()), |s| ([gradient], [x[s], dy[s]]));
            self.update(weights, piece, gradient);
        }
        let Some(dx) = dx else { return };
        let mut back = piece.tiles[0];
        if !layer.is_grouped() {
            let outputs = layer.output.channels.min(blocks.end * LANES) - blocks.start * LANES;
            back = self.tile(layer.input.blocks() * outputs * layer.window.taps() * LANES);
            self.now(Task::Transpose(blocks.clone()), &[back], &[piece.tiles[0]]);
        }
        self.each(Task::MultiplyBack(blocks.clone()), |s| ([dx[s]], [dy[s], back]));
    }

    fn gradient_of(&mut self, vector: usize) -> Tile {
        self.tile(self.network.parameters[vector].outputs)
    }

    fn update(&mut self, parameter: usize, piece: &Piece, gradient: Tile) {
        let [values, first, second] = piece.tiles;
        self.afterwards(
            Task::Update(parameter, piece.blocks.clone()),
            &[values, first, second, gradient],
            &[],
        );
    }
}
