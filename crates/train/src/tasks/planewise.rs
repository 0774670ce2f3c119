//! Layers without parameters that process each plane independently: activations, pooling, fixed
//! scaling and dropout.

use cloister_graph::splitmix64;
use cloister_kernels::training::{Block, scale_and_shift};
use cloister_kernels::{ImageShape, LANES, Pooling};

use super::{Pass, plane};
use crate::network::LayerKind;
use crate::program::Action;

impl Pass<'_> {
    pub(super) fn planewise(&mut self, action: &Action, y: &mut [f32], x: &[f32]) {
        let ([input, output], isa, kind) =
            (self.images(action), self.isa, &self.network.layers[action.layer].kind);
        let dropout = self.dropout(action);
        self.each_plane(y, output, |index, out| {
            let x = plane(x, input, index);
            match *kind {
                LayerKind::PiecewiseLinear(activation) => activation.forward(isa, x, out),
                LayerKind::Sigmoid => {
                    each_element(out, [x, x], |x, _| 1.0 / (1.0 + libm::expf(-x)))
                }
                LayerKind::Tanh => each_element(out, [x, x], |x, _| libm::tanhf(x)),
                LayerKind::Scale(ref blocks) => {
                    scale_and_shift(isa, blocks[index % blocks.len()], x, out)
                }
                LayerKind::Pool { window, mode } => {
                    Pooling { input, output, window, mode }.run(
                        isa,
                        x.as_flattened(),
                        out.as_flattened_mut(),
                    );
                }
                LayerKind::Dropout { ratio, nth } => dropout.apply((ratio, nth), index, x, out),
                _ => unreachable!("the layer is not planewise"),
            }
        });
    }

    pub(super) fn planewise_grad_input(
        &mut self,
        action: &Action,
        dx: &mut [f32],
        [x, y, dy]: [&[f32]; 3],
    ) {
        let ([input, output], isa, kind) =
            (self.images(action), self.isa, &self.network.layers[action.layer].kind);
        let dropout = self.dropout(action);
        self.each_plane(dx, input, |index, out| {
            let (x, y, dy) =
                (plane(x, input, index), plane(y, output, index), plane(dy, output, index));
            match *kind {
                LayerKind::PiecewiseLinear(activation) => activation.backward(
                    isa,
                    [if activation.has_gradient_from_output() { y } else { x }, dy],
                    out,
                ),
                LayerKind::Sigmoid => each_element(out, [y, dy], |y, dy| dy * y * (1.0 - y)),
                LayerKind::Tanh => each_element(out, [y, dy], |y, dy| dy * (1.0 - y * y)),
                LayerKind::Scale(ref blocks) => {
                    scale_and_shift(isa, [blocks[index % blocks.len()][0], [0.0; LANES]], dy, out)
                }
                LayerKind::Pool { window, mode } => {
                    Pooling { input, output, window, mode }.backward(isa, [x, y, dy], out)
                }
                LayerKind::Dropout { ratio, nth } => dropout.apply((ratio, nth), index, dy, out),
                _ => unreachable!("the layer is not planewise"),
            }
        });
    }

    fn dropout(&self, action: &Action) -> Dropout {
        let seed = splitmix64(splitmix64(self.settings.seed, 1), self.done);
        Dropout { seed, image: self.images(action)[0], first: action.examples.start }
    }
}

/// Dropout without a stored mask. Both passes derive it from the seed and each element's index in
/// the batch, counted in NCHW order.
struct Dropout {
    seed: u64,
    image: ImageShape,
    /// The index of the micro-batch's first example in the batch.
    first: usize,
}

impl Dropout {
    fn apply(&self, (ratio, nth): (f32, u64), plane: usize, x: &[Block], out: &mut [Block]) {
        let (image, seed) = (self.image, splitmix64(self.seed, nth));
        let (least, factor) = ((ratio * (1 << 24) as f32) as u64, 1.0 / (1.0 - ratio));
        let channel =
            (self.first + plane / image.blocks()) * image.channels + plane % image.blocks() * LANES;
        for (pixel, (to, from)) in out.iter_mut().zip(x).enumerate() {
            let mut place = (channel * image.pixels() + pixel) as u64;
            for (to, from) in to.iter_mut().zip(from) {
                let is_kept = splitmix64(seed, place) >> 40 >= least;
                *to = f32::from_bits((from * factor).to_bits() & u32::from(is_kept).wrapping_neg());
                place = place.wrapping_add(image.pixels() as u64);
            }
        }
    }
}

fn each_element(out: &mut [Block], [a, b]: [&[Block]; 2], function: impl Fn(f32, f32) -> f32) {
    for ((to, &a), &b) in
        out.as_flattened_mut().iter_mut().zip(a.as_flattened()).zip(b.as_flattened())
    {
        *to = function(a, b);
    }
}
