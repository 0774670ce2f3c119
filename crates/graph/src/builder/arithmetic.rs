//! Operations that compute.

use super::{Builder, Built};
use crate::error::{Problem, ensure};
use crate::shape::broadcast;
use crate::{Binary, DType, Layout, Op, Reduce, Scalar, Slide, Unary, ValueId};

impl Builder {
    pub fn cast(&mut self, x: ValueId, dtype: DType) -> Built {
        if self.dtype(x) == dtype {
            return Ok(x);
        }
        self.compute(Op::Cast, &[x], dtype, self.shape(x))
    }

    pub fn unary(&mut self, function: Unary, x: ValueId) -> Built {
        let dtype = if function.is_predicate() { DType::Bool } else { self.dtype(x) };
        self.compute(Op::Unary(function), &[x], dtype, self.shape(x))
    }

    pub fn binary(&mut self, function: Binary, a: ValueId, b: ValueId) -> Built {
        let dtype = if function == Binary::Pow { self.dtype(a) } else { self.same_type(a, b)? };
        ensure!(!function.is_bitwise() || !dtype.is_float(), "it is not defined for {dtype}");
        if function == Binary::Mul
            && let Some((gated, x)) = self.gate(a, b).or_else(|| self.gate(b, a))
        {
            return self.unary(gated, x);
        }
        let shape = broadcast(&self.shape(a), &self.shape(b))?;
        let dtype = if function.is_comparison() { DType::Bool } else { dtype };
        self.compute(Op::Binary(function), &[a, b], dtype, shape)
    }

    /// `x` with a scalar of its type.
    pub fn with_scalar(&mut self, function: Binary, x: ValueId, value: impl Into<Scalar>) -> Built {
        let scalar = self.scalar(x, value)?;
        self.binary(function, x, scalar)
    }

    /// The one function that `x * factor` is, where exporters write it as two.
    fn gate(&self, x: ValueId, factor: ValueId) -> Option<(Unary, ValueId)> {
        let factor = Some(&self.values[factor.0]).filter(|factor| factor.operands() == [x])?;
        match *factor.op()? {
            Op::Unary(Unary::Sigmoid) => Some((Unary::Silu, x)),
            Op::Unary(Unary::HardSigmoid { alpha, beta: 0.5 }) if alpha == 1.0 / 6.0 => {
                Some((Unary::HardSwish, x))
            }
            _ => None,
        }
    }

    pub fn select(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> Built {
        ensure!(self.dtype(condition) == DType::Bool, "its condition is not boolean");
        let dtype = self.same_type(a, b)?;
        let shape = broadcast(&broadcast(&self.shape(a), &self.shape(b))?, &self.shape(condition))?;
        self.compute(Op::Select, &[condition, a, b], dtype, shape)
    }

    /// Reduces distinct `axes`, each to length one.
    pub fn reduce(&mut self, reduce: Reduce, mut x: ValueId, axes: &[usize]) -> Built {
        let from = self.shape(x);
        let (reduced, kept): (Vec<usize>, Vec<usize>) =
            (0..from.len()).partition(|axis| axes.contains(axis));
        let len = |axes: &[usize]| axes.iter().map(|&axis| from[axis]).product::<usize>();
        let mut before = reduced.first().copied().unwrap_or(0);
        if reduced.windows(2).any(|pair| pair[1] != pair[0] + 1) {
            x = self.transpose(x, &[&kept[..], &reduced].concat())?;
            before = kept.len();
        }
        let (outer, inner) = (len(&kept[..before]), len(&kept[before..]));
        let x = self.reshape(x, &[outer, len(&reduced), inner])?;
        let is_position = matches!(reduce, Reduce::ArgMax { .. } | Reduce::ArgMin { .. });
        let dtype = if is_position { DType::Int64 } else { self.dtype(x) };
        let result = self.compute(Op::Reduce(reduce), &[x], dtype, vec![outer, 1, inner])?;
        let mut shape = from.clone();
        reduced.iter().for_each(|&axis| shape[axis] = 1);
        self.reshape(result, &shape)
    }

    pub fn softmax(&mut self, x: ValueId, axis: usize, logarithm: bool) -> Built {
        let lines = self.lines(x, axis)?;
        let op = Op::Softmax { logarithm };
        let result = self.compute(op, &[lines], self.dtype(x), self.shape(lines))?;
        self.reshape(result, &self.shape(x))
    }

    /// `extents` is the output's height and width. See [`Op::Convolve`] for the rest.
    pub fn convolve(
        &mut self,
        x: ValueId,
        (weights, axis): (ValueId, usize),
        bias: Option<ValueId>,
        (window, extents): ([Slide; 2], [usize; 2]),
        groups: usize,
    ) -> Built {
        let dtype = self.same_type(x, weights)?;
        let ([batch, channels, ..], filters) = (self.image(x)?, self.shape(weights));
        let (outputs, each) = Layout::matrix(axis, &filters).ok_or("its weights are no matrix")?;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "{channels} inputs and {outputs} outputs do not divide into {groups} groups"
        );
        let expected = (window[0].size * window[1].size).checked_mul(channels / groups);
        ensure!(
            each > 0 && Some(each) == expected,
            "weights of shape {filters:?} do not fit an input with {channels} channels"
        );
        ensure!(self.len(x) > 0 || batch == 0, "its input has no pixels");
        if let Some(bias) = bias {
            self.same_type(x, bias)?;
            ensure!(self.len(bias) == outputs, "its bias does not have {outputs} values");
        }
        let operands: Vec<ValueId> = [x, weights].into_iter().chain(bias).collect();
        let shape = vec![batch, outputs, extents[0], extents[1]];
        self.compute(Op::Convolve { window, groups, axis }, &operands, dtype, shape)
    }

