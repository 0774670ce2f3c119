//! Element-wise operators, means and softmax.

use cloister_graph::{Attribute, DType};

use super::fixed_point::{bounds, factor};
use super::flatbuffer::Read;
use super::tensors::{Form, TO_NATIVE};
use super::{Call, DEQUANTIZE, Define, Translation};

type Defined = Read<(String, Form)>;

pub(super) const OPERATORS: &[(i32, &str, Define)] = &[
    (0, "ADD", add),
    (DEQUANTIZE, "DEQUANTIZE", |t, call| clamp(t, call, None)),
    (14, "LOGISTIC", |t, call| unary(t, call, "Sigmoid", &[])),
    (18, "MUL", multiply),
    (19, "RELU", |t, call| clamp(t, call, Some([0.0, f32::INFINITY]))),
    (21, "RELU6", |t, call| clamp(t, call, Some([0.0, 6.0]))),
    (25, "SOFTMAX", softmax),
    (28, "TANH", |t, call| unary(t, call, "Tanh", &[])),
    (40, "MEAN", mean),
    (41, "SUB", |t, call| binary(t, call, "Sub", bounds(call, 0)?)),
    (42, "DIV", |t, call| binary(t, call, "Div", bounds(call, 0)?)),
    (54, "PRELU", parametric_relu),
    (55, "MAXIMUM", |t, call| binary(t, call, "Max", None)),
    (57, "MINIMUM", |t, call| binary(t, call, "Min", None)),
    (98, "LEAKY_RELU", leaky_relu),
    (114, "QUANTIZE", |t, call| clamp(t, call, None)),
    (117, "HARD_SWISH", |t, call| unary(t, call, "HardSwish", &[])),
    (152, "RELU_0_TO_1", |t, call| clamp(t, call, Some([0.0, 1.0]))),
];

/// An addition shifts its operands this far to the left, to keep their fractions.
const HEADROOM: f64 = (1 << 20) as f64;

/// The scales of the first `N` inputs and of the result, if all are quantized.
fn scales<const N: usize>(call: &Call) -> Option<([f32; N], f32)> {
    let own: Option<Vec<f32>> =
        (0..N).map(|at| Some(call.optional(at)?.quantization()?.scale)).collect();
    Some((own?.try_into().ok()?, call.output.quantization()?.scale))
}

fn unary(
    t: &mut Translation,
    call: &Call,
    operator: &str,
    attributes: &[(&str, Attribute)],
) -> Defined {
    let x = t.real(call.input(0)?, call.form())?;
    let result = t.out.node_with(operator, &[&x], attributes);
    Ok((t.finish(result, call.output, None)?, call.form()))
}

fn clamp(t: &mut Translation, call: &Call, bounds: Option<[f32; 2]>) -> Defined {
    let (x, form) = (call.input(0)?, call.form());
    let Some(([from], to)) = scales(call) else {
        let x = t.real(x, form)?;
        return Ok((t.finish(x, call.output, bounds)?, form));
    };
    let steps = t.steps(x, form)?;
    let steps = t.out.cast(&steps, DType::Int32);
    Ok((
        t.finish_sums(
            &steps,
            (&[factor(f64::from(from) / f64::from(to))], 0),
            call.output,
            bounds,
        )?,
        form,
    ))
}

fn binary(t: &mut Translation, call: &Call, operator: &str, bounds: Option<[f32; 2]>) -> Defined {
    let (a, b) = (t.real(call.input(0)?, call.form())?, t.real(call.input(1)?, call.form())?);
    let result = t.out.node(operator, &[&a, &b]);
    Ok((t.finish(result, call.output, bounds)?, call.form()))
}

fn add(t: &mut Translation, call: &Call) -> Defined {
    let (bounds, form) = (bounds(call, 0)?, call.form());
    let Some((from, to)) = scales::<2>(call) else { return binary(t, call, "Add", bounds) };
    let common = 2.0 * f64::from(from[0].max(from[1]));
    let mut terms = Vec::new();
    for (position, scale) in from.into_iter().enumerate() {
        let steps = t.steps(call.input(position)?, form)?;
        let shifted = t.out.times(&steps, HEADROOM as f32);
        let shifted = t.out.cast(&shifted, DType::Int32);
        terms.push(t.rescale(&shifted, &[factor(f64::from(scale) / common)], 0));
    }
    let sum = t.out.node("Add", &[&terms[0], &terms[1]]);
    Ok((
        t.finish_sums(
            &sum,
            (&[factor(common / (HEADROOM * f64::from(to)))], 0),
            call.output,
            bounds,
        )?,
        form,
    ))
}

