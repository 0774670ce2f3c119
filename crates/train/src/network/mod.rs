//! The graph of one step for one example, forward and backward, and the weights that it uses.

mod adapters;
mod freezing;
mod inputs;
mod parameters;
mod refusals;
mod support;

use std::collections::HashMap;

use cloister_graph::{DataSet, Graph, Model, Op, Source, Target, ValueId, Window1d};
use cloister_kernels::{Convolution, ImageLayout, ImageShape, LANES, Window, WindowAxis};

pub(crate) use self::adapters::AdaptedLayer;
pub(crate) use self::inputs::{Inputs, TextInput};
pub(crate) use self::parameters::{Parameter, ParameterKind, constants};
use self::refusals::Refusals;
use crate::{Error, Settings};

const MIXES_EXAMPLES: &str = "it does not process each example of the batch independently";
const FIXED_BATCH: &str = "it is trained only in a model whose batch size is dynamic, or 1";
const NO_GRADIENT: &str =
    "it has no gradient in Cloister; freeze the layers before it, or see docs/training.md";

pub(crate) struct Network {
    /// Its first output goes to the loss, and the others are the terms of the weights' gradients.
    pub graph: Graph,
    /// For each value: whether all examples share it, and whether an output depends on it.
    pub is_shared: Vec<bool>,
    pub is_used: Vec<bool>,
    /// The gradient of the first output. The values before it are the forward pass.
    pub seed: ValueId,
    pub inputs: Inputs,
    /// Every stored tensor that the graph uses, whether it is trained or not.
    pub parameters: Vec<Parameter>,
    pub adapters: Vec<AdaptedLayer>,
    /// Whether the model ends in a softmax. The graph lacks that, since it is fused into the loss.
    pub ends_in_softmax: bool,
    by_section: HashMap<usize, usize>,
}

/// The sizes of a product with stored weights, for one example.
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub rows: usize,
    pub depth: usize,
    pub outputs: usize,
}

impl Network {
    pub fn of(model: &Model, set: &DataSet, settings: &Settings) -> Result<Self, Error> {
        let inputs = Inputs::of(model, set)?;
        let (mut graph, ends_in_softmax) = forward_graph(model, &inputs)?;
        let order = parameters::in_order_of_use(&graph);
        graph = graph.fused_for_training()?;
        let mut refusals = Refusals::default();
        support::check(&graph, &mut refusals);
        let mut parameters = parameters::list(&graph, model, &order);
        let choice = freezing::choose(&graph, model, &parameters, settings)?;
        let mut adapters = Vec::new();
        if settings.lora.is_some() {
            (graph, adapters) = adapters::add(graph, (model, settings), &mut parameters, &choice)?;
        } else {
            let chosen = parameters.iter_mut().zip(&choice);
            chosen.for_each(|(parameter, choice)| parameter.is_trainable &= choice.is_chosen);
        }
        let by_section: HashMap<usize, usize> =
            parameters.iter().map(|it| it.section).zip(0..).collect();
        let is_trained =
            |section| by_section.get(&section).is_some_and(|&it| parameters[it].has_gradient());
        for id in graph.lacking_gradients(&is_trained) {
            refusals.add(node(&graph, id), NO_GRADIENT);
        }
        refusals.into_result(model)?;
        let gradients = graph.differentiate(&is_trained)?;
        if gradients.terms.is_empty() {
            return Err(Error::Unfit(
                "nothing is left to train: all layers are frozen, or have no weights".into(),
            ));
        }
        for (section, term) in gradients.terms {
            parameters[by_section[&section]].terms.push(term);
        }
        let network = Self {
            is_shared: graph.shared(),
            is_used: graph.users().iter().map(|users| !users.is_empty()).collect(),
            graph,
            seed: gradients.seed,
            inputs,
            parameters,
            adapters,
            ends_in_softmax,
            by_section,
        };
        network.check(model, set, settings).map(|()| network)
    }

