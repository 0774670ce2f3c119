//! The gradient of each primitive, with the conventions of PyTorch at ties and corners.
//!
//! Most are written in other primitives. Where one kernel does the work, it is an [`Op::Gradient`].

use crate::builder::{Builder, Built};
use crate::error::Problem;
use crate::{Binary, DType, Graph, Op, Reduce, Source, Unary, ValueId, Window1d, strides};

/// Whether [`Rule::apply`] covers `y`. `needed` says which values need a gradient.
pub(super) fn has_rule(graph: &Graph, y: ValueId, needed: &[bool]) -> bool {
    use Binary::{Add, Div, Max, Min, Mul, Pow, Prelu, Sub};
    let (Some(op), operands) = (graph[y].op(), graph[y].operands()) else { return true };
    let has_rule = match op {
        Op::Unary(function) => function.slope(0.5).is_some(),
        Op::View { strides, .. } => !overlaps(&graph[y].shape, strides),
        Op::CausalAttention(_) => !operands[3..].iter().any(|x| needed[x.0]),
        Op::Reshape
        | Op::Concat { .. }
        | Op::Binary(Add | Sub | Mul | Div | Pow | Max | Min | Prelu)
        | Op::Select
        | Op::Require
        | Op::Reduce(Reduce::Sum | Reduce::Mean | Reduce::Max | Reduce::Min)
        | Op::Softmax { .. }
        | Op::Scan(Add)
        | Op::Gather
        | Op::MatMul
        | Op::Conv { .. }
        | Op::Col2Im { .. }
        | Op::Pool { .. }
        | Op::Linear
        | Op::Embedding
        | Op::BatchNorm { .. }
        | Op::Dropout { .. } => true,
        _ => false,
    };
    has_rule && graph[y].dtype == DType::Float32
}

/// Whether a view may read an element twice, other than by broadcasting it.
fn overlaps(shape: &[usize], strides: &[isize]) -> bool {
    let axes = strides.iter().map(|stride| stride.unsigned_abs()).zip(shape);
    let mut axes = Vec::from_iter(axes.filter(|&(stride, &len)| stride > 0 && len > 1));
    axes.sort_unstable();
    let mut reach = 0;
    axes.into_iter().any(|(stride, len)| {
        let is_inside = stride <= reach;
        reach += stride * (len - 1);
        is_inside
    })
}

/// One value `y` of the forward pass, with its gradient `dy`.
pub(super) struct Rule<'a> {
    pub builder: &'a mut Builder,
    pub y: ValueId,
    pub dy: ValueId,
    /// For each operand: whether it needs a gradient, and whether all examples share it.
    pub wanted: Vec<bool>,
    pub shared: Vec<bool>,
}

