//! Lowers a graph's primitive operators to layers. The graph may be hostile, so every shape is
//! checked here.

use std::collections::HashSet;

use cloister_graph::{
    Binary, DType, Graph, Layout, Model, Op, Reduce, Source, Unary, ValueId, Window1d,
    broadcast_strides,
};
use cloister_kernels::training::PiecewiseLinear;
use cloister_kernels::{ImageLayout, ImageShape, LANES, PoolingMode, Window, WindowAxis};

use super::refusals::Refusals;
use super::{Layer, LayerKind, Network, Parameter, ParameterKind};
use crate::Error;

/// The most floats in one example's tensor, including padding. It keeps the kernels' offsets within
/// 32 bits.
const MAX_LEN: usize = 1 << 28;
const UNSUPPORTED: &str =
    "it has no gradient in Cloister; docs/training.md lists the layers that do";
const MIXES_EXAMPLES: &str = "it does not process each example of the batch independently";

type Lowered<T = usize> = Result<T, &'static str>;

struct Lowering<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Option<ValueId>>>,
    batch: usize,
    /// For each value that depends on the input, the tensor that holds its elements, possibly in
    /// another shape.
    tensors: Vec<Option<usize>>,
    sections: HashSet<usize>,
    dropouts: u64,
    name: &'a str,
    network: Network,
}

pub(super) fn lower(model: &Model, graph: &Graph) -> Result<Network, Error> {
    let network = Network {
        shapes: Vec::new(),
        layers: Vec::new(),
        parameters: Vec::new(),
        ends_in_softmax: false,
    };
    let (input, output) = (ValueId(0), graph.outputs()[0]);
    let mut this = Lowering {
        graph,
        users: graph.users(),
        batch: graph[input].shape[0],
        tensors: vec![None; graph.values().len()],
        sections: HashSet::new(),
        dropouts: 0,
        name: "",
        network,
    };
    let whole = |problem| Error::Unfit(format!("the model cannot be trained: {problem}"));
    let shape = this.image(input).map_err(whole)?;
    this.network.shapes.push(shape);
    this.tensors[0] = Some(0);
    let mut refusals = Refusals::default();
    for (id, value) in graph.values().iter().enumerate() {
        let Source::Computed { op, operands, node } = &value.source else { continue };
        if this.users[id].is_empty() || operands.iter().all(|x| this.tensors[x.0].is_none()) {
            continue;
        }
        this.name = model.nodes[*node].label();
        let tensor = this.value(ValueId(id), op, operands).unwrap_or_else(|problem| {
            refusals.add(model, *node, problem);
            // A stand-in, so that later nodes are checked too.
            let shape = this.image(ValueId(id)).unwrap_or(flat(1));
            this.add(LayerKind::Concat, &[], shape)
        });
        this.tensors[id] = Some(tensor);
    }
    refusals.into_result()?;
    let flat =
        this.image(output).map(|image| flat(image.channels * image.pixels())).map_err(whole)?;
    this.shaped(output, flat).map_err(whole)?;
    Ok(this.network)
}

fn flat(channels: usize) -> ImageShape {
    ImageShape { batch: 1, channels, height: 1, width: 1 }
}

fn window([_, rows, columns]: [Window1d; 3]) -> Window {
    let axis = |Window1d { size, stride, dilation, pads }| WindowAxis {
        size,
        stride,
        dilation,
        pad_before: pads[0],
        pad_after: pads[1],
    };
    Window { rows: axis(rows), columns: axis(columns), volume: None }
}

