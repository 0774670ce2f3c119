//! A model at fixed input shapes, as primitive operations.

use std::ops::Index;
use std::sync::Arc;

use crate::{Binary, DType, Layout, MAX_RANK, Tensor, Unary};

/// Primitive operations with known shapes. Only [`Model::resolve`](crate::Model::resolve) and its
/// variants make one, so all its shapes agree.
pub struct Graph {
    pub(crate) values: Vec<Value>,
    pub(crate) outputs: Vec<ValueId>,
}

/// A value's position in [`Graph::values`]. Operands come before their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

/// A tensor in a [`Graph`].
pub struct Value {
    /// The element type.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// Where its elements come from.
    pub source: Source,
}

/// Where the elements of a [`Value`] come from.
pub enum Source {
    /// The model's input at this position.
    Input(usize),
    /// A small constant that is held in memory.
    Literal(Arc<Tensor>),
    /// A weight in the sealed file.
    Stored {
        /// The index of its section.
        section: usize,
        /// How it is stored. Only the weights of a product or an embedding are ever packed.
        layout: Layout,
    },
    /// Packed weights that were cast or dequantized. The value is never computed: only a matrix
    /// product or a convolution can use it, and reads the packed original instead.
    Widened,
    /// The result of an operation.
    Computed {
        /// The primitive that computes it.
        op: Op,
        /// The inputs of `op`, in order.
        operands: Vec<ValueId>,
        /// The position of the model's node that this was lowered from, for error messages.
        node: usize,
    },
}

/// A primitive operation. Every ONNX operator is lowered to these.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The same elements under another shape.
    Reshape,
    /// The integers 0, 1, 2 and so on. It has no operand.
    Iota,
    /// A strided copy of its operand: a transposition, a slice or a broadcast.
    View {
        /// The offset of the first element that is read.
        start: usize,
        /// The step in the operand for each axis of the output, in elements.
        strides: [isize; MAX_RANK],
    },
    /// Joins its operands.
    Concat {
        /// The axis along which they are joined.
        axis: usize,
    },
    /// Converts each element to the type of the result.
    Cast,
    /// Splits each byte into two `float32` numbers from 0 to 15, which doubles the last axis.
    Nibbles {
        /// Whether the upper four bits come first.
        high_first: bool,
    },
    /// Applies a function to each element.
    Unary(Unary),
    /// Applies a function to the elements of two operands, which broadcast.
    Binary(Binary),
    /// NumPy's `where`: the operands are a condition, the value if true and the value if false.
    Select,
    /// Copies its first operand, and is a [`Fault::Branch`](crate::Fault::Branch) unless the
    /// second, a scalar, is true.
    Require,
    /// Reduces the middle axis of `[outer, extent, inner]`, giving `[outer, 1, inner]`.
    Reduce(Reduce),
    /// A softmax over the middle axis of `[outer, extent, inner]`.
    Softmax {
        /// Whether it is a log-softmax.
        logarithm: bool,
    },
    /// Picks rows of `[outer, extent, inner]` by a list of indices, giving
    /// `[outer, indices, inner]`.
    Gather,
    /// Updates rows of `[extent, inner]`. The other operands are a list of indices and a row for
    /// each, which replaces the row at its index, or is combined with it by the function.
    Scatter(Option<Binary>),
    /// For each row of `[rows, features]`, the `float64` sums of the leaves that it reaches in an
    /// ensemble of decision trees. The second operand is their stored table `[pages, records, 4]`.
    Trees,
    /// Turns `[rows, pairs]`, the probability of the first class in each pair of classes, into
    /// `[rows, classes]`, as support vector machines do.
    CouplePairs,
    /// A cumulative sum or product along the middle axis of `[outer, extent, inner]`.
    Scan(Binary),
    /// The indices of the first elements in sorted order along the middle axis of
    /// `[outer, extent, inner]`. The result's shape says how many. The sort is stable.
    ArgSort {
        /// Whether the greatest element comes first.
        descending: bool,
    },
    /// A convolution. The operands are an image `[batch, channels, height, width]` or a volume
    /// `[batch, channels, depth, height, width]`, weights and an optional bias. An image's window is
    /// a point along the depth. A dense layer is a convolution of images with one pixel.
    Conv {
        /// The kernel's geometry along the depth, the height and the width.
        window: [Window1d; 3],
        /// The number of groups that the channels are split into.
        groups: usize,
        /// The weights' axis of output channels, as in [`Layout::Panels`].
        axis: usize,
    },
    /// A convolution with 8-bit weights and no bias. The third operand has the weights' zero point
    /// for each output channel. If there is a fourth, it is the zero point of an image that is
    /// quantized too, and the result is exact in `int32`. All operands but the weights are held as
    /// `float32`.
    QuantizedConv {
        /// The kernel's geometry along the depth, the height and the width.
        window: [Window1d; 3],
        /// The number of groups that the channels are split into.
        groups: usize,
        /// The weights' axis of output channels, as in [`Layout::Panels`].
        axis: usize,
        /// Whether a quantized image has the values of `int8`, and not of `uint8`.
        is_signed: bool,
    },
    /// TFLite's fixed-point product in `int32`, of a value, a multiplier in units of 2^-31 and a
    /// shift to the left. It broadcasts them, and rounds after multiplying and after shifting.
    Rescale,
    /// `int32` times `float64` scales, of which there is one, or one for each entry of the last
    /// axis. The product is rounded once, with halves away from zero, to `int32`.
    RoundedProduct,
    /// The inverse of im2col: sums overlapping windows `[batch, channels × taps, rows, columns]`
    /// into an image. It is the second half of a transposed convolution.
    Col2Im {
        /// The geometry of the windows on the result, along the depth, the height and the width.
        window: [Window1d; 3],
    },
    /// Max pooling or average pooling.
    Pool {
        /// The window's geometry along the depth, the height and the width.
        window: [Window1d; 3],
        /// `None` for the maximum. For the mean, whether the padding counts in the divisor.
        average: Option<bool>,
    },
    /// `[batch, m, k]` times `[batch, k, n]`.
    MatMul,
    /// The last axis of the first operand times a matrix `[outputs, depth]` in
    /// [`Layout::Blocks`]. With quantized weights, each 32 inputs are rounded to 8 bits and a scale.
    Linear,
    /// Picks rows by the first operand's indices from a matrix in [`Layout::Blocks`].
    Embedding,
    /// Self-attention in which a token sees itself and the tokens before it. The operands are the
    /// queries, the keys and the values, each `[batch, length, heads × size]`, and the cosines and
    /// the sines of the rotary embedding, each `[batch, length, size / 2]`. Keys and values are
    /// rounded to 16 bits, as the cache holds them.
    CausalAttention(CausalAttention),
    /// One direction of an LSTM, a GRU or an RNN, in `float32`. The operands are:
    ///
    /// 1. the inputs' products with their biases, `[steps, batch, gates × hidden]`;
    /// 2. the recurrent weights `[gates × hidden, hidden]`;
    /// 3. the initial states `[states, batch, hidden]`;
    /// 4. a list with an LSTM's peepholes, or the bias that a GRU adds before its reset gate, or
    ///    nothing;
    /// 5. optionally, a mask `[steps, batch]`. Where it is false, the state is kept and the output
    ///    is zero.
    ///
    /// The result `[steps + states, batch, hidden]` has each step's output, then the last states.
    Recurrent(Box<crate::Recurrent>),
    /// Batch normalisation. The operands are the input, a scale, a shift, a running mean and a
    /// running variance. Only a graph for training has this.
    BatchNorm {
        /// Added to the variance before its square root is taken.
        epsilon: f32,
        /// The weight of the old value when the running statistics are updated.
        momentum: f32,
        /// A function that is applied to the result.
        activation: Option<Unary>,
    },
    /// Zeroes random elements. Only a graph for training has this.
    Dropout {
        /// The probability that an element is dropped.
        ratio: f32,
    },
    /// The gradient of one operand of an earlier value, shaped and laid out like that operand. Its
    /// own operands are that value's gradient, and then those of the forward pass that it needs.
    ///
    /// For [`Op::CausalAttention`], it has all three gradients, as `[batch, key heads, parts, length,
    /// size]`. The parts are the query heads that share the key head, the keys and the values.
    Gradient {
        /// The value of the forward pass.
        of: ValueId,
        /// The position among that value's operands.
        operand: usize,
        /// Whether it is the sum over the examples of a batch.
        is_summed: bool,
    },
    /// Sums its operand over the examples of a batch. Only a graph for training has this.
    BatchSum,
}

