//! A model at fixed input shapes, as primitive operations.

use std::ops::Index;
use std::sync::Arc;

use crate::{Binary, DType, Layout, MAX_RANK, Tensor, Unary};

/// Only [`Model::resolve`](crate::Model::resolve) makes one, so all its shapes agree.
pub struct Graph {
    pub(crate) values: Vec<Value>,
    pub(crate) outputs: Vec<ValueId>,
}

/// A value's position in [`Graph::values`]. Operands come before their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

pub struct Value {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub source: Source,
}

pub enum Source {
    Input(usize),
    Literal(Arc<Tensor>),
    /// Only a convolution's weights are ever in panels.
    Stored {
        section: usize,
        layout: Layout,
    },
    /// Panels as a wider type. Only a product can use them, and it reads the panels instead.
    Widened,
    /// `node` is the position of the model's node that it is a part of.
    Computed {
        op: Op,
        operands: Vec<ValueId>,
        node: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The same elements under another shape.
    Reshape,
    /// The numbers from zero on. It has no operand.
    Count,
    /// Reads its operand from `start` with a stride for each output axis: a transposition, a
    /// slice or a broadcast.
    View {
        start: usize,
        strides: [isize; MAX_RANK],
    },
    Concat {
        axis: usize,
    },
    Cast,
    Unary(Unary),
    /// Broadcasts its operands, as `Select` does.
    Binary(Binary),
    /// A condition, then the values for true and for false.
    Select,
    /// Over the middle axis of `[outer, extent, inner]`, giving `[outer, 1, inner]`.
    Reduce(Reduce),
    /// Over the middle axis of `[outer, extent, inner]`.
    Softmax {
        logarithm: bool,
    },
    /// Rows of `[outer, extent, inner]` by a list of indices, giving `[outer, indices, inner]`.
    Gather,
    /// `[extent, inner]`, then a list of indices and a row for each, which replaces the row at
    /// its index or is combined with it.
    Scatter(Option<Binary>),
    /// Running results along the middle axis of `[outer, extent, inner]`.
    Scan(Binary),
    /// The positions of the first few elements in sorted order, along the middle axis of
    /// `[outer, extent, inner]`. Equal elements keep their order.
    Rank {
        descending: bool,
    },
    /// An image `[batch, channels, height, width]`, weights and perhaps a bias. `axis` is the
    /// weights' axis of outputs, as in [`Layout::Panels`].
    Convolve {
        window: [Slide; 2],
        groups: usize,
        axis: usize,
    },
    /// Like `Convolve`, with no bias, on 8-bit weights less their zero for each output, which
    /// is the third operand. With a fourth, the image's zero, the image holds 8-bit levels too,
    /// and the result is exact in `int32`. All but the weights are `float32`.
    ConvolveLevels {
        window: [Slide; 2],
        groups: usize,
        axis: usize,
    },
    /// TFLite's fixed-point product in `int32`, of a value, a multiplier in units of 2^-31 and a
    /// shift to the left. It broadcasts them, and rounds after multiplying and after shifting.
    Rescale,
    /// `int32` times `float64` scales, of which there is one, or one for each entry of the last
    /// axis. The product is rounded once, with halves away from zero, to `int32`.
    RoundedProduct,
    /// Adds up windows that overlap: `[batch, channels × taps, rows, columns]` gives an image.
    Overlap {
        window: [Slide; 2],
    },
    /// The maximum of each window, or with `average`, its mean (counting the padding or not).
    Pool {
        window: [Slide; 2],
        average: Option<bool>,
    },
    /// `[batch, m, k]` times `[batch, k, n]`.
    MatMul,
    /// Batch normalisation by a gain, a shift, a running mean and a running variance. Only a graph
    /// for training has this and `Dropout`.
    Normalize {
        epsilon: f32,
        momentum: f32,
    },
    Dropout {
        ratio: f32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    Sum,
    Mean,
    Product,
    Max,
    Min,
    /// The position of the greatest element; of equal ones, the first or the last.
    ArgMax {
        last: bool,
    },
    ArgMin {
        last: bool,
    },
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

impl Slide {
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, pads: [0, 0] };
}

impl Graph {
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// For each value that an output depends on: its users, once for each use. Being an output
    /// is the use `None`. Values that nothing needs have no users.
    pub fn users(&self) -> Vec<Vec<Option<ValueId>>> {
        let mut users = vec![Vec::new(); self.values.len()];
        for output in &self.outputs {
            users[output.0].push(None);
        }
        for (id, value) in self.values.iter().enumerate().rev() {
            if !users[id].is_empty() {
                for operand in value.operands() {
                    users[operand.0].push(Some(ValueId(id)));
                }
            }
        }
        users
    }
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

impl Value {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn op(&self) -> Option<&Op> {
        match &self.source {
            Source::Computed { op, .. } => Some(op),
            _ => None,
        }
    }

    pub fn operands(&self) -> &[ValueId] {
        match &self.source {
            Source::Computed { operands, .. } => operands,
            _ => &[],
        }
    }
}
