//! The graph builder. Each method checks its operands and infers the shape of its result.

mod arithmetic;
mod classical;
mod eager;
mod fusion;
mod indexing;
mod language;
mod movement;
mod products;
mod quantized;
mod recurrent;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use self::products::Geometry;
pub(crate) use self::quantized::NarrowTensor;
pub(crate) use self::recurrent::RecurrentOperands;
use crate::error::{Problem, ensure};
use crate::{Binary, DType, Layout, Op, Scalar, Source, Tensor, Value, ValueId, checked_len};

/// A new value, or the reason why the node is invalid.
pub(crate) type Built = Result<ValueId, Problem>;

const MAX_VALUES: usize = 200_000;
/// Results of up to this many elements are constant-folded if their operands are known.
const FOLD_LEN: usize = 1024;
/// Literals are held outside the pool, so an operator may make only this many elements of them.
const MAX_LITERAL_LEN: usize = 1 << 18;
const MAX_LITERAL_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Builder {
    pub values: Vec<Value>,
    /// The node that new values belong to.
    pub node: usize,
    pub is_training: bool,
    /// In the graph of a single token: the input with its position.
    pub token_position: Option<ValueId>,
    /// In a branch of an `If` on a secret condition: whether that branch is taken.
    pub is_taken: Option<ValueId>,
    /// Whether the inputs are constants, and every operation is computed at once.
    pub is_eager: bool,
    /// The work that has been [spent](Self::spend).
    steps: u64,
    literal_bytes: usize,
    /// For floats that were widened or dequantized, the original tensor, which a matrix product or
    /// a gather can read instead.
    narrow: HashMap<ValueId, NarrowTensor>,
    /// For quantized tensors, the `float32` tensors with the same integers, which kernels work on.
    float_copies: HashMap<ValueId, ValueId>,
}

impl Builder {
    /// Goes on from the `values` of a graph for training.
    pub fn for_training(values: Vec<Value>) -> Self {
        Self { values, is_training: true, ..Self::default() }
    }

    pub fn add(&mut self, dtype: DType, shape: Vec<usize>, source: Source) -> Built {
        checked_len(&shape)?;
        ensure!(self.values.len() < MAX_VALUES, "the graph has over {MAX_VALUES} operations");
        self.values.push(Value { dtype, shape, source });
        Ok(ValueId(self.values.len() - 1))
    }

    pub fn dtype(&self, x: ValueId) -> DType {
        self.values[x.0].dtype
    }

    pub fn shape(&self, x: ValueId) -> Vec<usize> {
        self.values[x.0].shape.clone()
    }

    pub fn rank(&self, x: ValueId) -> usize {
        self.values[x.0].shape.len()
    }

    pub fn len(&self, x: ValueId) -> usize {
        self.values[x.0].len()
    }