    pub fn pool(
        &mut self,
        x: ValueId,
        (window, extents): ([Slide; 2], [usize; 2]),
        average: Option<bool>,
    ) -> Built {
        let [batch, channels, ..] = self.image(x)?;
        let shape = vec![batch, channels, extents[0], extents[1]];
        self.compute(Op::Pool { window, average }, &[x], self.dtype(x), shape)
    }

    /// The last axis of `x` times a matrix, whose outputs lie along `axis`.
    pub fn linear(&mut self, x: ValueId, (matrix, axis): (ValueId, usize)) -> Built {
        let mut shape = self.shape(x);
        let depth = shape.pop().ok_or("it cannot multiply a scalar")?;
        let weights = self.shape(matrix);
        ensure!(
            weights.len() == 2 && weights[1 - axis] == depth,
            "shapes {:?} and {weights:?} cannot be multiplied",
            self.shape(x)
        );
        let rows = self.reshape(x, &[shape.iter().product(), depth, 1, 1])?;
        let product = self.convolve(rows, (matrix, axis), None, ([Slide::POINT; 2], [1, 1]), 1)?;
        shape.push(weights[axis]);
        self.reshape(product, &shape)
    }

    /// NumPy's `matmul`.
    pub fn matmul(&mut self, a: ValueId, b: ValueId) -> Built {
        let dtype = self.same_type(a, b)?;
        let (left, right) = (self.shape(a), self.shape(b));
        let mismatch = || format!("shapes {left:?} and {right:?} cannot be multiplied");
        let (left_batch, m, k) = match left[..] {
            [] => return Err(mismatch()),
            [k] => (&[][..], None, k),
            [ref batch @ .., m, k] => (batch, Some(m), k),
        };
        let (right_batch, n) = match right[..] {
            [depth, _] if depth == k && k > 0 => return self.linear(a, (b, 1)),
            [depth] if depth == k => (&[][..], None),
            [ref batch @ .., depth, n] if depth == k => (batch, Some(n)),
            _ => return Err(mismatch()),
        };
        let batch = broadcast(left_batch, right_batch)?;
        let count = crate::checked_len(&batch)?;
        let (rows, columns) = (m.unwrap_or(1), n.unwrap_or(1));
        let mut stack = |x, own: &[usize], matrix: [usize; 2]| {
            let x = self.reshape(x, &[own, &matrix].concat())?;
            let x = self.expand(x, &[&batch[..], &matrix].concat())?;
            self.reshape(x, &[count, matrix[0], matrix[1]])
        };
        let operands = [stack(a, left_batch, [rows, k])?, stack(b, right_batch, [k, columns])?];
        let product = self.compute(Op::MatMul, &operands, dtype, vec![count, rows, columns])?;
        self.reshape(product, &batch.into_iter().chain(m).chain(n).collect::<Vec<_>>())
    }

    fn image(&self, x: ValueId) -> Result<[usize; 4], Problem> {
        self.shape(x).try_into().map_err(|shape| format!("shape {shape:?} is not that of an image"))
    }
}