fn multiply(t: &mut Translation, call: &Call) -> Defined {
    let (bounds, form) = (bounds(call, 0)?, call.form());
    let Some(([first, second], to)) = scales(call) else { return binary(t, call, "Mul", bounds) };
    let (a, b) = (t.steps(call.input(0)?, form)?, t.steps(call.input(1)?, form)?);
    let product = t.out.node("Mul", &[&a, &b]);
    let product = t.out.cast(&product, DType::Int32);
    Ok((
        t.finish_sums(&product, (&[factor((first * second / to).into())], 0), call.output, bounds)?,
        form,
    ))
}

fn leaky_relu(t: &mut Translation, call: &Call) -> Defined {
    let alpha: f32 = call.options.value(0, 0.0)?;
    match scales(call) {
        Some(([from], to)) => two_slopes(t, call, [from / to, from * alpha / to], None),
        None => unary(t, call, "LeakyRelu", &[("alpha", Attribute::Float(alpha))]),
    }
}

fn parametric_relu(t: &mut Translation, call: &Call) -> Defined {
    let Some(([from, alpha], to)) = scales(call) else { return binary(t, call, "PRelu", None) };
    let slopes = t.steps(call.input(1)?, call.form())?;
    two_slopes(t, call, [from / to, from * alpha / to], Some(&slopes))
}

/// Steps above zero times the first factor, and those below times the second and any `slopes`.
fn two_slopes(
    t: &mut Translation,
    call: &Call,
    factors: [f32; 2],
    slopes: Option<&str>,
) -> Defined {
    let steps = t.steps(call.input(0)?, call.form())?;
    let above = t.out.node("Relu", &[&steps]);
    let mut below = t.out.node("Sub", &[&steps, &above]);
    if let Some(slopes) = slopes {
        below = t.out.node("Mul", &[&below, slopes]);
    }
    let [above, below] = [(above, factors[0]), (below, factors[1])].map(|(side, real)| {
        let side = t.out.cast(&side, DType::Int32);
        let side = t.rescale(&side, &[factor(real.into())], 0);
        t.out.cast(&side, DType::Float32)
    });
    let sum = t.out.node("Add", &[&above, &below]);
    Ok((t.finish_steps(sum, call.output, None)?, call.form()))
}

fn mean(t: &mut Translation, call: &Call) -> Defined {
    let (x, keeps_axes) = (call.input(0)?, call.options.flag(0)?);
    let rank = x.shape.len().max(1) as i64;
    let mut axes: Vec<usize> =
        call.integers(1)?.iter().map(|axis| axis.rem_euclid(rank) as usize).collect();
    axes.sort_unstable();
    axes.dedup();
    // Without its pixels, an image is the same in both forms.
    let form = if rank == 4 && (keeps_axes || axes == [1, 2]) { x.form() } else { Form::Native };
    let own = axes.iter().map(|&axis| if form == Form::Planar { TO_NATIVE[axis] } else { axis });
    let own = t.out.constant(DType::Int64, &[axes.len()], own);
    let keep = [("keepdims", Attribute::Int(keeps_axes.into()))];
    let dims = x.dims();
    let fixed = |&axis: &usize| {
        x.shape.get(axis).filter(|&&len| len > 0 && dims[axis] == cloister_graph::Dim::Fixed(len))
    };
    let result = match (scales(call), axes.iter().map(fixed).product::<Option<usize>>()) {
        (Some(([from], to)), Some(count)) => {
            let steps = t.steps(x, form)?;
            let sum = t.out.node_with("ReduceSum", &[&steps, &own], &keep);
            let sum = t.out.cast(&sum, DType::Int32);
            let (multiplier, shift) = factor(f64::from(from) / f64::from(to));
            let spare = i64::from(count.ilog2()).min(31 + shift);
            t.finish_sums(
                &sum,
                (&[((multiplier << spare) / count as i64, shift - spare)], 0),
                call.output,
                None,
            )
        }
        _ => {
            let x = t.real(x, form)?;
            let mean = t.out.node_with("ReduceMean", &[&x, &own], &keep);
            t.finish(mean, call.output, None)
        }
    };
    Ok((result?, if keeps_axes { form } else { Form::Native }))
}

fn softmax(t: &mut Translation, call: &Call) -> Defined {
    let x = t.real(call.input(0)?, Form::Native)?;
    let scores = t.out.times(&x, call.options.value(0, 0.0)?);
    let shares = t.out.node("Softmax", &[&scores]);
    Ok((t.finish(shares, call.output, None)?, Form::Native))
}