impl Op {
    /// The most classes of [`Op::CouplePairs`].
    pub const MAX_COUPLED_CLASSES: usize = 256;
}

/// The settings of [`Op::CausalAttention`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CausalAttention {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, each of which serves a group of query heads.
    pub kv_heads: usize,
    /// The factor for the scores.
    pub scale: f32,
    /// With a sliding window, how many tokens each sees, itself included.
    pub window: Option<usize>,
    /// Whether the rotary embedding pairs neighbours in a head, and not its two halves.
    pub interleaved: bool,
}

impl CausalAttention {
    /// The most values in a head.
    pub const MAX_HEAD_DIM: usize = 512;
}

/// How [`Op::Reduce`] combines the elements along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    /// Adds them.
    Sum,
    /// Takes their arithmetic mean.
    Mean,
    /// Multiplies them.
    Product,
    /// Takes the greatest.
    Max,
    /// Takes the least.
    Min,
    /// Takes the index of the greatest.
    ArgMax {
        /// Whether a tie goes to the last index instead of the first.
        last: bool,
    },
    /// Takes the index of the least.
    ArgMin {
        /// Whether a tie goes to the last index instead of the first.
        last: bool,
    },
}

/// The geometry of a sliding window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window1d {
    /// The number of taps, which is the kernel's length.
    pub size: usize,
    /// The distance between neighbouring windows.
    pub stride: usize,
    /// The distance between neighbouring taps.
    pub dilation: usize,
    /// The padding before and after the input.
    pub pads: [usize; 2],
}

impl Window1d {
    /// A window of one element, as in a 1×1 convolution.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, pads: [0, 0] };

    /// The taps of a window along all its axes together.
    pub fn tap_count(window: [Self; 3]) -> usize {
        window.iter().map(|axis| axis.size).product()
    }
}

impl Graph {
    /// All values, in topological order.
    pub fn values(&self) -> &[Value] {
        &self.values
    }

    /// The value of each of the model's outputs, in order.
    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// Lists the users of each value, once for each use. Being an output is the use `None`. Values
    /// that no output depends on have no users.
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
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has length zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The operation that computes it, unless it is an input or a constant.
    pub fn op(&self) -> Option<&Op> {
        match &self.source {
            Source::Computed { op, .. } => Some(op),
            _ => None,
        }
    }

    /// The inputs of its operation. An input or a constant has none.
    pub fn operands(&self) -> &[ValueId] {
        match &self.source {
            Source::Computed { operands, .. } => operands,
            _ => &[],
        }
    }
}
