//! Sampling an image at computed coordinates.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::{Problem, ensure};
use crate::{Binary, DType, Unary, ValueId};

pub(super) const OPERATORS: &[Operator] =
    &[("GridSample", grid_sample, "2-D; linear or nearest; no reflection")];

/// The entries of an axis of `len` that coordinates from -1 to 1 fall on, each with its weight.
fn taps(c: &mut Call, coordinates: ValueId, len: usize) -> Result<Vec<[ValueId; 2]>, Problem> {
    let last = len as f32 - 1.0;
    let span = if c.flag("align_corners", false)? { last } else { len as f32 };
    let at = c.with_scalar(Binary::Mul, coordinates, span / 2.0)?;
    let mut at = c.with_scalar(Binary::Add, at, last / 2.0)?;
    match c.text("padding_mode")?.unwrap_or("zeros") {
        "zeros" => {}
        "border" => at = c.unary(Unary::Clamp { min: 0.0, max: last }, at)?,
        other => return Err(format!("padding_mode {other:?} is not supported")),
    }
    let neighbours = match c.text("mode")?.unwrap_or("linear") {
        "nearest" => vec![[c.unary(Unary::Round, at)?, c.scalar(at, 1.0)?]],
        "linear" | "bilinear" => {
            let below = c.unary(Unary::Floor, at)?;
            let above = c.with_scalar(Binary::Add, below, 1.0)?;
            vec![
                [below, c.binary(Binary::Sub, above, at)?],
                [above, c.binary(Binary::Sub, at, below)?],
            ]
        }
        other => return Err(format!("mode {other:?} is not supported")),
    };
    let tap = |[position, weight]: [ValueId; 2]| {
        let inside = c.unary(Unary::Quantize { zero: 0.0, min: 0.0, max: last }, position)?;
        let (counts, zero) = (c.binary(Binary::Equal, inside, position)?, c.scalar(at, 0.0)?);
        Ok([c.cast(inside, DType::Int64)?, c.select(counts, weight, zero)?])
    };
    neighbours.into_iter().map(tap).collect()
}

fn grid_sample(c: &mut Call) -> Built {
    let [x, grid] = c.inputs()?;
    let (&[batch, channels, height, width], &[own, rows, columns, 2]) =
        (&c.shape(x)[..], &c.shape(grid)[..])
    else {
        return Err("only 2-D is supported".into());
    };
    let dtype = c.dtype(x);
    ensure!(
        own == batch && dtype.is_float() && height * width > 0,
        "its grid does not fit its input"
    );
    let grid = c.cast(grid, dtype)?;
    let (across, down) = (c.slice(grid, 3, 0, 1, 1)?, c.slice(grid, 3, 1, 1, 1)?);
    let (across, down) = (taps(c, across, width)?, taps(c, down, height)?);
    let pixels = c.transpose(x, &[0, 2, 3, 1])?;
    let pixels = c.reshape(pixels, &[batch * height * width, channels])?;
    let (images, mut sum) = (c.positions(&[batch, 1, 1, 1], 0)?, c.scalar(x, 0.0)?);
    for ([y, first], [x, second]) in down.iter().flat_map(|&y| across.iter().map(move |&x| (y, x)))
    {
        let offsets = c.offsets(&[batch, height, width], &[images, y, x])?;
        let offsets = c.reshape(offsets, &[batch, rows, columns])?;
        let (picked, weight) =
            (c.gather(pixels, 0, offsets)?, c.binary(Binary::Mul, first, second)?);
        let term = c.binary(Binary::Mul, picked, weight)?;
        sum = c.binary(Binary::Add, sum, term)?;
    }
    c.transpose(sum, &[0, 3, 1, 2])
}
