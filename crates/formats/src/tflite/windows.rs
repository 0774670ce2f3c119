//! Convolutions, dense layers and pooling.

use cloister_graph::{Attribute, DType};

use super::fixed_point::{bounds, factor};
use super::flatbuffer::ReadResult;
use super::tensors::{TO_NCHW, TensorLayout, TfliteTensor};
use super::{OperatorCall, Translate, Translator};

pub(super) const OPERATORS: &[(i32, &str, Translate)] = &[
    (1, "AVERAGE_POOL_2D", average_pool),
    (3, "CONV_2D", |t, call| convolution(t, call, call.input(1)?, 3)),
    (4, "DEPTHWISE_CONV_2D", depthwise),
    (9, "FULLY_CONNECTED", dense),
    (17, "MAX_POOL_2D", max_pool),
];

type Attributes = Vec<(&'static str, Attribute)>;

/// A width in field `number` and a height in the next, as ONNX's height and width.
fn pair(call: &OperatorCall, number: u16) -> ReadResult<Attribute> {
    let value = |number| call.options.value(number, 1_i32).map(i64::from);
    Ok(Attribute::Ints(vec![value(number + 1)?, value(number)?]))
}

fn window(call: &OperatorCall) -> ReadResult<Attributes> {
    let padding = if call.options.flag(0)? { "VALID" } else { "SAME_UPPER" };
    Ok(vec![("auto_pad", Attribute::Text(padding.into())), ("strides", pair(call, 1)?)])
}

/// Depthwise filters are `[1, height, width, outputs]`, while a convolution's start with the
/// outputs.
fn depthwise(t: &mut Translator, call: &OperatorCall) -> ReadResult<(String, TensorLayout)> {
    let filters = call.input(1)?;
    let (Some(weight), &[1, height, width, outputs]) = (&filters.data, &filters.shape[..]) else {
        return Err("its filters are not a constant of four axes".into());
    };
    let shape = vec![outputs, height, width, 1];
    let data = Some(weight.clone().transposed(&TO_NCHW).reshaped(shape.clone()));
    convolution(t, call, &TfliteTensor { shape, data, axis: 0, ..filters.clone() }, 4)
}

/// `activation` is the number of the option for the fused activation. Those for dilation follow it.
fn convolution(
    t: &mut Translator,
    call: &OperatorCall,
    filters: &TfliteTensor,
    activation: u16,
) -> ReadResult<(String, TensorLayout)> {
    let (&[_, _, _, channels], &[_, _, _, depth @ (1..)]) =
        (&call.input(0)?.shape[..], &filters.shape[..])
    else {
        return Err("its input or its filters do not have four axes".into());
    };
    let mut attributes = window(call)?;
    attributes.extend([
        ("dilations", pair(call, activation + 1)?),
        ("group", Attribute::Int((channels / depth) as i64)),
    ]);
    let result = product(
        t,
        call,
        (filters, TensorLayout::Nchw),
        bounds(call, activation)?,
        |t, is_integer, operands| {
            t.out.node_with(if is_integer { "ConvInteger" } else { "Conv" }, operands, &attributes)
        },
    );
    Ok((result?, TensorLayout::Nchw))
}

fn dense(t: &mut Translator, call: &OperatorCall) -> ReadResult<(String, TensorLayout)> {
    let (filters, keeps_axes) = (call.input(1)?, call.options.flag(2)?);
    let (&[_, depth], false) = (&filters.shape[..], call.options.flag(1)?) else {
        return Err("its weights are not a plain matrix".into());
    };
    let result = product(
        t,
        call,
        (filters, TensorLayout::Native),
        bounds(call, 0)?,
        |t, is_integer, operands| {
            let rows = if keeps_axes {
                operands[0].into()
            } else {
                t.out.with_lists("Reshape", operands[0], &[&[-1, depth as i64]])
            };
            let columns = t.out.transpose(operands[1], &[1, 0]);
            t.out.node(
                if is_integer { "MatMulInteger" } else { "MatMul" },
                &[&[&rows[..], &columns], &operands[2..]].concat(),
            )
        },
    );
    Ok((result?, TensorLayout::Native))
}

/// Translates a convolution or a dense layer with its bias and requantization. `multiply` is told
/// whether to work in integers, and gets the input, the filters and, if so, their zero points.
fn product(
    t: &mut Translator,
    call: &OperatorCall,
    (filters, layout): (&TfliteTensor, TensorLayout),
    bounds: Option<[f32; 2]>,
    multiply: impl FnOnce(&mut Translator, bool, &[&str]) -> String,
) -> ReadResult<String> {
    let (x, bias) = (call.input(0)?, call.optional(2));
    let (Some(from), Some(to), false) =
        (x.quantization(), call.output.quantization(), filters.scales.is_empty())
    else {
        let operands = [t.dequantized(x, layout)?, t.dequantized(filters, layout)?];
        let mut sums = multiply(t, false, &[&operands[0], &operands[1]]);
        if let Some(bias) = bias {
            let bias = t.dequantized(bias, layout)?;
            sums = t.out.node("Add", &[&sums, &bias]);
        }
        return t.finish(sums, call.output, bounds);
    };
    let is_common = filters.zeros.iter().all(|&zero| zero == filters.zeros[0]);
    let zeros = [
        t.list(x.dtype, &x.zeros),
        t.list(filters.dtype, if is_common { &filters.zeros[..1] } else { &filters.zeros }),
    ];
    let operands = [t.stored(x, layout)?, t.stored(filters, layout)?];
    let mut sums = multiply(t, true, &[&operands[0], &operands[1], &zeros[0], &zeros[1]]);
    if let Some(bias) = bias {
        let bias = t.stored(bias, layout)?;
        sums = t.out.node("Add", &[&sums, &bias]);
    }
    // A dense layer rounds once, and a convolution twice.
    if layout == TensorLayout::Native {
        let scale = |&own: &f32| f64::from(from.scale) * f64::from(own) / f64::from(to.scale);
        let scales: Vec<f64> = filters.scales.iter().map(scale).collect();
        return t.finish_sums_once(&sums, &scales, call.output, bounds);
    }
    // The older kernels, for uint8, multiply the two scales in single precision.
    let product = |scale: f32| match x.dtype {
        DType::Uint8 => f64::from(from.scale * scale),
        _ => f64::from(from.scale) * f64::from(scale),
    };
    let factors: Vec<_> =
        filters.scales.iter().map(|&scale| factor(product(scale) / f64::from(to.scale))).collect();
    t.finish_sums(&sums, (&factors, 2), call.output, bounds)
}

fn pool(t: &mut Translator, call: &OperatorCall, operator: &str, x: &str) -> ReadResult<String> {
    let mut attributes = window(call)?;
    attributes.push(("kernel_shape", pair(call, 3)?));
    Ok(t.out.node_with(operator, &[x], &attributes))
}

fn max_pool(t: &mut Translator, call: &OperatorCall) -> ReadResult<(String, TensorLayout)> {
    let result = t.move_elements(call, (TensorLayout::Nchw, bounds(call, 5)?), |t, x| {
        pool(t, call, "MaxPool", x)
    });
    Ok((result?, TensorLayout::Nchw))
}

fn average_pool(t: &mut Translator, call: &OperatorCall) -> ReadResult<(String, TensorLayout)> {
    let (x, bounds) = (call.input(0)?, bounds(call, 5)?);
    let Some(quantization) = x.quantization() else {
        let x = t.dequantized(x, TensorLayout::Nchw)?;
        let mean = pool(t, call, "AveragePool", &x)?;
        return Ok((t.finish(mean, call.output, bounds)?, TensorLayout::Nchw));
    };
    // The stored integers are averaged. The nudge takes halves away from zero.
    let integers = t.stored(x, TensorLayout::Nchw)?;
    let integers = t.out.cast(&integers, DType::Float32);
    let mean = pool(t, call, "AveragePool", &integers)?;
    let nudged = t.out.times(&mean, 1.0 + 4.0 * f32::EPSILON);
    let rounded = t.out.node("Round", &[&nudged]);
    let centred = t.out.with_floats("Sub", &rounded, &[quantization.zero_point as f32]);
    Ok((t.finish_centred(centred, call.output, bounds)?, TensorLayout::Nchw))
}
