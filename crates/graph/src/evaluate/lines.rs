//! Primitives that work along the middle axis of `[outer, extent, inner]`.

use std::cmp::Ordering;

use super::Destination;
use crate::shape::around;
use crate::{Binary, Reduce, Scalar, View};

/// For each line along the middle axis, the offsets of its elements.
pub(super) fn lines(shape: &[usize]) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    let [outer, extent, inner] = around(shape, 1);
    (0..outer * inner).map(move |line| {
        let start = line / inner * extent * inner + line % inner;
        (0..extent).map(move |step| start + step * inner)
    })
}

#[inline(always)]
pub(super) fn fold(
    function: Binary,
    start: Scalar,
    values: impl Iterator<Item = Scalar>,
) -> Scalar {
    values.fold(start, |a, b| function.apply(a, b).expect("only a division can fail"))
}

pub(super) fn reduce(reduce: Reduce, x: View, out: &mut Destination) {
    let [least, greatest] = x.dtype.range();
    out.fill(lines(x.shape).map(|line| {
        let values = line.map(|offset| x.get(offset));
        match reduce {
            Reduce::Sum => fold(Binary::Add, Scalar::Int(0), values),
            Reduce::Mean => (values.map(Scalar::real).sum::<f64>() / x.shape[1] as f64).into(),
            Reduce::Product => fold(Binary::Mul, Scalar::Int(1), values),
            Reduce::Max => fold(Binary::Max, least, values),
            Reduce::Min => fold(Binary::Min, greatest, values),
            Reduce::ArgMax { last } => position(values, Ordering::Greater, last),
            Reduce::ArgMin { last } => position(values, Ordering::Less, last),
        }
    }));
}

fn position(values: impl Iterator<Item = Scalar>, better: Ordering, last: bool) -> Scalar {
    let best = values.enumerate().reduce(|best, next| match next.1.compare(best.1) {
        Some(order) if order == better || (last && order.is_eq()) => next,
        _ => best,
    });
    best.map_or(0, |(position, _)| position).into()
}

pub(super) fn softmax(logarithm: bool, x: View, out: &mut Destination) {
    for line in lines(x.shape) {
        let values = line.clone().map(|offset| x.get(offset).real());
        let most = values.clone().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = libm::log(values.clone().map(|value| libm::exp(value - most)).sum());
        for (offset, value) in line.zip(values) {
            let log_probability = value - most - log_sum;
            out.set(
                offset,
                if logarithm { log_probability } else { libm::exp(log_probability) }.into(),
            );
        }
    }
}

pub(super) fn scan(function: Binary, x: View, out: &mut Destination) {
    for line in lines(x.shape) {
        let mut running = None;
        for offset in line {
            let value = x.get(offset);
            let next = running.map_or(value, |start| fold(function, start, [value].into_iter()));
            out.set(offset, *running.insert(next));
        }
    }
}
