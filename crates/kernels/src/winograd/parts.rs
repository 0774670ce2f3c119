//! Splits a larger or a strided filter into parts that F(4, 3) can compute, along one axis. This is
//! the decomposable Winograd method (Huang et al., 2020).
//!
//! Taps that are a stride apart see the input as a filter of stride one would. A part of fewer than
//! three such taps is padded with zeros, which makes some of its six points zero too.

use std::ops::Range;

use crate::WindowAxis;

/// One to three taps of a filter, each a stride after the last.
#[derive(Clone, Copy)]
pub(super) struct FilterPart {
    pub first_tap: usize,
    pub taps: usize,
    /// The points of the parts before it.
    pub offset: usize,
}

/// The points that are not zero for a part of `taps` taps, which are also the places in a tile of
/// inputs that they are made from. Two taps are padded to `[a, b, 0]`, and one to `[0, a, 0]`.
pub(super) const fn points(taps: usize) -> Range<usize> {
    match taps {
        1 => 1..5,
        2 => 0..5,
        _ => 0..6,
    }
}

/// The parts of a filter. The first has every point that any other has.
#[inline(always)]
pub(super) fn parts(axis: WindowAxis) -> impl Iterator<Item = FilterPart> {
    let WindowAxis { size, stride, .. } = axis;
    let mut next = FilterPart { first_tap: 0, taps: 0, offset: 0 };
    let mut phase = 0;
    std::iter::from_fn(move || {
        if next.first_tap >= size {
            phase += 1;
            next.first_tap = Some(phase).filter(|&phase| phase < stride.min(size))?;
        }
        let beyond = |taps: &usize| next.first_tap + taps * stride >= size;
        let part = FilterPart { taps: (1..3).find(beyond).unwrap_or(3), ..next };
        next.first_tap += 3 * stride;
        next.offset += points(part.taps).len();
        Some(part)
    })
}

/// The points of all parts together.
pub(super) fn point_count(axis: WindowAxis) -> usize {
    parts(axis).map(|part| points(part.taps).len()).sum()
}

/// Evaluates `$body` with the constants `$rows` and `$columns` set to two numbers of taps.
macro_rules! with_taps {
    (($rows:ident, $columns:ident) = $taps:expr, $body:expr) => {
        with_taps!(@cases $rows $columns $taps, $body, 1 1, 1 2, 1 3, 2 1, 2 2, 2 3, 3 1, 3 2, 3 3)
    };
    (@cases $rows:ident $columns:ident $taps:expr, $body:expr, $($down:literal $across:literal),+) => {
        match $taps {
            $(($down, $across) => {
                const $rows: usize = $down;
                const $columns: usize = $across;
                $body
            })+
            _ => unreachable!("a part has one to three taps"),
        }
    };
}
pub(super) use with_taps;
