//! Operators that gather, scatter, sort or mask by index.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::shape::{self, length};
use crate::{Binary, DType, Reduce, ValueId};

const FIXED: &str = "the count is a constant, or follows from shapes";

pub(super) const OPERATORS: &[Operator] = &[
    ("EyeLike", eye, ""),
    ("Gather", gather, ""),
    ("GatherElements", gather_elements, ""),
    ("GatherND", gather_nd, ""),
    ("Hardmax", hardmax, ""),
    ("OneHot", one_hot, FIXED),
    ("Scatter", scatter_elements, ""),
    ("ScatterElements", scatter_elements, ""),
    ("ScatterND", scatter_nd, ""),
    ("TopK", top_k, FIXED),
    ("Trilu", triangle, ""),
];

fn gather(c: &mut Call) -> Built {
    let [x, indices] = c.inputs()?;
    let axis = c.axis(x, 0)?;
    c.gather(x, axis, indices)
}

fn gather_elements(c: &mut Call) -> Built {
    let [x, indices] = c.inputs()?;
    let axis = c.axis(x, 0)?;
    c.gather_elements(x, axis, indices)
}

/// Turns the index tuples along the last axis of `indices` into flat offsets. Also returns how many
/// leading axes of `x` they span.
fn tuple_offsets(
    c: &mut Call,
    [x, indices]: [ValueId; 2],
    batch: usize,
) -> Result<(ValueId, usize), Problem> {
    let (from, mut shape) = (c.shape(x), c.shape(indices));
    let width = shape.pop().unwrap_or(0);
    ensure!(
        width > 0 && batch + width <= from.len() && shape.starts_with(&from[..batch]),
        "indices of shape {:?} do not fit {from:?}",
        c.shape(indices)
    );
    let coordinate = |axis: usize| match axis.checked_sub(batch) {
        None => c.positions(&shape, axis),
        Some(entry) => {
            c.slice(indices, shape.len(), entry, 1, 1).and_then(|x| c.reshape(x, &shape))
        }
    };
    let coordinates: Vec<ValueId> = (0..batch + width).map(coordinate).collect::<Result<_, _>>()?;
    Ok((c.offsets(&from[..batch + width], &coordinates)?, batch + width))
}

fn gather_nd(c: &mut Call) -> Built {
    let ([x, indices], batch) = (c.inputs()?, length(c.int("batch_dims")?.unwrap_or(0))?);
    let ((offsets, rank), shape) = (tuple_offsets(c, [x, indices], batch)?, c.shape(x));
    let rows = c.reshape(x, &[&[shape[..rank].iter().product()], &shape[rank..]].concat())?;
    c.gather(rows, 0, offsets)
}

fn reduction(c: &Call) -> Result<Option<Binary>, Problem> {
    Ok(Some(match c.text("reduction")?.unwrap_or("none") {
        "none" => return Ok(None),
        "add" => Binary::Add,
        "mul" => Binary::Mul,
        "max" => Binary::Max,
        "min" => Binary::Min,
        other => return Err(format!("reduction {other:?} is unknown")),
    }))
}

fn scatter_elements(c: &mut Call) -> Built {
    let [x, indices, updates] = c.inputs()?;
    let (axis, rank, function) = (c.axis(x, 0)?, c.rank(x), reduction(c)?);
    let offsets = c.element_offsets(x, axis, indices)?;
    c.scatter((x, rank), offsets, updates, function)
}

fn scatter_nd(c: &mut Call) -> Built {
    let ([x, indices, updates], function) = (c.inputs()?, reduction(c)?);
    let (offsets, rank) = tuple_offsets(c, [x, indices], 0)?;
    c.scatter((x, rank), offsets, updates, function)
}

fn top_k(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let count = length(c.int("k")?.map_or_else(|| c.constant_int(1), Ok)?)?;
    let (axis, descending) = (c.axis(x, -1)?, c.flag("largest", true)?);
    // Sorted is a valid order either way.
    c.attribute("sorted");
    let positions = c.argsort(x, axis, count, descending)?;
    c.extra_outputs = vec![positions];
    c.gather_elements(x, axis, positions)
}

/// Compares each column's number with its row's plus `shift`, in the last two axes of `shape`.
pub(super) fn diagonal(c: &mut Call, shape: &[usize], comparison: Binary, shift: ValueId) -> Built {
    let matrix = shape.last_chunk::<2>().ok_or("its input is not a matrix")?;
    let (rows, columns) = (c.positions(matrix, 0)?, c.positions(matrix, 1)?);
    let rows = c.binary(Binary::Add, rows, shift)?;
    c.binary(comparison, columns, rows)
}

fn triangle(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let shift = match c.optional(1) {
        Some(shift) => c.reshape(shift, &[])?,
        None => c.int64(0_i64)?,
    };
    let side = if c.flag("upper", true)? { Binary::GreaterOrEqual } else { Binary::LessOrEqual };
    let shape = c.shape(x);
    let (kept, zero) = (diagonal(c, &shape, side, shift)?, c.scalar(x, 0.0)?);
    c.select(kept, x, zero)
}

fn eye(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let dtype = c.int("dtype")?.map_or(Ok(c.dtype(x)), DType::from_onnx)?;
    let (shift, shape) = (c.int("k")?.unwrap_or(0), c.shape(x));
    let shift = c.int64(shift)?;
    let ones = diagonal(c, &shape, Binary::Equal, shift)?;
    c.cast(ones, dtype)
}

fn one_hot(c: &mut Call) -> Built {
    let [indices, _, values] = c.inputs()?;
    let (depth, mut shape) = (length(c.constant_int(1)?)?, c.shape(indices));
    let axis = shape::axis(c.int("axis")?.unwrap_or(-1), shape.len() + 1)?;
    ensure!(c.shape(values) == [2], "it needs one value for off and one for on");
    shape.insert(axis, 1);
    let indices = c.reshape(indices, &shape)?;
    let indices = c.cast(indices, DType::Int64)?;
    shape[axis] = depth;
    let from_start = c.positions(&shape, axis)?;
    let from_end = c.with_scalar(Binary::Sub, from_start, depth)?;
    let hits = [
        c.binary(Binary::Equal, indices, from_start)?,
        c.binary(Binary::Equal, indices, from_end)?,
    ];
    let hit = c.binary(Binary::Or, hits[0], hits[1])?;
    let (off, on) = (c.slice(values, 0, 0, 1, 1)?, c.slice(values, 0, 1, 1, 1)?);
    c.select(hit, on, off)
}

fn hardmax(c: &mut Call) -> Built {
    super::normalization::along_axis(c, c.input(0)?, |c, x, axis| {
        let (shape, dtype) = (c.shape(x), c.dtype(x));
        let (best, all) =
            (c.reduce(Reduce::ArgMax { last: false }, x, &[axis])?, c.positions(&shape, axis)?);
        let hit = c.binary(Binary::Equal, best, all)?;
        c.cast(hit, dtype)
    })
}