impl Rule<'_> {
    /// The position of each wanted operand, with a term of its gradient.
    pub fn apply(&mut self) -> Result<Vec<(usize, ValueId)>, Problem> {
        let value = &self.builder.values[self.y.0];
        let (op, x) = (value.op().expect("it is computed").clone(), value.operands().to_vec());
        let mut order = Vec::from_iter((0..x.len()).filter(|&at| self.wanted[at]));
        // A layer's weights come last, so that they can be updated as soon as they have a gradient.
        if matches!(op, Op::Conv { .. }) {
            order.sort_by_key(|&at| at == 1);
        }
        let common = self.common(&op, &x)?;
        let mut terms = Vec::new();
        for at in order {
            let term = match (&op, terms.last()) {
                (Op::Binary(Binary::Mul), Some(&(_, term))) if x[0] == x[1] => term,
                _ => self.term(&op, &x, at, common)?,
            };
            terms.push((at, term));
        }
        Ok(terms)
    }

    /// What the terms of all operands are made from.
    fn common(&mut self, op: &Op, x: &[ValueId]) -> Built {
        match op {
            Op::Binary(Binary::Div) => self.builder.binary(Binary::Div, self.dy, x[1]),
            &Op::CausalAttention(attention) => {
                let (shape, heads) = (self.builder.shape(x[0]), attention.heads);
                let parts = heads / attention.kv_heads + 2;
                let shape = vec![shape[0], attention.kv_heads, parts, shape[1], shape[2] / heads];
                let op = Op::Gradient { of: self.y, operand: 0, is_summed: false };
                let (operands, node) = ([&[self.dy], x].concat(), self.builder.node);
                self.builder.add(DType::Float32, shape, Source::Computed { op, operands, node })
            }
            _ => Ok(self.dy),
        }
    }

    fn term(&mut self, op: &Op, x: &[ValueId], at: usize, common: ValueId) -> Built {
        let (y, dy, b) = (self.y, self.dy, &mut *self.builder);
        let shape = b.shape(x[at]);
        match *op {
            Op::Require => Ok(dy),
            Op::View { strides, .. } => {
                let own = b.shape(y);
                let repeated = (0..own.len()).filter(|&axis| strides[axis] == 0 && own[axis] > 1);
                let dy = b.sum(dy, &Vec::from_iter(repeated))?;
                self.kernel(0, &[dy], false)
            }
            Op::Concat { axis } => {
                let first = x[..at].iter().map(|&part| b.shape(part)[axis]).sum();
                b.slice(dy, axis, first, 1, shape[axis])
            }
            Op::Unary(function) => self.kernel(
                0,
                &[dy, if function.has_slope_from_output() { y } else { x[0] }],
                false,
            ),
            Op::Binary(function) => self.binary(function, [x[0], x[1]], at, common),
            Op::Select => {
                let zero = b.scalar(dy, 0.0)?;
                let [chosen, other] = if at == 1 { [dy, zero] } else { [zero, dy] };
                let term = b.select(x[0], chosen, other)?;
                b.sum_to(term, &shape)
            }
            Op::Reduce(Reduce::Sum) => b.expand(dy, &shape),
            Op::Reduce(Reduce::Mean) => {
                let share = b.with_scalar(Binary::Div, dy, shape[1])?;
                b.expand(share, &shape)
            }
            Op::Reduce(_) => {
                let is_extreme = b.binary(Binary::Equal, x[0], y)?;
                let is_extreme = b.cast(is_extreme, DType::Float32)?;
                let ties = b.sum(is_extreme, &[1])?;
                let share = b.binary(Binary::Div, dy, ties)?;
                b.binary(Binary::Mul, is_extreme, share)
            }
            Op::Softmax { logarithm: false } => {
                let weighted = b.binary(Binary::Mul, dy, y)?;
                let mean = b.sum(weighted, &[1])?;
                let centred = b.binary(Binary::Sub, dy, mean)?;
                b.binary(Binary::Mul, centred, y)
            }
            Op::Softmax { logarithm: true } => {
                let (probabilities, total) = (b.unary(Unary::Exp, y)?, b.sum(dy, &[1])?);
                let share = b.binary(Binary::Mul, probabilities, total)?;
                b.binary(Binary::Sub, dy, share)
            }
            Op::Scan(function) => {
                let reversed = b.slice(dy, 1, shape[1] - 1, -1, shape[1])?;
                let sums = b.scan(function, reversed, 1)?;
                b.slice(sums, 1, shape[1] - 1, -1, shape[1])
            }
            Op::MatMul => {
                let other = b.transpose(x[1 - at], &[0, 2, 1])?;
                if at == 0 { b.matmul(dy, other) } else { b.matmul(other, dy) }
            }
            Op::CausalAttention(attention) => {
                let group = attention.heads / attention.kv_heads;
                let (first, count) = if at == 0 { (0, group) } else { (group + at - 1, 1) };
                let heads = b.slice(common, 2, first, 1, count)?;
                b.transpose(heads, &[0, 3, 1, 2, 4])
            }
            Op::Col2Im { window } => b.im2col(dy, window, &shape),
            Op::Gather => self.kernel(0, &[dy, x[1]], true),
            Op::Conv { .. } | Op::Linear | Op::Embedding => match at {
                0 => self.kernel(0, &[dy, x[1]], false),
                1 => self.kernel(1, &[dy, x[0]], true),
                _ => self.kernel(2, &[dy], true),
            },
            Op::BatchNorm { .. } => self.kernel(at, &[dy, x[0]], at > 0),
            Op::Pool { average: None, .. } => self.kernel(0, &[dy, x[0], y], false),
            Op::Pool { .. } | Op::Dropout { .. } => self.kernel(0, &[dy], false),
            _ => Err("it has no gradient".into()),
        }
    }

    fn binary(&mut self, function: Binary, x: [ValueId; 2], at: usize, common: ValueId) -> Built {
        let (y, dy, b) = (self.y, self.dy, &mut *self.builder);
        let shape = b.shape(x[at]);
        let term = match (function, at) {
            (Binary::Add, _) | (Binary::Sub | Binary::Div, 0) => common,
            (Binary::Sub, _) => {
                let sum = b.sum_to(dy, &shape)?;
                b.with_scalar(Binary::Mul, sum, -1.0)?
            }
            (Binary::Mul, _) => b.binary(Binary::Mul, dy, x[1 - at])?,
            (Binary::Div, _) => {
                let weighted = b.binary(Binary::Mul, common, x[0])?;
                let sum = b.sum_to(weighted, &shape)?;
                let quotient = b.binary(Binary::Div, sum, x[1])?;
                b.with_scalar(Binary::Mul, quotient, -1.0)?
            }
            (Binary::Pow, 0) => {
                let exponent = b.cast(x[1], DType::Float32)?;
                let lower = b.with_scalar(Binary::Sub, exponent, 1.0)?;
                let power = b.binary(Binary::Pow, x[0], lower)?;
                let slope = b.binary(Binary::Mul, power, exponent)?;
                b.scaled_unless_zero(dy, slope, exponent)?
            }
            (Binary::Pow, _) => {
                let logarithm = b.unary(Unary::Log, x[0])?;
                let slope = b.binary(Binary::Mul, y, logarithm)?;
                b.scaled_unless_zero(dy, slope, x[0])?
            }
            (Binary::Prelu, 0) => {
                let is_positive = b.with_scalar(Binary::Greater, x[0], 0.0)?;
                let below = b.binary(Binary::Mul, dy, x[1])?;
                b.select(is_positive, dy, below)?
            }
            (Binary::Prelu, _) => {
                let below = b.with_scalar(Binary::Min, x[0], 0.0)?;
                b.binary(Binary::Mul, dy, below)?
            }
            _ => {
                let wins = if function == Binary::Max { Binary::Greater } else { Binary::Less };
                let (wins, ties) =
                    (b.binary(wins, x[at], x[1 - at])?, b.binary(Binary::Equal, x[0], x[1])?);
                let (half, zero) = (b.with_scalar(Binary::Mul, dy, 0.5)?, b.scalar(dy, 0.0)?);
                let otherwise = b.select(ties, half, zero)?;
                b.select(wins, dy, otherwise)?
            }
        };
        b.sum_to(term, &shape)
    }

    /// See [`Op::Gradient`]. With `can_sum`, its kernel also sums over the batch, if that is needed.
    fn kernel(&mut self, operand: usize, operands: &[ValueId], can_sum: bool) -> Built {
        let x = self.builder.values[self.y.0].operands()[operand];
        let op = Op::Gradient { of: self.y, operand, is_summed: can_sum && self.shared[operand] };
        let source = Source::Computed { op, operands: operands.into(), node: self.builder.node };
        self.builder.add(DType::Float32, self.builder.shape(x), source)
    }
}

