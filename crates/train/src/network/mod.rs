//! A model as layers that take each example on its own, and that have gradients.

mod freezing;
mod lower;

use cloister_graph::{DType, Dim, Model, Port};
use cloister_kernels::training::{Block, PiecewiseLinear};
use cloister_kernels::{Convolution, ImageLayout, ImageShape, PoolingMode, Window};

use crate::{Error, Settings};

pub(crate) struct Network {
    /// Of one example. Tensor 0 is the input, and tensor `n + 1` the result of layer `n`. The last
    /// is flat, and has what the loss takes.
    pub shapes: Vec<ImageShape>,
    pub layers: Vec<Layer>,
    pub parameters: Vec<Parameter>,
    /// The softmax is no layer, since the loss takes it in.
    pub ends_in_softmax: bool,
}

pub(crate) struct Layer {
    pub name: String,
    pub kind: Kind,
    pub inputs: Vec<usize>,
    /// Whether it has parameters, and is not frozen.
    pub learns: bool,
}

pub(crate) enum Kind {
    Product {
        weights: usize,
        bias: Option<usize>,
        window: Window,
        groups: usize,
    },
    /// The parameters are the gain, the shift, the running mean and the running variance.
    Normalize {
        parameters: [usize; 4],
        epsilon: f32,
        momentum: f32,
        activation: PiecewiseLinear,
    },
    PiecewiseLinear(PiecewiseLinear),
    Sigmoid,
    Tanh,
    /// A fixed factor and shift for each block of channels.
    Scale(Vec<[Block; 2]>),
    Pool {
        window: Window,
        mode: PoolingMode,
    },
    /// `nth` counts the layers of this kind.
    Dropout {
        ratio: f32,
        nth: u64,
    },
    Sum,
    /// The inputs' elements in turn: a concatenation, or one input in a new shape.
    Join,
}

pub(crate) struct Parameter {
    pub section: usize,
    pub layer: usize,
    pub role: Role,
    pub outputs: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// In panels, with so many for each output. Only these decay.
    Weights(usize),
    /// A bias, a gain or a shift.
    Vector,
    /// It follows the batches, and has no gradient.
    Statistic,
}

impl Network {
    pub fn of(model: &Model, settings: &Settings) -> Result<Self, Error> {
        let ([input], [_]) = (&model.inputs[..], &model.outputs[..]) else {
            return Err(Error::Unfit(
                "only a model with one input and one output can be trained".into(),
            ));
        };
        let shape = batch_shape(model, input)?;
        let mut network = lower::lower(model, &model.resolve_for_training(&[shape])?)?;
        freezing::choose(&mut network, model, settings)?;
        for (layer, shape) in network.layers.iter().zip(&network.shapes[1..]) {
            if matches!(layer.kind, Kind::Normalize { .. })
                && layer.learns
                && settings.batch * shape.pixels() < 2
            {
                return Err(Error::Unfit(format!(
                    "layer {:?} needs a --batch of at least 2",
                    layer.name
                )));
            }
        }
        Ok(network)
    }

    pub fn outputs(&self) -> usize {
        self.shapes[self.layers.len()].channels
    }

    /// The first input and the output of `layer`, for `batch` examples.
    pub fn images(&self, layer: usize, batch: usize) -> [ImageShape; 2] {
        [self.layers[layer].inputs[0], layer + 1]
            .map(|tensor| ImageShape { batch, ..self.shapes[tensor] })
    }

    pub fn convolution(&self, layer: usize, batch: usize) -> Option<Convolution> {
        let Kind::Product { window, groups, .. } = self.layers[layer].kind else { return None };
        let [input, output] = self.images(layer, batch);
        Some(Convolution { input, layout: ImageLayout::Blocked, output, window, groups })
    }
}

/// The model's own batch serves to read its layers. They then take any.
fn batch_shape(model: &Model, input: &Port) -> Result<Vec<usize>, Error> {
    if input.dtype != DType::Float32 || !(2..=4).contains(&input.shape.len()) {
        return Err(Error::Unfit(format!(
            "only a model that takes a batch of float32 rows or images can be trained; this takes {input}"
        )));
    }
    let len = |(axis, dim): (usize, &Dim)| match dim {
        Dim::Fixed(len) => Ok(*len),
        Dim::Named(name) if axis == 0 => Ok(model.bounds.get(name).map_or(2, |&most| most.min(2))),
        Dim::Named(name) => model.bounds.get(name).copied().ok_or_else(|| {
            Error::Unfit(format!("the input's {name:?} has no length; give it with --dim"))
        }),
    };
    input.shape.iter().enumerate().map(len).collect()
}
