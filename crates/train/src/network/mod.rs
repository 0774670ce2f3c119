//! A model as a list of differentiable layers, whose shapes do not depend on the batch size.

mod freezing;
mod lower;
mod refusals;

use cloister_graph::{DType, Dim, Model, Port};
use cloister_kernels::training::{Block, PiecewiseLinear};
use cloister_kernels::{Convolution, ImageLayout, ImageShape, PoolingMode, Window};

use crate::{Error, Settings};

pub(crate) struct Network {
    /// Each tensor's shape for one example. Tensor 0 is the input, and tensor `n + 1` is the output
    /// of layer `n`. The last tensor is flat, and goes to the loss.
    pub shapes: Vec<ImageShape>,
    pub layers: Vec<Layer>,
    pub parameters: Vec<Parameter>,
    /// Whether the model ends in a softmax. That is not a layer, since it is fused into the loss.
    pub ends_in_softmax: bool,
}

pub(crate) struct Layer {
    pub name: String,
    pub kind: LayerKind,
    pub inputs: Vec<usize>,
    /// Whether the layer has parameters and is not frozen.
    pub is_trainable: bool,
}

pub(crate) enum LayerKind {
    /// A convolution or a dense layer. `weights` and `bias` are indices of parameters.
    Conv {
        weights: usize,
        bias: Option<usize>,
        window: Window,
        groups: usize,
    },
    /// Batch normalisation with a fused activation. The parameters are the scale, the shift, the
    /// running mean and the running variance.
    BatchNorm {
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
    /// `nth` numbers the dropout layers, so that each has its own mask.
    Dropout {
        ratio: f32,
        nth: u64,
    },
    /// An elementwise sum, as in a residual connection.
    Add,
    /// A concatenation along the channels. With one input, it is a reshape.
    Concat,
}

pub(crate) struct Parameter {
    /// The section of the sealed model that stores it.
    pub section: usize,
    pub layer: usize,
    pub kind: ParameterKind,
    pub outputs: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParameterKind {
    /// Weights in panels, with this many for each output channel. Only these get weight decay.
    Weights(usize),
    /// A bias, or a batch normalisation's scale or shift.
    Vector,
    /// A running mean or variance, which has no gradient.
    RunningStat,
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
            if matches!(layer.kind, LayerKind::BatchNorm { .. })
                && layer.is_trainable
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
        let LayerKind::Conv { window, groups, .. } = self.layers[layer].kind else { return None };
        let [input, output] = self.images(layer, batch);
        Some(Convolution { input, layout: ImageLayout::Blocked, output, window, groups })
    }
}

/// The input shape with which the graph is resolved. Its batch size is only for reading the layers,
/// which then accept any.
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
