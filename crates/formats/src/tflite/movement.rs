//! Operators that rearrange elements, and the arithmetic on shapes that feeds them.

use cloister_graph::{Attribute, DType};

use super::fixed_point::bounds;
use super::flatbuffer::ReadResult;
use super::tensors::{TO_NATIVE, TO_NCHW, TensorLayout};
use super::{OperatorCall, Translate, Translator};

type Translated = ReadResult<(String, TensorLayout)>;

pub(super) const OPERATORS: &[(i32, &str, Translate)] = &[
    (2, "CONCATENATION", concatenate),
    (22, "RESHAPE", reshape),
    (34, "PAD", pad),
    (37, "BATCH_TO_SPACE_ND", batch_to_space),
    (38, "SPACE_TO_BATCH_ND", space_to_batch),
    (39, "TRANSPOSE", transpose),
    (43, "SQUEEZE", squeeze),
    (45, "STRIDED_SLICE", slice),
    (69, "TILE", |t, call| native(t, call, "Tile", &[&call.integers(1)?])),
    (70, "EXPAND_DIMS", |t, call| native(t, call, "Unsqueeze", &[&call.integers(1)?])),
    (77, "SHAPE", shape),
    (83, "PACK", pack),
];

impl Translator {
    /// Applies `f`, which only moves the first input's elements or pads with zeros. If the input
    /// and the result are quantized alike, nothing is dequantized.
    pub(super) fn move_elements(
        &mut self,
        call: &OperatorCall,
        (layout, bounds): (TensorLayout, Option<[f32; 2]>),
        f: impl FnOnce(&mut Self, &str) -> ReadResult<String>,
    ) -> ReadResult<String> {
        let x = call.input(0)?;
        if x.quantization().is_some() && x.quantization() == call.output.quantization() {
            let centred = self.centred(x, layout)?;
            let moved = f(self, &centred)?;
            return self.finish_centred(moved, call.output, bounds);
        }
        let x = self.dequantized(x, layout)?;
        let moved = f(self, &x)?;
        self.finish(moved, call.output, bounds)
    }
}

fn native(t: &mut Translator, call: &OperatorCall, operator: &str, lists: &[&[i64]]) -> Translated {
    let x = t.stored(call.input(0)?, TensorLayout::Native)?;
    Ok((t.out.with_lists(operator, &x, lists), TensorLayout::Native))
}

fn option_list(call: &OperatorCall) -> ReadResult<Vec<i64>> {
    Ok(call
        .options
        .list::<i32>(0)?
        .into_iter()
        .take(cloister_graph::MAX_RANK + 1)
        .map(i64::from)
        .collect())
}

fn reshape(t: &mut Translator, call: &OperatorCall) -> Translated {
    let Some(shape) = call.optional(1).filter(|shape| shape.shape.len() == 1) else {
        return native(t, call, "Reshape", &[&option_list(call)?]);
    };
    let (x, shape) =
        (t.stored(call.input(0)?, TensorLayout::Native)?, t.stored(shape, TensorLayout::Native)?);
    let shape = t.out.cast(&shape, DType::Int64);
    Ok((t.out.node("Reshape", &[&x, &shape]), TensorLayout::Native))
}

fn squeeze(t: &mut Translator, call: &OperatorCall) -> Translated {
    let axes = option_list(call)?;
    native(t, call, "Squeeze", &[&axes[..]][..axes.len().min(1)])
}

fn transpose(t: &mut Translator, call: &OperatorCall) -> Translated {
    let x = t.stored(call.input(0)?, TensorLayout::Native)?;
    Ok((
        t.out.node_with("Transpose", &[&x], &[("perm", Attribute::Ints(call.integers(1)?))]),
        TensorLayout::Native,
    ))
}

fn shape(t: &mut Translator, call: &OperatorCall) -> Translated {
    let x = t.stored(call.input(0)?, TensorLayout::Native)?;
    let shape = t.out.node("Shape", &[&x]);
    Ok((t.out.cast(&shape, call.output.dtype), TensorLayout::Native))
}

fn slice(t: &mut Translator, call: &OperatorCall) -> Translated {
    let mask = |number| call.options.value(number, 0_u32).map(u64::from);
    let (mut starts, mut ends, steps) = (call.integers(1)?, call.integers(2)?, call.integers(3)?);
    if mask(2)? != 0
        || mask(3)? != 0
        || call.options.flag(5)?
        || [starts.len(), ends.len()] != [steps.len(); 2]
        || steps.len() > 8
    {
        return Err("ellipses, new axes and offsets are not supported".into());
    }
    let mut dropped = Vec::new();
    for (axis, &step) in steps.iter().enumerate() {
        let [first, last] = if step > 0 { [0, i64::MAX] } else { [i64::MAX, i64::MIN] };
        let has = |number| mask(number).map(|mask| mask >> axis & 1 == 1);
        if has(0)? {
            starts[axis] = first;
        }
        if has(4)? {
            dropped.push(axis as i64);
            ends[axis] = if starts[axis] == -1 { i64::MAX } else { starts[axis].saturating_add(1) };
        } else if has(1)? {
            ends[axis] = last;
        }
    }
    let axes: Vec<i64> = (0..steps.len() as i64).collect();
    let (part, layout) = native(t, call, "Slice", &[&starts, &ends, &axes, &steps])?;
    Ok((
        if dropped.is_empty() { part } else { t.out.with_lists("Squeeze", &part, &[&dropped]) },
        layout,
    ))
}

