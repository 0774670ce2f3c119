//! Offsets for buffers, so that no two that are live together overlap.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::lifetimes::Buffer;

/// A buffer smaller than the peak divided by this fits in somewhere, and is placed after the
/// search.
const SMALL_DIVISOR: usize = 128;
/// The search places at most about this many buffers in all.
const MAX_PLACEMENTS: usize = 20_000;

/// Returns an offset for each buffer, and the length that holds them all. `peak` is the most bytes
/// that are live at once, which no packing can beat.
///
/// Finding the best packing is NP-hard. This takes the buffers in some order and puts each in the
/// lowest gap that fits. Those that end above the peak move forward in the order, and it tries
/// again.
pub fn pack(buffers: &[Buffer], peak: usize) -> (Vec<usize>, usize) {
    let (large, mut small): (Vec<usize>, Vec<usize>) = (0..buffers.len())
        .filter(|&index| buffers[index].len > 0)
        .partition(|&index| buffers[index].len >= peak / SMALL_DIVISOR);
    let priorities: [fn(&Buffer) -> f64; 2] = [
        |buffer| buffer.len as f64,
        |buffer| buffer.len as f64 * (buffer.last - buffer.first + 1) as f64,
    ];
    let mut searches = priorities.map(|priority| Vec::from_iter(buffers.iter().map(priority)));
    let mut best = (usize::MAX, Vec::new());
    for round in 0..(MAX_PLACEMENTS / large.len().max(1)).clamp(2, 64) {
        let (priorities, mut order) = (&mut searches[round % 2], large.clone());
        order.sort_by(|&a, &b| priorities[b].total_cmp(&priorities[a]));
        let (offsets, len) = first_fit(buffers, &order);
        for &index in
            large.iter().filter(|&&index| !is_tight(offsets[index] + buffers[index].len, peak))
        {
            priorities[index] *= 2.5;
        }
        if len < best.0 {
            best = (len, order);
        }
        if is_tight(len, peak) {
            break;
        }
    }
    small.sort_by_key(|&index| Reverse(buffers[index].len));
    first_fit(buffers, &[best.1, small].concat())
}

/// Whether `len` is so near to `peak` that a further search is not worthwhile.
pub(super) fn is_tight(len: usize, peak: usize) -> bool {
    len <= peak + peak / 64
}

fn first_fit(buffers: &[Buffer], order: &[usize]) -> (Vec<usize>, usize) {
    let (mut offsets, mut len) = (vec![0; buffers.len()], 0);
    // Class `c` has the buffers that live for under 2^(c+1) steps, sorted by first step. A search
    // for those that are live at some step then need not look far back, however long the program
    // is.
    let mut classes: Vec<BTreeSet<(usize, usize)>> = Vec::new();
    let mut taken = Vec::new();
    for &index in order {
        let buffer = buffers[index];
        taken.clear();
        for (class, placed) in classes.iter().enumerate() {
            let near = (buffer.first.saturating_sub(2 << class), 0)..(buffer.last + 1, 0);
            let live = placed.range(near).filter(|(_, other)| buffers[*other].last >= buffer.first);
            taken.extend(live.map(|&(_, other)| (offsets[other], buffers[other].len)));
        }
        taken.sort_unstable();
        let mut offset = 0;
        for &(start, size) in &taken {
            if offset + buffer.len <= start {
                break;
            }
            offset = offset.max(start + size);
        }
        offsets[index] = offset;
        len = len.max(offset + buffer.len);
        let class = (buffer.last - buffer.first + 1).ilog2() as usize;
        classes.resize_with(classes.len().max(class + 1), BTreeSet::new);
        classes[class].insert((buffer.first, index));
    }
    (offsets, len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_only_its_largest_pair() {
        let lens = [640, 6400, 64, 3200, 1280];
        let chain: Vec<Buffer> = (lens.iter().zip(0..))
            .map(|(&len, first)| Buffer { len, first, last: first + 1 })
            .collect();
        assert_eq!(pack(&chain, 640 + 6400).1, 640 + 6400);
    }
}
