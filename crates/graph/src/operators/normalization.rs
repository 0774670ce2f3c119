//! Normalisation layers, softmax and dropout.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::shape::length;
use crate::{Binary, DType, Op, Reduce, Unary, ValueId, Window1d};

pub(super) const OPERATORS: &[Operator] = &[
    ("BatchNormalization", batch, ""),
    ("Dropout", dropout, "passes all, except in [training](training.md)"),
    ("GroupNormalization", group, ""),
    ("InstanceNormalization", instance, ""),
    ("LayerNormalization", layer, ""),
    ("LogSoftmax", |c| softmax(c, true), ""),
    ("LpNormalization", lp, ""),
    ("LRN", local_response, ""),
    ("MeanVarianceNormalization", mean_variance, ""),
    ("RMSNormalization", root_mean_square, ""),
    ("Softmax", |c| softmax(c, false), ""),
];

fn softmax(c: &mut Call, logarithm: bool) -> Built {
    along_axis(c, c.input(0)?, |c, x, axis| c.softmax(x, axis, logarithm))
}

/// Applies `f` along the attribute `axis`. Before opset 13, that means all axes from there on.
pub(super) fn along_axis(
    c: &mut Call,
    x: ValueId,
    f: impl FnOnce(&mut Call, ValueId, usize) -> Built,
) -> Built {
    if c.opset >= 13 {
        let axis = c.axis(x, -1)?;
        return f(c, x, axis);
    }
    let (shape, axis) = (c.shape(x), c.axis(x, 1)?);
    let rows = c.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])?;
    let result = f(c, rows, 1)?;
    c.reshape(result, &shape)
}

fn dropout(c: &mut Call) -> Built {
    for name in ["ratio", "seed", "is_test"] {
        c.attribute(name);
    }
    if let Some(mode) = c.optional(2) {
        let off = c.known(mode).is_some_and(|mode| !mode.view().values().any(|on| on.is_true()));
        ensure!(off, "it is in training mode; call model.eval() before exporting");
    }
    let x = c.input(0)?;
    let (kept, shape) = (c.scalar(x, true)?, c.shape(x));
    let kept = if c.opset >= 10 { c.cast(kept, DType::Bool)? } else { kept };
    c.extra_outputs = vec![c.expand(kept, &shape)?];
    if !c.is_training {
        return Ok(x);
    }
    let ratio = match c.optional(1) {
        Some(ratio) => c.number(ratio).ok_or("its ratio is not a constant")? as f32,
        None => c.float_or("ratio", 0.5)?,
    };
    ensure!((0.0..1.0).contains(&ratio), "its ratio must be at least 0 and below 1");
    c.training_op(Op::Dropout { ratio }, &[x])
}

/// `x * scale + shift`, with a scale and a shift for each channel.
fn per_channel(c: &mut Call, mut x: ValueId, scale: ValueId, shift: ValueId) -> Built {
    let mut shape = c.shape(x);
    ensure!(shape.len() >= 2, "its input {shape:?} has no channels");
    shape[2..].fill(1);
    for (function, operand) in [(Binary::Mul, scale), (Binary::Add, shift)] {
        let operand = c.reshape(operand, &shape[1..])?;
        let dtype = c.dtype(x);
        let operand = c.cast(operand, dtype)?;
        x = c.binary(function, x, operand)?;
    }
    Ok(x)
}

/// `sqrt(variance + epsilon)`.
fn deviation(c: &mut Call, variance: ValueId) -> Built {
    let is_fused = c.operator().starts_with("com.microsoft:");
    let epsilon = c.float_or("epsilon", if is_fused { 1e-12 } else { 1e-5 })?;
    let sum = c.with_scalar(Binary::Add, variance, epsilon)?;
    c.unary(Unary::Sqrt, sum)
}

/// Statistics are taken in at least 32 bits, whatever `stash_type` says.
pub(super) fn widened(c: &mut Call, x: ValueId) -> Built {
    c.attribute("stash_type");
    if c.dtype(x) == DType::Float64 { Ok(x) } else { c.cast(x, DType::Float32) }
}

