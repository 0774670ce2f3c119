//! Operators that slice, join, pad and reorder tensors.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::ensure;
use crate::shape::{self, around, length, lengths};
use crate::{Attribute, ValueId};

const FIXED: &str = "sizes and positions may depend on input shapes, not on input values";

pub(super) const OPERATORS: &[Operator] = &[
    ("Concat", concat, ""),
    ("DepthToSpace", depth_to_space, ""),
    ("Pad", pad, FIXED),
    ("Slice", slice, FIXED),
    ("SpaceToDepth", space_to_depth, ""),
    ("Split", split, FIXED),
    ("Tile", tile, FIXED),
    ("Transpose", transpose, ""),
];

fn concat(c: &mut Call) -> Built {
    let parts = c.all_inputs()?;
    let axis = c.axis(parts[0], 1)?;
    c.concat(&parts, axis)
}

fn transpose(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let order = c.ints("perm")?.map_or_else(|| Ok((0..c.rank(x)).rev().collect()), lengths)?;
    c.transpose(x, &order)
}

/// The axes that input or attribute `axes` lists, or else the first `count`.
fn listed_axes(c: &Call, x: ValueId, position: usize, count: usize) -> Result<Vec<usize>, String> {
    let axes = c.list("axes", position)?.unwrap_or_else(|| (0..count as i64).collect());
    shape::axes(&axes, c.rank(x))
}

fn slice(c: &mut Call) -> Built {
    let mut x = c.input(0)?;
    let (starts, ends) = (c.required_list("starts", 1)?, c.required_list("ends", 2)?);
    let axes = listed_axes(c, x, 3, starts.len())?;
    let steps = c.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let lens = [ends.len(), axes.len(), steps.len()];
    ensure!(lens == [starts.len(); 3], "its starts, ends, axes and steps differ in length");
    for (index, axis) in axes.into_iter().enumerate() {
        let (extent, step) = (c.shape(x)[axis] as i64, steps[index]);
        ensure!(step != 0, "a step is zero");
        let from_start = |at: i64| if at < 0 { at + extent } else { at };
        let (start, end) = (from_start(starts[index]), from_start(ends[index]));
        let (first, span) = if step > 0 {
            (start.clamp(0, extent), end.clamp(0, extent) - start.clamp(0, extent))
        } else {
            let first = start.max(0).min(extent - 1);
            (first, first - end.clamp(-1, extent))
        };
        let count = (span.max(0) as u64).div_ceil(step.unsigned_abs());
        x = c.slice(x, axis, first.max(0) as usize, step, count as usize)?;
    }
    Ok(x)
}

fn split(c: &mut Call) -> Built {
    let x = c.input(0)?;
    let (axis, count) = (c.axis(x, 0)?, c.output_count());
    let extent = c.shape(x)[axis];
    let stated = c.int("num_outputs")?;
    ensure!(
        count > 0 && stated.is_none_or(|n| n == count as i64),
        "it has no outputs, or num_outputs does not match them"
    );
    let sizes = match c.list("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => lengths(&sizes)?,
        None => {
            let size = extent.div_ceil(count);
            (0..count).map(|part| size.min(extent.saturating_sub(part * size))).collect()
        }
    };
    ensure!(
        sizes.len() == count && sizes.iter().sum::<usize>() == extent,
        "its {count} parts do not add up to {extent}"
    );
    let mut first = 0;
    for size in sizes {
        let part = c.slice(x, axis, first, 1, size)?;
        c.extra_outputs.push(part);
        first += size;
    }
    Ok(c.extra_outputs.remove(0))
}

fn tile(c: &mut Call) -> Built {
    let mut x = c.input(0)?;
    let repeats = lengths(&c.required_list("repeats", 1)?)?;
    ensure!(repeats.len() == c.rank(x), "it needs one count for each axis");
    for (axis, times) in repeats.into_iter().enumerate() {
        let mut shape = c.shape(x);
        let [outer, extent, inner] = around(&shape, axis);
        x = c.reshape(x, &[outer, 1, extent * inner])?;
        x = c.expand(x, &[outer, times, extent * inner])?;
        shape[axis] *= times;
        x = c.reshape(x, &shape)?;
    }
    Ok(x)
}

