//! From a tile's size, known at run time, to the microkernel that was compiled for that size.
//!
//! A tile's sums stay in registers only if its size is a constant, so each size is a function of
//! its own. Every microkernel reaches those functions through [`dispatch`].

use crate::simd::Simd;

/// The most rows that [`dispatch`] has a case for.
const MAX_ROWS: usize = 8;

/// The sizes that a microkernel is compiled for: 1 to `rows` rows by 1, 2 or 4 panels.
#[derive(Clone, Copy)]
pub(crate) struct TileLimits {
    pub rows: usize,
    pub panels: usize,
    /// The most panels in a tile of one row, which has registers to spare.
    pub single_row_panels: usize,
}

/// Computes a tile of `ROWS` by `PANELS` vectors of sums in registers.
pub(crate) trait Microkernel<S: Simd> {
    const LIMITS: TileLimits;

    /// Must be `#[inline(always)]`, and start the loop through [`Simd::run`].
    fn launch<const ROWS: usize, const PANELS: usize>(self, simd: S);
}

impl TileLimits {
    /// The largest tile that the instruction set `S` has registers for.
    pub const fn of<S: Simd>() -> Self {
        Self { rows: S::TILE_ROWS, panels: S::TILE_PANELS, single_row_panels: S::TILE_PANELS }
    }

    /// The most panels in a tile of `rows`.
    #[inline(always)]
    pub const fn max_panels(self, rows: usize) -> usize {
        if rows == 1 { self.single_row_panels } else { self.panels }
    }

    const fn allow(self, rows: usize, panels: usize) -> bool {
        assert!(self.rows <= MAX_ROWS);
        rows <= self.rows && panels <= self.max_panels(rows)
    }
}

/// How many panels the next tile takes when `left` remain: `max`, or else 2 or 1.
#[inline(always)]
pub(crate) fn next_tile_panels(left: usize, max: usize) -> usize {
    if left >= max { max } else { left.min(2) }
}

/// Runs `kernel` for a tile of `rows` by `panels`. Panics if that is beyond the kernel's limits.
#[inline(always)]
pub(crate) fn dispatch<S: Simd, K: Microkernel<S>>(simd: S, kernel: K, rows: usize, panels: usize) {
    // The guards are constants, so no code is generated for a size beyond the limits.
    macro_rules! by_rows {
        ($panels:literal) => {
            by_rows!($panels: 1 2 3 4 5 6 7 8)
        };
        ($panels:literal: $($rows:literal)+) => {
            match rows {
                $($rows if const { K::LIMITS.allow($rows, $panels) } => {
                    kernel.launch::<$rows, $panels>(simd)
                })+
                _ => unreachable!("no tile has {rows} rows and {panels} panels"),
            }
        };
    }
    match panels {
        1 => by_rows!(1),
        2 => by_rows!(2),
        4 => by_rows!(4),
        _ => unreachable!("no tile has {panels} panels"),
    }
}
