//! Primitives that take or produce indices.

use std::cmp::Ordering;

use super::Destination;
use crate::shape::around;
use crate::{Binary, Fault, View};

/// The indices that a gather reads at a time.
const INDICES: usize = 256;

pub(super) fn gather(x: View, indices: View, out: &mut Destination) {
    let [outer, extent, inner] = around(x.shape, 1);
    if extent == 0 {
        out.bytes.fill(0);
        out.fault = Some(Fault::Index(0));
        return;
    }
    let (count, width, mut indices) = (indices.len(), inner * x.dtype.size(), indices.values());
    // All slabs share the work of reading an index.
    for first in (0..count).step_by(INDICES) {
        let rows = &mut [0; INDICES][..INDICES.min(count - first)];
        for (row, index) in rows.iter_mut().zip(&mut indices) {
            *row = out.recover(index.index(extent), 0);
        }
        for slab in 0..outer {
            let from = &x.bytes[slab * extent * width..];
            let to = &mut out.bytes[(slab * count + first) * width..];
            if width == 4 {
                let (from, to) = (from.as_chunks::<4>().0, to.as_chunks_mut().0);
                to.iter_mut().zip(&*rows).for_each(|(to, &row)| *to = from[row]);
            } else {
                for (nth, row) in rows.iter().enumerate() {
                    to[nth * width..][..width].copy_from_slice(&from[row * width..][..width]);
                }
            }
        }
    }
}

pub(super) fn scatter(
    function: Option<Binary>,
    [x, indices, updates]: [View; 3],
    out: &mut Destination,
) {
    let (extent, inner) = (x.shape[0], x.shape[1]);
    out.copy(0, x, 0, x.len());
    for (position, index) in indices.values().enumerate() {
        let (to, from) = (out.recover(index.index(extent), 0) * inner, position * inner);
        let Some(function) = function else {
            out.copy(to, updates, from, inner);
            continue;
        };
        for step in 0..inner {
            out.set_checked(
                to + step,
                function.apply(out.get(to + step), updates.get(from + step)),
            );
        }
    }
}

/// A partial heapsort. The output holds a heap of the best indices so far, with the worst on top.
pub(super) fn argsort(descending: bool, x: View, out: &mut Destination) {
    let ([outer, extent, inner], count) = (around(x.shape, 1), out.shape[1]);
    let places: &mut [[u8; 8]] = out.bytes.as_chunks_mut().0;
    for (slab, lane) in (0..outer * inner).map(|line| (line / inner, line % inner)) {
        let value = |position: usize| x.get((slab * extent + position) * inner + lane);
        let follows = |a: [u8; 8], b: [u8; 8]| {
            let [a, b] = [a, b].map(|position| u64::from_le_bytes(position) as usize);
            let nan_last = || value(a).real().is_nan().cmp(&value(b).real().is_nan());
            let order = value(a).compare(value(b)).unwrap_or_else(nan_last);
            if descending { order.reverse() } else { order }.then(a.cmp(&b)) == Ordering::Greater
        };
        let heap = &mut places[slab * count * inner + lane..];
        let sink = |heap: &mut [[u8; 8]], mut at: usize, len: usize| loop {
            let children = 2 * at + 1..len.min(2 * at + 3);
            let worst = children
                .fold(at, |a, b| if follows(heap[b * inner], heap[a * inner]) { b } else { a });
            if worst == at {
                break;
            }
            heap.swap(at * inner, worst * inner);
            at = worst;
        };
        for position in (0..count).rev() {
            heap[position * inner] = (position as u64).to_le_bytes();
            sink(heap, position, count);
        }
        for position in (count..extent).map(|position| (position as u64).to_le_bytes()) {
            if follows(heap[0], position) {
                heap[0] = position;
                sink(heap, 0, count);
            }
        }
        for len in (1..count).rev() {
            heap.swap(0, len * inner);
            sink(heap, 0, len);
        }
    }
}