fn pad(c: &mut Call) -> Built {
    let mut x = c.input(0)?;
    let pads = c.required_list("pads", 1)?;
    let axes = listed_axes(c, x, 3, c.rank(x))?;
    ensure!(pads.len() == 2 * axes.len(), "it needs two pads for each axis");
    let mode = c.text("mode")?.unwrap_or("constant");
    let value = match (c.optional(2).filter(|&value| c.len(value) > 0), c.attribute("value")) {
        (Some(value), _) => c.reshape(value, &[])?,
        (None, Some(&Attribute::Float(value))) => c.scalar(x, value)?,
        (None, _) => c.scalar(x, 0.0)?,
    };
    for (index, &axis) in axes.iter().enumerate() {
        let (before, after) = (pads[index], pads[axes.len() + index]);
        // Negative pads remove entries.
        let cut = |pad: i64| length(pad.min(0).saturating_neg());
        let kept = c.shape(x)[axis].checked_sub(cut(before)? + cut(after)?);
        let extent = kept.ok_or("it removes more than there is")?;
        x = c.slice(x, axis, cut(before)?, 1, extent)?;
        let mut margin = |count: i64, leading: bool| {
            let mut shape = c.shape(x);
            let count = length(count.max(0))?;
            shape[axis] = count;
            let edge = if leading { 0 } else { extent.saturating_sub(1) };
            let fits =
                |limit| if count < limit { Ok(()) } else { Err("its pads exceed its input") };
            match mode {
                _ if count == 0 => c.slice(x, axis, 0, 1, 0),
                "constant" => c.expand(value, &shape),
                "edge" => c.slice(x, axis, edge, 0, count),
                "reflect" => {
                    fits(extent)?;
                    c.slice(x, axis, if leading { count } else { extent - 2 }, -1, count)
                }
                "wrap" => {
                    fits(extent + 1)?;
                    c.slice(x, axis, if leading { extent - count } else { 0 }, 1, count)
                }
                other => Err(format!("mode {other:?} is unknown")),
            }
        };
        let parts = [margin(before, true)?, x, margin(after, false)?];
        x = c.concat(&parts, axis)?;
    }
    Ok(x)
}

/// What `DepthToSpace` and `SpaceToDepth` are given.
struct Blocks {
    x: ValueId,
    shape: [usize; 4],
    /// The height and width of a block.
    side: usize,
    /// Whether the elements of one channel's block are contiguous (mode `CRD`).
    channel_first: bool,
}

fn blocks(c: &Call) -> Result<Blocks, String> {
    let x = c.input(0)?;
    let shape = c.shape(x).try_into().map_err(|_| "its input is not an image")?;
    let side = length(c.int("blocksize")?.unwrap_or(0))?;
    ensure!((1..=1 << 15).contains(&side), "its block size is {side}");
    Ok(Blocks { x, shape, side, channel_first: c.text("mode")? == Some("CRD") })
}

fn shuffle(
    c: &mut Call,
    x: ValueId,
    split: [usize; 6],
    order: [usize; 6],
    to: [usize; 4],
) -> Built {
    let x = c.reshape(x, &split)?;
    let x = c.transpose(x, &order)?;
    c.reshape(x, &to)
}

fn depth_to_space(c: &mut Call) -> Built {
    let Blocks { x, shape: [n, channels, h, w], side, channel_first } = blocks(c)?;
    let depth = channels / (side * side);
    let to = [n, depth, h * side, w * side];
    if channel_first {
        shuffle(c, x, [n, depth, side, side, h, w], [0, 1, 4, 2, 5, 3], to)
    } else {
        shuffle(c, x, [n, side, side, depth, h, w], [0, 3, 4, 1, 5, 2], to)
    }
}

fn space_to_depth(c: &mut Call) -> Built {
    let Blocks { x, shape: [n, channels, h, w], side, channel_first } = blocks(c)?;
    let (h, w) = (h / side, w / side);
    let order = if channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    shuffle(c, x, [n, channels, h, side, w, side], order, [n, channels * side * side, h, w])
}
