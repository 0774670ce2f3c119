//! Arithmetic on shapes, and their limits.

use crate::error::{Problem, ensure};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;
/// The most elements that a tensor may have.
const MAX_ELEMENTS: usize = 1 << 31;

/// Counts the elements of `shape`, if it is within the limits. An axis of length zero counts as one
/// for the limit, so that no product of a checked shape's axes can overflow.
pub fn checked_len(shape: &[usize]) -> Result<usize, String> {
    ensure!(shape.len() <= MAX_RANK, "a tensor has {} axes; the limit is {MAX_RANK}", shape.len());
    let bound = shape.iter().try_fold(1_usize, |len, &axis| len.checked_mul(axis.max(1)));
    ensure!(
        bound.is_some_and(|bound| bound <= MAX_ELEMENTS),
        "a tensor of shape {shape:?} is over the limit of {MAX_ELEMENTS} elements"
    );
    Ok(shape.iter().product())
}

/// Row-major strides, in elements. Only the first `shape.len()` mean anything.
pub fn strides(shape: &[usize]) -> [isize; MAX_RANK] {
    std::array::from_fn(|axis| shape.iter().skip(axis + 1).product::<usize>() as isize)
}

/// The strides that read a tensor of `shape` as if it were broadcast to `rank` axes.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> [isize; MAX_RANK] {
    let (own, added) = (strides(shape), rank - shape.len());
    std::array::from_fn(|axis| match axis.checked_sub(added) {
        Some(axis) if shape.get(axis).is_some_and(|&len| len != 1) => own[axis],
        _ => 0,
    })
}

pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>, Problem> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(
            *len == other || *len == 1 || other == 1,
            "shapes {a:?} and {b:?} do not broadcast"
        );
        if *len == 1 {
            *len = other;
        }
    }
    Ok(shape)
}

/// Resolves an axis that may be negative, counting from the end.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize, Problem> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for {rank} axes");
    Ok(axis.rem_euclid(rank) as usize)
}

pub(crate) fn axes(listed: &[i64], rank: usize) -> Result<Vec<usize>, Problem> {
    let mut found = Vec::new();
    for &entry in listed {
        let entry = axis(entry, rank)?;
        ensure!(!found.contains(&entry), "axis {entry} is listed twice");
        found.push(entry);
    }
    Ok(found)
}

/// A length that a model gives as a signed number.
pub(crate) fn length(value: i64) -> Result<usize, Problem> {
    let length = usize::try_from(value).ok().filter(|&length| length <= MAX_ELEMENTS);
    length.ok_or_else(|| format!("{value} is not a valid length"))
}

pub(crate) fn lengths(values: &[i64]) -> Result<Vec<usize>, Problem> {
    values.iter().copied().map(length).collect()
}

/// The elements before, along and after `axis`.
pub(crate) fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// The offset of each element of `shape`, in row-major order, under the given strides.
pub(crate) fn offsets(
    shape: &[usize],
    start: usize,
    strides: [isize; MAX_RANK],
) -> impl Iterator<Item = usize> {
    let (mut index, mut offset) = ([0; MAX_RANK], start as isize);
    (0..shape.iter().product()).map(move |_: usize| {
        let current = offset as usize;
        for axis in (0..shape.len()).rev() {
            index[axis] += 1;
            offset += strides[axis];
            if index[axis] < shape[axis] {
                break;
            }
            offset -= strides[axis] * shape[axis] as isize;
            index[axis] = 0;
        }
        current
    })
}