fn join(t: &mut Translator, parts: &[String], axis: i64) -> String {
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    t.out.node_with("Concat", &parts, &[("axis", Attribute::Int(axis))])
}

fn pack(t: &mut Translator, call: &OperatorCall) -> Translated {
    let (axis, mut parts) = (i64::from(call.options.value(1, 0_i32)?), Vec::new());
    for position in 0..call.inputs.len() {
        let part = t.stored(call.input(position)?, TensorLayout::Native)?;
        parts.push(t.out.with_lists("Unsqueeze", &part, &[&[axis]]));
    }
    Ok((join(t, &parts, axis), TensorLayout::Native))
}

fn concatenate(t: &mut Translator, call: &OperatorCall) -> Translated {
    let (layout, bounds, mut axis) =
        (call.layout(), bounds(call, 1)?, i64::from(call.options.value(0, 0_i32)?));
    if layout == TensorLayout::Nchw {
        axis = TO_NATIVE[axis.rem_euclid(4) as usize] as i64;
    }
    let is_alike = bounds.is_none()
        && call.inputs.iter().flatten().all(|x| {
            x.dtype == call.output.dtype && x.quantization() == call.output.quantization()
        });
    let read = if is_alike { Translator::stored } else { Translator::dequantized };
    let parts: Vec<String> =
        call.inputs.iter().flatten().map(|x| read(t, x, layout)).collect::<ReadResult<_>>()?;
    let joined = join(t, &parts, axis);
    Ok((if is_alike { joined } else { t.finish(joined, call.output, bounds)? }, layout))
}

fn pad(t: &mut Translator, call: &OperatorCall) -> Translated {
    let (given, rank) = (call.integers(1)?, call.input(0)?.shape.len());
    if given.len() != 2 * rank {
        return Err("it needs two pads for each axis".into());
    }
    let layout = if rank == 4 { TensorLayout::Nchw } else { TensorLayout::Native };
    let order =
        (0..rank).map(|axis| if layout == TensorLayout::Nchw { TO_NCHW[axis] } else { axis });
    let pads = [0, 1]
        .map(|side| order.clone().map(|axis| given[2 * axis + side]).collect::<Vec<_>>())
        .concat();
    Ok((
        t.move_elements(call, (layout, None), |t, x| Ok(t.out.with_lists("Pad", x, &[&pads])))?,
        layout,
    ))
}

/// The rows and columns of a block, the four margins, and the last three lengths of `blocks`.
fn blocking(call: &OperatorCall, blocks: &[usize]) -> ReadResult<([i64; 2], [i64; 4], [i64; 3])> {
    match (call.integers(1)?.try_into(), call.integers(2)?.try_into(), blocks) {
        (Ok(block), Ok(margins), &[_, height, width, channels]) => {
            Ok((block, margins, [height, width, channels].map(|len| len as i64)))
        }
        _ => Err("it takes only images".into()),
    }
}

/// The converter puts this and its inverse around a dilated convolution.
fn space_to_batch(t: &mut Translator, call: &OperatorCall) -> Translated {
    let ([rows, columns], [top, bottom, left, right], [h, w, c]) =
        blocking(call, &call.output.shape)?;
    let moved = t.move_elements(call, (TensorLayout::Native, None), |t, x| {
        let x = t.out.with_lists("Pad", x, &[&[0, top, left, 0, 0, bottom, right, 0]]);
        let x = t.out.with_lists("Reshape", &x, &[&[-1, h, rows, w, columns, c]]);
        let x = t.out.transpose(&x, &[2, 4, 0, 1, 3, 5]);
        Ok(t.out.with_lists("Reshape", &x, &[&[-1, h, w, c]]))
    });
    Ok((moved?, TensorLayout::Native))
}

fn batch_to_space(t: &mut Translator, call: &OperatorCall) -> Translated {
    let ([rows, columns], [top, bottom, left, right], [h, w, c]) =
        blocking(call, &call.input(0)?.shape)?;
    let (height, width) = (h.saturating_mul(rows), w.saturating_mul(columns));
    let (x, layout) = native(t, call, "Reshape", &[&[rows, columns, -1, h, w, c]])?;
    let x = t.out.transpose(&x, &[2, 3, 0, 4, 1, 5]);
    let x = t.out.with_lists("Reshape", &x, &[&[-1, height, width, c]]);
    let ends = [height.saturating_sub(bottom), width.saturating_sub(right)];
    Ok((t.out.with_lists("Slice", &x, &[&[top, left], &ends, &[1, 2]]), layout))
}