    fn check(&self, model: &Model, set: &DataSet, settings: &Settings) -> Result<(), Error> {
        for id in self.forward() {
            if matches!(self.graph[id].op(), Some(Op::BatchNorm { .. }))
                && self.is_trainable(id)
                && settings.batch * self.image(id).pixels() < 2
            {
                let name = model.nodes[node(&self.graph, id)].label();
                return Err(Error::Unfit(format!("layer {name:?} needs a --batch of at least 2")));
            }
        }
        let head = self.graph.origin(self.output());
        let problem = match (set.target, &self.inputs) {
            _ if self.is_shared[head.0] => "its output does not depend on its input",
            (Target::NextToken, Inputs::Text { len, .. })
                if self.graph[head].op() != Some(&Op::Linear) || self.dense(head).rows != *len =>
            {
                "it does not end in a matrix that gives each token's logits"
            }
            _ => return Ok(()),
        };
        Err(Error::Unfit(format!("the model cannot be trained: {problem}")))
    }

    /// The values of the forward pass that are in use.
    pub fn forward(&self) -> impl Iterator<Item = ValueId> {
        (0..self.seed.0).filter(|&id| self.is_used[id]).map(ValueId)
    }

    /// What goes to the loss.
    pub fn output(&self) -> ValueId {
        self.graph.outputs()[0]
    }

    /// The number of its elements for one example.
    pub fn outputs(&self) -> usize {
        self.graph[self.output()].len()
    }

    pub fn operand(&self, id: ValueId, position: usize) -> ValueId {
        self.graph[id].operands()[position]
    }

    /// The index of the parameter that `x` is, in some shape.
    pub fn parameter(&self, x: ValueId) -> Option<usize> {
        self.by_section.get(&self.graph.section(x)?).copied()
    }

    /// The index of the parameter that is a layer's matrix, table or scale.
    pub fn weights(&self, layer: ValueId) -> Option<usize> {
        self.parameter(
            self.operand(layer, usize::from(self.graph[layer].op() != Some(&Op::Gather))),
        )
    }

    /// Whether the weights of a layer are trained.
    pub fn is_trainable(&self, layer: ValueId) -> bool {
        self.weights(layer).is_some_and(|it| self.parameters[it].is_trainable)
    }

    pub fn table_and_indices(&self, lookup: ValueId) -> [ValueId; 2] {
        let first = usize::from(self.graph[lookup].op() == Some(&Op::Embedding));
        [first, 1 - first].map(|at| self.operand(lookup, at))
    }

    /// Whether `id` sums over the examples of a batch.
    pub fn is_batch_sum(&self, id: ValueId) -> bool {
        self.is_shared[id.0] && self.graph[id].operands().iter().any(|x| !self.is_shared[x.0])
    }

    /// The floats that `x` takes in row-major order, whatever its type.
    pub fn words(&self, x: ValueId) -> usize {
        (self.graph[x].len() * self.graph[x].dtype.size()).div_ceil(4)
    }

    /// The distance in floats from one example's `x` to the next, in row-major order.
    pub fn stride(&self, x: ValueId) -> usize {
        if self.is_shared[x.0] { 0 } else { self.words(x).next_multiple_of(LANES) }
    }

    /// `x` as an image. A layer that works on images has been checked to have such shapes.
    pub fn image(&self, x: ValueId) -> ImageShape {
        image(&self.graph[x].shape).unwrap_or(flat(self.words(x)))
    }

    /// The input and the output of `layer`, for `batch` examples.
    pub fn images(&self, layer: ValueId, batch: usize) -> [ImageShape; 2] {
        [self.operand(layer, 0), layer].map(|x| ImageShape { batch, ..self.image(x) })
    }

