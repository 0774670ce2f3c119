//! Offsets for buffers, so that no two that are live together overlap.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::lifetimes::Buffer;

/// Each buffer's offset, and the length that holds them all.
///
/// The best packing is NP-hard. This takes the buffers in a few orders, puts each in the lowest
/// gap that fits, and keeps the shortest result.
pub(super) fn pack(buffers: &[Buffer]) -> (Vec<usize>, usize) {
    let priorities: [fn(&Buffer) -> u128; 2] = [
        |buffer| buffer.len as u128,
        |buffer| buffer.len as u128 * (buffer.last - buffer.first + 1) as u128,
    ];
    let packings = priorities.map(|priority| {
        let mut order: Vec<usize> = (0..buffers.len()).filter(|&i| buffers[i].len > 0).collect();
        order.sort_by_key(|&index| Reverse(priority(&buffers[index])));
        first_fit(buffers, &order)
    });
    packings.into_iter().min_by_key(|(_, len)| *len).expect("there are several orders")
}

fn first_fit(buffers: &[Buffer], order: &[usize]) -> (Vec<usize>, usize) {
    let (mut offsets, mut len) = (vec![0; buffers.len()], 0);
    // Class `c` has buffers that live for under 2^(c+1) steps, by first step. A search for those
    // that are live at some step then need not look far back, however long the program is.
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
        assert_eq!(pack(&chain).1, 640 + 6400);
    }
}