impl Builder {
    fn sum(&mut self, x: ValueId, axes: &[usize]) -> Built {
        if axes.is_empty() { Ok(x) } else { self.reduce(Reduce::Sum, x, axes) }
    }

    /// Undoes broadcasting from `shape`, by summing.
    fn sum_to(&mut self, x: ValueId, shape: &[usize]) -> Built {
        let from = self.shape(x);
        let own = |axis: usize| (axis + shape.len()).checked_sub(from.len()).map(|at| shape[at]);
        let repeated = (0..from.len()).filter(|&axis| own(axis).unwrap_or(1) != from[axis]);
        let sum = self.sum(x, &Vec::from_iter(repeated))?;
        self.reshape(sum, shape)
    }

    /// The elements under each tap of each window, in the `shape` that [`Op::Col2Im`] takes.
    fn im2col(&mut self, mut image: ValueId, window: [Window1d; 3], shape: &[usize]) -> Built {
        let window = &window[5 - shape.len()..];
        for (axis, &Window1d { size, stride, dilation, pads }) in (2..).zip(window) {
            let reach = (shape[axis] - 1) * stride + (size - 1) * dilation + 1;
            let (zero, mut own) = (self.scalar(image, 0.0)?, self.shape(image));
            let after = reach.saturating_sub(pads[0] + own[axis]);
            let [before, after] = [pads[0], after].map(|len| {
                own[axis] = len;
                self.expand(zero, &own)
            });
            image = self.concat(&[before?, image, after?], axis)?;
        }
        let padded = self.shape(image);
        let own = strides(&padded);
        let steps = window.iter().zip(&own[2..]).zip(&shape[2..]);
        let steps = Vec::from_iter(steps.map(|((axis, &step), &len)| {
            [(axis.size, step * axis.dilation as isize), (len, step * axis.stride as isize)]
        }));
        let planes = (padded[0] * padded[1], own[1]);
        let axes = [0, 1].into_iter().flat_map(|kind| steps.iter().map(move |it| it[kind]));
        let (lens, steps): (Vec<usize>, Vec<isize>) = [planes].into_iter().chain(axes).unzip();
        self.view(image, lens, 0, std::array::from_fn(|axis| steps.get(axis).copied().unwrap_or(0)))
    }

    /// `dy * slope`, but zero where `guard` is: there the slope's formula is zero times infinity.
    fn scaled_unless_zero(&mut self, dy: ValueId, slope: ValueId, guard: ValueId) -> Built {
        let product = self.binary(Binary::Mul, dy, slope)?;
        let (is_zero, zero) = (self.with_scalar(Binary::Equal, guard, 0.0)?, self.scalar(dy, 0.0)?);
        self.select(is_zero, zero, product)
    }
}