impl Lowering<'_> {
    fn value(&mut self, id: ValueId, op: &Op, operands: &[ValueId]) -> Lowered {
        let (graph, x) = (self.graph, operands[0]);
        if graph[id].dtype != DType::Float32 {
            return Err("only float32 is trained");
        }
        match *op {
            Op::Reshape => self.tensor(x),
            Op::Conv { window: slides, groups, axis } => {
                let (input, shape) = (self.as_image(x)?, self.image(id)?);
                let depth = graph[operands[1]].len() / shape.channels;
                let weights = self.parameter(
                    operands[1],
                    (ParameterKind::Weights(depth), shape.channels),
                    Layout::Panels(axis),
                    None,
                )?;
                let bias = operands
                    .get(2)
                    .map(|&bias| self.vector(bias, ParameterKind::Vector, shape))
                    .transpose()?;
                Ok(self.add(
                    LayerKind::Conv { weights, bias, window: window(slides), groups },
                    &[input],
                    shape,
                ))
            }
            Op::BatchNorm { epsilon, momentum } => {
                let (input, shape, mut parameters) = (self.as_image(x)?, self.image(id)?, [0; 4]);
                for (at, parameter) in parameters.iter_mut().enumerate() {
                    *parameter = self.vector(
                        operands[1 + at],
                        if at < 2 { ParameterKind::Vector } else { ParameterKind::RunningStat },
                        shape,
                    )?;
                }
                Ok(self.add(
                    LayerKind::BatchNorm {
                        parameters,
                        epsilon,
                        momentum,
                        activation: PiecewiseLinear::IDENTITY,
                    },
                    &[input],
                    shape,
                ))
            }
            Op::Unary(Unary::LeakyRelu { alpha }) => {
                self.piecewise_linear(x, PiecewiseLinear::leaky_relu(alpha))
            }
            Op::Unary(Unary::Clamp { min, max }) if min.is_finite() && min < max => {
                self.piecewise_linear(x, PiecewiseLinear::clamp(min, max))
            }
            Op::Unary(Unary::Sigmoid) => self.map(x, LayerKind::Sigmoid),
            Op::Unary(Unary::Tanh) => self.map(x, LayerKind::Tanh),
            Op::Dropout { ratio } => {
                self.dropouts += 1;
                self.map(x, LayerKind::Dropout { ratio, nth: self.dropouts - 1 })
            }
            Op::Pool { window: slides, average } => {
                let mode = average.map_or(PoolingMode::Max, |count_padding| PoolingMode::Average {
                    count_padding,
                });
                let (input, shape) = (self.as_image(x)?, self.image(id)?);
                Ok(self.add(LayerKind::Pool { window: window(slides), mode }, &[input], shape))
            }
            Op::Reduce(reduce @ (Reduce::Mean | Reduce::Max)) => self.global_pool(x, reduce),
            Op::Concat { axis: 1 } => {
                let parts = operands
                    .iter()
                    .map(|&part| self.as_image(part))
                    .collect::<Lowered<Vec<_>>>()?;
                Ok(self.add(LayerKind::Concat, &parts, self.image(id)?))
            }
            Op::Binary(function) => self.combine(id, function, [x, operands[1]]),
            Op::Softmax { .. }
                if self.is_last(id)
                    && matches!(graph[x].shape[..], [rows, _, 1] if rows == self.batch) =>
            {
                self.network.ends_in_softmax = true;
                self.tensor(x)
            }
            Op::Softmax { .. } => Err("a softmax must be the last layer, and over all outputs"),
            _ => Err(UNSUPPORTED),
        }
    }

    fn piecewise_linear(&mut self, x: ValueId, new: PiecewiseLinear) -> Lowered {
        match self.sole_source(x).map(|layer| &mut self.network.layers[layer].kind) {
            Some(LayerKind::BatchNorm { activation, .. })
                if *activation == PiecewiseLinear::IDENTITY =>
            {
                *activation = new;
                self.tensor(x)
            }
            _ => self.map(x, LayerKind::PiecewiseLinear(new)),
        }
    }

    fn map(&mut self, x: ValueId, kind: LayerKind) -> Lowered {
        let input = self.tensor(x)?;
        Ok(self.add(kind, &[input], self.network.shapes[input]))
    }

    fn global_pool(&mut self, x: ValueId, reduce: Reduce) -> Lowered {
        let input = self.tensor(x)?;
        let shape = self.network.shapes[input];
        if self.is_stand_in(x) {
            return Ok(input);
        } else if self.graph[x].shape != [self.batch * shape.channels, shape.pixels(), 1] {
            return Err("only a mean or a maximum over all pixels is trained");
        }
        let window =
            window([1, shape.height, shape.width].map(|size| Window1d { size, ..Window1d::POINT }));
        let mode = if reduce == Reduce::Max {
            PoolingMode::Max
        } else {
            PoolingMode::Average { count_padding: false }
        };
        Ok(self.add(LayerKind::Pool { window, mode }, &[input], flat(shape.channels)))
    }

    /// Lowers a binary operator: a residual connection, a bias, or a fixed scale or shift.
    fn combine(&mut self, id: ValueId, function: Binary, [a, b]: [ValueId; 2]) -> Lowered {
        let (graph, shape) = (self.graph, self.image(id)?);
        let is_whole = |x: ValueId| graph[x].shape == graph[id].shape;
        let (x, other) = match (function, self.tensors[a.0], self.tensors[b.0]) {
            (Binary::Add, Some(_), Some(_)) if is_whole(a) && is_whole(b) => {
                let terms = [self.as_image(a)?, self.as_image(b)?];
                return Ok(self.add(LayerKind::Add, &terms, shape));
            }
            (_, Some(_), None) if is_whole(a) => (a, b),
            (Binary::Add | Binary::Mul, None, Some(_)) if is_whole(b) => (b, a),
            _ => return Err(UNSUPPORTED),
        };
        let len = graph[other].len();
        let strides = broadcast_strides(&graph[other].shape, graph[id].shape.len());
        if len != 1 && (len != shape.channels || strides[1] != 1) {
            return Err("its constant must have one value, or one for each channel");
        }
        let input = self.as_image(x)?;
        if let Source::Literal(constant) = &graph[other].source {
            let mut blocks = vec![[[0.0; LANES]; 2]; shape.blocks()];
            for channel in 0..shape.channels {
                let (value, [factor, shift]) = (
                    constant.view().get(channel % len).real() as f32,
                    &mut blocks[channel / LANES],
                );
                (factor[channel % LANES], shift[channel % LANES]) = match function {
                    Binary::Add => (1.0, value),
                    Binary::Sub => (1.0, -value),
                    Binary::Mul => (value, 0.0),
                    Binary::Div => (value.recip(), 0.0),
                    _ => return Err(UNSUPPORTED),
                };
            }
            return Ok(self.add(LayerKind::Scale(blocks), &[input], shape));
        }
        if function == Binary::Add && self.is_stand_in(x) {
            return Ok(input);
        }
        let layer = self
            .sole_source(x)
            .filter(|layer| function == Binary::Add && layer + 1 == input)
            .ok_or(UNSUPPORTED)?;
        let new = self.parameter(
            other,
            (ParameterKind::Vector, shape.channels),
            Layout::Plain,
            Some(layer),
        )?;
        let LayerKind::Conv { bias: bias @ None, .. } = &mut self.network.layers[layer].kind else {
            return Err(UNSUPPORTED);
        };
        *bias = Some(new);
        Ok(input)
    }

    fn vector(&mut self, x: ValueId, kind: ParameterKind, shape: ImageShape) -> Lowered {
        self.parameter(x, (kind, shape.channels), Layout::Plain, None)
    }

    /// Registers `x` as a parameter of `layer`, or by default of the layer that is added next.
    fn parameter(
        &mut self,
        x: ValueId,
        (kind, outputs): (ParameterKind, usize),
        wanted: Layout,
        layer: Option<usize>,
    ) -> Lowered {
        let x = self.before_reshapes(x).last().unwrap_or(x);
        let value = &self.graph[x];
        let section = match value.source {
            Source::Stored { section, layout }
                if layout == wanted && value.dtype == DType::Float32 =>
            {
                section
            }
            _ => {
                return Err(
                    "its weights must be stored as plain float32, not computed or quantized",
                );
            }
        };
        if wanted == Layout::Plain && value.len() != outputs {
            return Err("it needs one value for each channel");
        }
        if !self.sections.insert(section) {
            return Err("it shares its weights with another layer");
        }
        let layer = layer.unwrap_or(self.network.layers.len());
        self.network.parameters.push(Parameter { section, layer, kind, outputs });
        Ok(self.network.parameters.len() - 1)
    }

    fn add(&mut self, kind: LayerKind, inputs: &[usize], shape: ImageShape) -> usize {
        self.network.layers.push(Layer {
            name: self.name.into(),
            kind,
            inputs: inputs.into(),
            is_trainable: false,
        });
        self.network.shapes.push(shape);
        self.network.layers.len()
    }

    fn tensor(&self, x: ValueId) -> Lowered {
        self.tensors[x.0].ok_or(UNSUPPORTED)
    }

    fn as_image(&mut self, x: ValueId) -> Lowered {
        self.shaped(x, self.image(x)?)
    }

    /// The tensor of `x` in this shape. Adds a reshaping layer if necessary.
    fn shaped(&mut self, x: ValueId, shape: ImageShape) -> Lowered {
        let tensor = self.tensor(x)?;
        Ok(if self.network.shapes[tensor] == shape {
            tensor
        } else {
            self.add(LayerKind::Concat, &[tensor], shape)
        })
    }

    fn image(&self, x: ValueId) -> Lowered<ImageShape> {
        let (batch, channels, height, width) = match self.graph[x].shape[..] {
            [batch] => (batch, 1, 1, 1),
            [batch, channels] => (batch, channels, 1, 1),
            [batch, channels, width] => (batch, channels, 1, width),
            [batch, channels, height, width] => (batch, channels, height, width),
            _ => return Err(MIXES_EXAMPLES),
        };
        let image = ImageShape { batch: 1, channels, height, width };
        if batch != self.batch || self.graph[x].is_empty() {
            Err(MIXES_EXAMPLES)
        } else if image.len(ImageLayout::Blocked) > MAX_LEN {
            Err("one example's tensor takes over 1 GiB")
        } else {
            Ok(image)
        }
    }

    /// `x`, followed by each earlier value of which it is only a reshape.
    fn before_reshapes(&self, x: ValueId) -> impl Iterator<Item = ValueId> {
        let earlier = |&x: &ValueId| {
            (self.graph[x].op() == Some(&Op::Reshape)).then(|| self.graph[x].operands()[0])
        };
        std::iter::successors(Some(x), earlier)
    }

    /// The layer that produces `x`, if nothing else uses that layer's output.
    fn sole_source(&self, x: ValueId) -> Option<usize> {
        let is_sole = self.before_reshapes(x).all(|value| self.users[value.0].len() == 1);
        self.tensors[x.0]?.checked_sub(1).filter(|_| is_sole)
    }

    /// Whether `x` comes from a node that was refused.
    fn is_stand_in(&self, x: ValueId) -> bool {
        let layer = self.tensors[x.0].and_then(|tensor| tensor.checked_sub(1));
        layer.is_some_and(|layer| self.network.layers[layer].inputs.is_empty())
    }

    fn is_last(&self, id: ValueId) -> bool {
        self.before_reshapes(self.graph.outputs()[0]).any(|value| value == id)
    }
}
