//! The two products of attention, for a few queries and one tile of the cache.

#![allow(clippy::needless_range_loop)]

use super::MAX_HEAD_DIM;
use crate::LANES;
use crate::gemm::{Microkernel, TileLimits};
use crate::simd::{Block, Kernel, Simd};

/// The most queries that are computed together.
pub(super) const MAX_QUERIES: usize = 6;
/// The pages in a tile.
pub(super) const TILE_PAGES: usize = 4;

/// Sixteen `i16`.
pub(super) type Narrow = [u8; 2 * LANES];
/// One head of each query.
pub(super) type Heads = [[Block; MAX_HEAD_DIM / LANES]; MAX_QUERIES];
/// For each query, a number for each token of a tile.
pub(super) type Scores = [[Block; TILE_PAGES]; MAX_QUERIES];

/// Queries times the keys of some pages, from the page `first` of the tile on.
pub(super) struct KeyProduct<'a> {
    pub queries: &'a Heads,
    pub keys: &'a [&'a [Narrow]],
    pub head_dim: usize,
    pub first: usize,
    pub scores: &'a mut Scores,
}

/// Multiplies some blocks of the sums by a correction, from the block `first` on, and adds the
/// weighted values of the tile's pages.
pub(super) struct ValueProduct<'a> {
    pub weights: &'a Scores,
    pub values: &'a [&'a [Narrow]],
    /// The blocks in one value.
    pub blocks: usize,
    pub first: usize,
    pub corrections: &'a [f32; MAX_QUERIES],
    pub sums: &'a mut Heads,
}

struct Sized<T, const ROWS: usize, const PANELS: usize>(T);

pub(super) const fn limits<S: Simd>() -> TileLimits {
    let limits = TileLimits::of::<S>();
    TileLimits { rows: if limits.rows < MAX_QUERIES { limits.rows } else { MAX_QUERIES }, ..limits }
}

impl<S: Simd> Microkernel<S> for KeyProduct<'_> {
    const LIMITS: TileLimits = limits::<S>();

    #[inline(always)]
    fn launch<const ROWS: usize, const PANELS: usize>(self, simd: S) {
        simd.run(Sized::<_, ROWS, PANELS>(self));
    }
}

impl<S: Simd> Microkernel<S> for ValueProduct<'_> {
    const LIMITS: TileLimits = limits::<S>();

    #[inline(always)]
    fn launch<const ROWS: usize, const PANELS: usize>(self, simd: S) {
        simd.run(Sized::<_, ROWS, PANELS>(self));
    }
}

impl<const ROWS: usize, const PANELS: usize> Kernel for Sized<KeyProduct<'_>, ROWS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let KeyProduct { queries, keys, head_dim, first, scores } = self.0;
        let head_dim = head_dim.min(MAX_HEAD_DIM);
        let mut pages: [&[Narrow]; PANELS] = [&[]; PANELS];
        for page in 0..PANELS {
            pages[page] = &keys[first + page][..head_dim];
        }
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        for index in 0..head_dim {
            let mut keys = [s.splat(0.0); PANELS];
            for page in 0..PANELS {
                keys[page] = s.to_floats(s.load_i16(&pages[page][index]));
            }
            for row in 0..ROWS {
                let query = queries[row].as_flattened()[index];
                for page in 0..PANELS {
                    sums[row][page] = s.accumulate(query, keys[page], sums[row][page]);
                }
            }
        }
        for row in 0..ROWS {
            for page in 0..PANELS {
                s.store(sums[row][page], &mut scores[row][first..][..PANELS][page]);
            }
        }
    }
}

impl<const ROWS: usize, const PANELS: usize> Kernel for Sized<ValueProduct<'_>, ROWS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let ValueProduct { weights, values, blocks, first, corrections, sums: stored } = self.0;
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        for row in 0..ROWS {
            for block in 0..PANELS {
                let sum = s.load(&stored[row][first..][..PANELS][block]);
                sums[row][block] = s.mul(sum, s.splat(corrections[row]));
            }
        }
        for (page, values) in values.iter().enumerate().take(TILE_PAGES) {
            for token in 0..LANES {
                let narrow = &values[token * blocks + first..][..PANELS];
                let mut value = [s.splat(0.0); PANELS];
                for block in 0..PANELS {
                    value[block] = s.to_floats(s.load_i16(&narrow[block]));
                }
                for row in 0..ROWS {
                    let weight = weights[row][page][token];
                    for block in 0..PANELS {
                        sums[row][block] = s.accumulate(weight, value[block], sums[row][block]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for block in 0..PANELS {
                s.store(sums[row][block], &mut stored[row][first..][..PANELS][block]);
            }
        }
    }
}
