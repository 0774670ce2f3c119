//! Reductions and cumulative operators.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::{Binary, DType, Reduce, Unary, ValueId, shape};

const FIXED: &str = "the axis is a constant";
/// 2^40. The squares of numbers between this and its inverse add up safely in `float32`.
const SAFE_MAGNITUDE: f64 = (1_u64 << 40) as f64;

pub(super) const OPERATORS: &[Operator] = &[
    ("ArgMax", |c| position(c, |last| Reduce::ArgMax { last }), ""),
    ("ArgMin", |c| position(c, |last| Reduce::ArgMin { last }), ""),
    ("CumProd", |c| cumulative(c, Binary::Mul), FIXED),
    ("CumSum", |c| cumulative(c, Binary::Add), FIXED),
    ("ReduceL1", |c| over_axes(c, l1), ""),
    ("ReduceL2", |c| over_axes(c, euclidean_norm), ""),
    ("ReduceLogSum", |c| over_axes(c, log_sum), ""),
    ("ReduceLogSumExp", |c| over_axes(c, log_sum_exp), ""),
    ("ReduceMax", |c| over_axes(c, |c, x, axes| c.reduce(Reduce::Max, x, axes)), ""),
    ("ReduceMean", |c| over_axes(c, |c, x, axes| c.reduce(Reduce::Mean, x, axes)), ""),
    ("ReduceMin", |c| over_axes(c, |c, x, axes| c.reduce(Reduce::Min, x, axes)), ""),
    ("ReduceProd", |c| over_axes(c, |c, x, axes| c.reduce(Reduce::Product, x, axes)), ""),
    ("ReduceSum", |c| over_axes(c, |c, x, axes| c.reduce(Reduce::Sum, x, axes)), ""),
    ("ReduceSumSquare", |c| over_axes(c, sum_of_squares), ""),
];

fn over_axes(c: &mut Call, reduce: fn(&mut Call, ValueId, &[usize]) -> Built) -> Built {
    let x = c.input(0)?;
    let mut axes = shape::axes(&c.list("axes", 1)?.unwrap_or_default(), c.rank(x))?;
    if !c.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes.extend(0..c.rank(x));
    }
    let result = reduce(c, x, &axes)?;
    apply_keepdims(c, result, &axes)
}

fn position(c: &mut Call, reduce: fn(bool) -> Reduce) -> Built {
    let x = c.input(0)?;
    let (axis, last) = (c.axis(x, 0)?, c.flag("select_last_index", false)?);
    ensure!(c.shape(x)[axis] > 0, "its axis is empty");
    let result = c.reduce(reduce(last), x, &[axis])?;
    apply_keepdims(c, result, &[axis])
}

fn cumulative(c: &mut Call, function: Binary) -> Built {
    let mut x = c.input(0)?;
    let (axis, mut shape) = (shape::axis(c.constant_int(1)?, c.rank(x))?, c.shape(x));
    let (exclusive, reverse, len) =
        (c.flag("exclusive", false)?, c.flag("reverse", false)?, shape[axis]);
    let turn = |c: &mut Call, x| {
        if reverse && len > 0 { c.slice(x, axis, len - 1, -1, len) } else { Ok(x) }
    };
    x = turn(c, x)?;
    if exclusive && len > 0 {
        shape[axis] = 1;
        let neutral = c.scalar(x, function == Binary::Mul)?;
        let parts = [c.expand(neutral, &shape)?, c.slice(x, axis, 0, 1, len - 1)?];
        x = c.concat(&parts, axis)?;
    }
    x = c.scan(function, x, axis)?;
    turn(c, x)
}

fn apply_keepdims(c: &mut Call, result: ValueId, axes: &[usize]) -> Built {
    if c.flag("keepdims", true)? { Ok(result) } else { super::shapes::without(c, result, axes) }
}

/// Scales `x`, in at least 32 bits, so that no sum of squares along `axes` overflows or underflows.
/// Also returns the factors, which are exactly one for values of ordinary magnitude.
pub(super) fn prescale(c: &mut Call, x: ValueId, axes: &[usize]) -> Result<[ValueId; 2], Problem> {
    let (x, normal) = match c.dtype(x) {
        DType::Float64 => (x, [f64::MIN_POSITIVE, f64::MAX]),
        _ => (c.cast(x, DType::Float32)?, [f32::MIN_POSITIVE, f32::MAX].map(f64::from)),
    };
    let clamp = |c: &mut Call, x, [least, most]: [f64; 2]| {
        let x = c.with_scalar(Binary::Max, x, least)?;
        c.with_scalar(Binary::Min, x, most)
    };
    let magnitudes = c.unary(Unary::Abs, x)?;
    let largest = c.reduce(Reduce::Max, magnitudes, axes)?;
    let largest = clamp(c, largest, normal)?;
    let wanted = clamp(c, largest, [SAFE_MAGNITUDE.recip(), SAFE_MAGNITUDE])?;
    let factor = c.binary(Binary::Div, wanted, largest)?;
    Ok([c.binary(Binary::Mul, x, factor)?, factor])
}

fn euclidean_norm(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    let dtype = c.dtype(x);
    let norm = if dtype.is_float() {
        let [scaled, factor] = prescale(c, x, axes)?;
        let norm = l2(c, scaled, axes)?;
        c.binary(Binary::Div, norm, factor)?
    } else {
        let wide = c.cast(x, DType::Float64)?;
        l2(c, wide, axes)?
    };
    c.cast(norm, dtype)
}

pub(super) fn l1(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    let magnitudes = c.unary(Unary::Abs, x)?;
    c.reduce(Reduce::Sum, magnitudes, axes)
}

pub(super) fn l2(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    let sum = sum_of_squares(c, x, axes)?;
    c.unary(Unary::Sqrt, sum)
}

fn sum_of_squares(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    let squares = c.binary(Binary::Mul, x, x)?;
    c.reduce(Reduce::Sum, squares, axes)
}

fn log_sum(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    let sum = c.reduce(Reduce::Sum, x, axes)?;
    c.unary(Unary::Log, sum)
}

fn log_sum_exp(c: &mut Call, x: ValueId, axes: &[usize]) -> Built {
    // Shifted by the largest element, so that no power overflows, but never by infinity.
    let most = c.reduce(Reduce::Max, x, axes)?;
    let most = c.unary(Unary::Clamp { min: f32::MIN, max: f32::MAX }, most)?;
    let shifted = c.binary(Binary::Sub, x, most)?;
    let powers = c.unary(Unary::Exp, shifted)?;
    let logarithm = log_sum(c, powers, axes)?;
    c.binary(Binary::Add, logarithm, most)
}