    /// `layer` for `batch` examples, if it runs as a convolution and not as a matrix product.
    pub fn convolution(&self, layer: ValueId, batch: usize) -> Option<Convolution> {
        let &Op::Conv { window: axes, groups, .. } = self.graph[layer].op()? else { return None };
        let has_rows = self.graph[layer].shape[0] != 1
            || self.is_shared[layer.0]
            || matches!(self.inputs, Inputs::Text { .. });
        if has_rows && support::is_dense(&self.graph, layer) {
            return None;
        }
        let ([input, output], layout) = (self.images(layer, batch), ImageLayout::Blocked);
        Some(Convolution { input, layout, output, window: window(axes), groups })
    }

    pub fn dense(&self, layer: ValueId) -> Dense {
        let weights = self.weights(layer).expect("its weights are stored");
        let Parameter { outputs, depth, .. } = self.parameters[weights];
        Dense { rows: self.graph[layer].len() / outputs, depth, outputs }
    }
}

/// The model's graph for one example, up to what goes to the loss, and whether a softmax follows.
fn forward_graph(model: &Model, inputs: &Inputs) -> Result<(Graph, bool), Error> {
    let output = match &model.outputs[..] {
        [_] => Some(0),
        several => several.iter().position(|port| port.name == "logits"),
    };
    let output = output.ok_or_else(|| {
        Error::Unfit("only a model with one output, or one named \"logits\", can be trained".into())
    })?;
    let resolve = |batch: usize| {
        let mut graph = model.resolve_for_training(&inputs.shapes(model, batch))?;
        graph.keep_output(graph.outputs()[output]);
        Ok::<_, Error>(graph)
    };
    let refuse = |nodes: Vec<usize>, problem| {
        let mut refusals = Refusals::default();
        nodes.into_iter().for_each(|node| refusals.add(node, problem));
        refusals.into_result(model)
    };
    let fixed = inputs::fixed_batch(model);
    let batch = fixed.unwrap_or(2).max(1);
    let mut graph = match (resolve(batch).map(|graph| graph.of_one_example(batch)), fixed) {
        (Ok(Ok(graph)), _) => graph,
        (Err(error), Some(_)) => return Err(error),
        (Ok(Err(nodes)), Some(2..)) => {
            return Err(refuse(nodes, FIXED_BATCH).expect_err("it has nodes"));
        }
        _ => {
            if let (None, Ok(two), Ok(four)) = (fixed, resolve(2), resolve(4)) {
                refuse(two.mixing_nodes(&four), MIXES_EXAMPLES)?;
            }
            resolve(1)?
        }
    };
    let last = graph.origin(graph.outputs()[0]);
    let ends_in_softmax = matches!(graph[last].op(), Some(Op::Softmax { .. }));
    if ends_in_softmax {
        if !matches!(graph[last].shape[..], [1, _, 1]) {
            refuse(vec![node(&graph, last)], "a final softmax must be over all outputs")?;
        }
        graph.keep_output(graph[last].operands()[0]);
    }
    Ok((graph, ends_in_softmax))
}

fn node(graph: &Graph, id: ValueId) -> usize {
    match graph[id].source {
        Source::Computed { node, .. } => node,
        _ => unreachable!("the value is computed"),
    }
}

/// Row-major order is the blocked layout of an image with one pixel.
pub(crate) fn flat(channels: usize) -> ImageShape {
    ImageShape { batch: 1, channels, height: 1, width: 1 }
}

pub(crate) fn image(shape: &[usize]) -> Option<ImageShape> {
    let (channels, height, width) = match *shape {
        [1] => (1, 1, 1),
        [1, channels] => (channels, 1, 1),
        [1, channels, width] => (channels, 1, width),
        [1, channels, height, width] => (channels, height, width),
        _ => return None,
    };
    Some(ImageShape { batch: 1, channels, height, width })
}

pub(crate) fn window([_, rows, columns]: [Window1d; 3]) -> Window {
    let axis = |Window1d { size, stride, dilation, pads }| WindowAxis {
        size,
        stride,
        dilation,
        pad_before: pads[0],
        pad_after: pads[1],
    };
    Window { rows: axis(rows), columns: axis(columns), volume: None }
}