fn batch(c: &mut Call) -> Built {
    c.attribute("momentum");
    c.attribute("is_test");
    let uses_own = c.flag("training_mode", false)? || c.output_count() > 1;
    ensure!(c.flag("spatial", true)?, "statistics for each pixel are not supported");
    let [x, gamma, beta, mean, variance] = c.inputs()?;
    if c.is_training {
        let (epsilon, momentum) = (c.float_or("epsilon", 1e-5)?, c.float_or("momentum", 0.9)?);
        let op = Op::BatchNorm { epsilon, momentum, activation: None };
        return c.training_op(op, &[x, gamma, beta, mean, variance]);
    }
    let (gamma, beta) = (widened(c, gamma)?, widened(c, beta)?);
    let (mut mean, mut variance) = (widened(c, mean)?, widened(c, variance)?);
    if uses_own {
        [mean, variance] = batch_statistics(c, x, [mean, variance])?;
    }
    let deviation = deviation(c, variance)?;
    let scale = c.binary(Binary::Div, gamma, deviation)?;
    let offset = c.binary(Binary::Mul, mean, scale)?;
    let shift = c.binary(Binary::Sub, beta, offset)?;
    per_channel(c, x, scale, shift)
}

/// The mean and the variance of each channel of `x`. Networks that standardise their weights ask
/// for these even in inference.
fn batch_statistics(
    c: &mut Call,
    x: ValueId,
    running: [ValueId; 2],
) -> Result<[ValueId; 2], Problem> {
    let (x, momentum) = (widened(c, x)?, c.float_or("momentum", 0.9)?);
    let axes: Vec<usize> = (0..c.rank(x)).filter(|&axis| axis != 1).collect();
    let mean = c.reduce(Reduce::Mean, x, &axes)?;
    let centred = c.binary(Binary::Sub, x, mean)?;
    let squares = c.binary(Binary::Mul, centred, centred)?;
    let mut own = [mean, c.reduce(Reduce::Mean, squares, &axes)?];
    for (own, running) in own.iter_mut().zip(running) {
        let shape = c.shape(running);
        *own = c.reshape(*own, &shape)?;
        let old = c.with_scalar(Binary::Mul, running, momentum)?;
        let new = c.with_scalar(Binary::Mul, *own, 1.0 - momentum)?;
        let updated = c.binary(Binary::Add, old, new)?;
        c.extra_outputs.push(updated);
    }
    c.extra_outputs.extend(own);
    Ok(own)
}

/// Divides `x` by its root mean square over the axes from `first` on. Also returns the divisor.
pub(super) fn rescale(c: &mut Call, x: ValueId, first: usize) -> Result<[ValueId; 2], Problem> {
    let axes: Vec<usize> = (first..c.rank(x)).collect();
    let squares = c.binary(Binary::Mul, x, x)?;
    let variance = c.reduce(Reduce::Mean, squares, &axes)?;
    let deviation = deviation(c, variance)?;
    Ok([c.binary(Binary::Div, x, deviation)?, deviation])
}

/// Brings `x` to mean zero and variance one over the axes from `first` on. Also returns its mean
/// and its standard deviation.
pub(super) fn standardize(c: &mut Call, x: ValueId, first: usize) -> Result<[ValueId; 3], Problem> {
    let (wide, dtype) = (widened(c, x)?, c.dtype(x));
    let axes: Vec<usize> = (first..c.rank(x)).collect();
    let mean = c.reduce(Reduce::Mean, wide, &axes)?;
    let centred = c.binary(Binary::Sub, wide, mean)?;
    let [standard, deviation] = rescale(c, centred, first)?;
    Ok([c.cast(standard, dtype)?, mean, deviation])
}

fn layer(c: &mut Call) -> Built {
    let [x, scale] = c.inputs()?;
    let axis = c.axis(x, -1)?;
    let [standard, mean, deviation] = standardize(c, x, axis)?;
    c.extra_outputs = vec![mean, c.unary(Unary::Reciprocal, deviation)?];
    let scaled = c.binary(Binary::Mul, standard, scale)?;
    c.optional(2).map_or(Ok(scaled), |shift| c.binary(Binary::Add, scaled, shift))
}