    /// The elements of `x`, if it is a compile-time constant.
    pub fn known(&self, x: ValueId) -> Option<&Tensor> {
        match &self.values[x.0].source {
            Source::Literal(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The value of `x`, if it is a constant with one element.
    pub fn number(&self, x: ValueId) -> Option<f64> {
        self.known(x).filter(|_| self.len(x) == 1).map(|tensor| tensor.view().get(0).real())
    }

    pub fn literal(&mut self, tensor: Tensor) -> Built {
        self.check_room(tensor.bytes().len())?;
        self.literal_bytes += tensor.bytes().len();
        self.add(tensor.dtype(), tensor.shape().to_vec(), Source::Literal(Arc::new(tensor)))
    }

    pub fn vector<T: Into<Scalar>>(
        &mut self,
        dtype: DType,
        values: impl ExactSizeIterator<Item = T>,
    ) -> Built {
        let len = values.len();
        ensure!(
            len <= MAX_LITERAL_LEN,
            "it needs a table of {len}; the limit is {MAX_LITERAL_LEN}"
        );
        self.literal(Tensor::from_values(dtype, vec![len], values)?)
    }

    /// A scalar of the same type as `like`.
    pub fn scalar(&mut self, like: ValueId, value: impl Into<Scalar>) -> Built {
        self.literal(Tensor::from_values(self.dtype(like), Vec::new(), [value.into()])?)
    }

    pub fn int64(&mut self, value: impl Into<Scalar>) -> Built {
        self.literal(Tensor::from_values(DType::Int64, Vec::new(), [value.into()])?)
    }

    /// Refuses packed weights, which only the kernel that they are packed for can read.
    pub fn check_plain(&self, x: ValueId) -> Result<(), Problem> {
        ensure!(!self.is_packed(x), "it uses packed weights as a plain tensor");
        Ok(())
    }

    fn is_packed(&self, x: ValueId) -> bool {
        let source = &self.values[x.0].source;
        matches!(
            source,
            Source::Stored { layout: Layout::Panels(_) | Layout::Blocks(_), .. } | Source::Widened
        )
    }

    fn same_type(&self, a: ValueId, b: ValueId) -> Result<DType, Problem> {
        let (a, b) = (self.dtype(a), self.dtype(b));
        ensure!(a == b, "it mixes {a} with {b}");
        Ok(a)
    }

    /// Adds an operation that exists only in training. Its result is shaped like its first operand.
    pub fn training_op(&mut self, op: Op, operands: &[ValueId]) -> Built {
        self.compute(op, operands, self.dtype(operands[0]), self.shape(operands[0]))
    }

    fn compute(&mut self, op: Op, operands: &[ValueId], dtype: DType, shape: Vec<usize>) -> Built {
        for (position, &operand) in operands.iter().enumerate() {
            match (&op, &self.values[operand.0].source) {
                (
                    Op::Conv { axis, .. } | Op::QuantizedConv { axis, .. },
                    Source::Stored { layout, .. },
                ) if position == 1 && *layout == Layout::Panels(*axis) => {}
                (Op::Recurrent(_), Source::Stored { layout: Layout::Panels(0), .. })
                    if position == 1 => {}
                (Op::Linear | Op::Embedding, Source::Stored { .. }) if position == 1 => {}
                _ => self.check_plain(operand)?,
            }
        }
        if self.is_eager {
            return self.compute_now(&op, operands, (dtype, shape));
        }
        let len = checked_len(&shape)?;
        if let Some(moved) = self.move_as_floats(&op, operands, &shape) {
            return moved;
        }
        let small = |&x: &ValueId| self.known(x).is_some() && self.len(x) <= 16 * FOLD_LEN;
        let cheap = !matches!(
            op,
            Op::Conv { .. }
                | Op::QuantizedConv { .. }
                | Op::Col2Im { .. }
                | Op::Pool { .. }
                | Op::MatMul
                | Op::Recurrent(_)
                | Op::CausalAttention(_)
                | Op::BatchNorm { .. }
                | Op::Dropout { .. }
                | Op::BatchSum
        );
        if len == 0 || (cheap && len <= FOLD_LEN && operands.iter().all(small)) {
            return self.fold(&op, operands, (dtype, shape));
        }
        let operands = self.guard_untaken_branch(&op, operands.to_vec())?;
        self.add(dtype, shape, Source::Computed { op, operands, node: self.node })
    }

    /// Both branches of an `If` run, so a bad index or divisor in the branch that is not taken must
    /// not fault. This replaces it with a harmless one there.
    fn guard_untaken_branch(
        &mut self,
        op: &Op,
        mut operands: Vec<ValueId>,
    ) -> Result<Vec<ValueId>, Problem> {
        let (position, harmless) = match op {
            Op::Binary(Binary::Div | Binary::Mod | Binary::Fmod) => (1, 1_i64),
            Op::Binary(Binary::Index) | Op::Embedding => (0, 0),
            Op::Gather | Op::Scatter(_) => (1, 0),
            _ => return Ok(operands),
        };
        let operand = operands[position];
        if let Some(is_taken) = self.is_taken.filter(|_| self.dtype(operand).is_integer()) {
            let harmless = self.scalar(operand, harmless)?;
            operands[position] = self.select(is_taken, operand, harmless)?;
        }
        Ok(operands)
    }
}