pub(super) fn root_mean_square(c: &mut Call) -> Built {
    let [x, scale] = c.inputs()?;
    let (axis, wide, dtype) = (c.axis(x, -1)?, widened(c, x)?, c.dtype(scale));
    let [unit, _] = rescale(c, wide, axis)?;
    let unit = c.cast(unit, dtype)?;
    c.binary(Binary::Mul, unit, scale)
}

fn instance(c: &mut Call) -> Built {
    let [x, scale, shift] = c.inputs()?;
    let [standard, ..] = standardize(c, x, 2)?;
    per_channel(c, standard, scale, shift)
}

fn group(c: &mut Call) -> Built {
    let [x, scale, shift] = c.inputs()?;
    let (shape, groups) = (c.shape(x), length(c.int("num_groups")?.unwrap_or(0))?);
    ensure!(
        groups > 0 && shape.get(1).is_some_and(|channels| channels.is_multiple_of(groups)),
        "the channels of {shape:?} do not divide into {groups} groups"
    );
    let grouped =
        c.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
    let [standard, ..] = standardize(c, grouped, 2)?;
    // Before opset 21 there is a scale for each group.
    let standard = if c.opset >= 21 { c.reshape(standard, &shape)? } else { standard };
    let result = per_channel(c, standard, scale, shift)?;
    c.reshape(result, &shape)
}

fn mean_variance(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let axes = crate::shape::axes(c.ints("axes")?.unwrap_or(&[0, 2, 3]), c.rank(x))?;
    let dtype = c.dtype(x);
    let [x, factor] = super::reductions::prescale(c, x, &axes)?;
    let mean = c.reduce(Reduce::Mean, x, &axes)?;
    let centred = c.binary(Binary::Sub, x, mean)?;
    let squares = c.binary(Binary::Mul, centred, centred)?;
    let variance = c.reduce(Reduce::Mean, squares, &axes)?;
    let deviation = c.unary(Unary::Sqrt, variance)?;
    let epsilon = c.with_scalar(Binary::Mul, factor, 1e-9)?;
    let deviation = c.binary(Binary::Add, deviation, epsilon)?;
    let standard = c.binary(Binary::Div, centred, deviation)?;
    c.cast(standard, dtype)
}

fn lp(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let (axes, dtype) = ([c.axis(x, -1)?], c.dtype(x));
    let [x, _] = super::reductions::prescale(c, x, &axes)?;
    let norm = match c.int("p")?.unwrap_or(2) {
        1 => super::reductions::l1(c, x, &axes)?,
        2 => super::reductions::l2(c, x, &axes)?,
        p => return Err(format!("p is {p}, not 1 or 2")),
    };
    // A line of zeros stays zero. Any other has been scaled far above this.
    let norm = c.with_scalar(Binary::Max, norm, f32::MIN_POSITIVE)?;
    let unit = c.binary(Binary::Div, x, norm)?;
    c.cast(unit, dtype)
}

fn local_response(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let (shape, size) = (c.shape(x), length(c.int("size")?.unwrap_or(0))?);
    ensure!(shape.len() >= 2 && (1..=4096).contains(&size), "its size or its input is invalid");
    let (alpha, beta) = (c.float_or("alpha", 1e-4)?, c.float_or("beta", 0.75)?);
    let bias = c.float_or("bias", 1.0)?;
    // The mean over neighbouring channels is a pooling whose rows are the channels.
    let pixels = shape[2..].iter().product();
    let squares = c.binary(Binary::Mul, x, x)?;
    let squares = c.reshape(squares, &[shape[0], 1, shape[1], pixels])?;
    let rows = Window1d { size, pads: [(size - 1) / 2, size / 2], ..Window1d::POINT };
    let mean = c.pool(
        squares,
        ([Window1d::POINT, rows, Window1d::POINT], [1, shape[1], pixels]),
        Some(true),
    )?;
    let mut divisor = c.reshape(mean, &shape)?;
    for (function, value) in [(Binary::Mul, alpha), (Binary::Add, bias), (Binary::Pow, beta)] {
        divisor = c.with_scalar(function, divisor, value)?;
    }
    c.binary(Binary::Div, x, divisor)
}
