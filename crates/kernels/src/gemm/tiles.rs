//! A tile's operands, and the loop that takes the microkernel from one tile to the next.

use std::ops::Range;

use super::dispatch::{Microkernel, TileLimits, dispatch};
use super::microkernel::{PREFETCH_LINES, SizedTile};
use crate::element::Element;
use crate::image::Strides;
use crate::simd::{Kernel, Simd};

/// A tile of one pixel takes four panels on every instruction set: with fewer independent sums,
/// the CPU would wait for each one.
pub(super) const fn tile_limits<S: Simd>() -> TileLimits {
    TileLimits { single_row_panels: 4, ..TileLimits::of::<S>() }
}

/// The operands of one tile. Distances are in elements.
pub(super) struct ConvTile<E: Element> {
    pub input: *const E,
    pub strides: Strides,
    pub channels: Range<usize>,
    pub taps: usize,
    /// Whether there is one tap, which is never padding, and the channels are in blocks.
    pub is_pointwise: bool,
    /// Whether a window lies inside the input if its first and last taps do, and then has the same
    /// distances between its taps as any other.
    pub is_regular: bool,
    /// The table's entry for the tile's first pixel, and the length of a row of the table.
    pub table: *const u32,
    pub table_row: usize,
    /// The first panel's weights for `channels.start`, and the distance to the next panel.
    pub weights: *const E,
    pub panel_len: usize,
    /// Weights that a later pass needs. Only prefetched, so it may point anywhere.
    pub prefetch: *const E,
    /// Null, or a value for each output channel.
    pub bias: *const E::Sum,
    /// Null, or values to add to the sums (a residual, or the last pass's sums), laid out like the
    /// output.
    pub initial: *const E::Sum,
    /// The first panel's output plane, and the distance to the next.
    pub output: *mut E::Sum,
    pub plane_stride: usize,
    /// The lanes to store.
    pub lanes: Range<usize>,
    pub clamp: [f32; 2],
}

impl<E: Element> ConvTile<E> {
    /// Computes `tiles` tiles of `pixels` (1 to 6) by `panels` (1, 2 or 4), one after the other,
    /// and moves on to the next pixels.
    ///
    /// # Safety
    /// The table must have `1 + taps` rows with `tiles * pixels` more entries each. With each of
    /// those offsets, `input` must be readable for `channels`, and `initial` readable and `output`
    /// writable for `panels` planes. `weights` and `bias` must be readable for `panels` panels.
    #[inline(always)]
    pub unsafe fn run_and_advance<S: Simd>(
        &mut self,
        simd: S,
        tiles: usize,
        [pixels, panels]: [usize; 2],
    ) {
        if tiles > 0 {
            dispatch(simd, CheckedTiles(self, tiles), pixels, panels);
        }
    }

    #[inline(always)]
    fn advance(&mut self, pixels: usize) {
        self.table = self.table.wrapping_add(pixels);
        self.prefetch =
            self.prefetch.wrapping_add(self.channels.len() * self.taps * PREFETCH_LINES);
    }
}

/// The first of some tiles, and their number. Made only by [`ConvTile::run_and_advance`].
struct CheckedTiles<'a, E: Element>(&'a mut ConvTile<E>, usize);

impl<S: Simd, E: Element> Microkernel<S> for CheckedTiles<'_, E> {
    const LIMITS: TileLimits = tile_limits::<S>();

    #[inline(always)]
    fn launch<const PIXELS: usize, const PANELS: usize>(self, simd: S) {
        match self.0.is_pointwise {
            true => simd.run(TileLoop::<E, PIXELS, PANELS, true>(self)),
            false => simd.run(TileLoop::<E, PIXELS, PANELS, false>(self)),
        }
    }
}

struct TileLoop<'a, E: Element, const PIXELS: usize, const PANELS: usize, const POINTWISE: bool>(
    CheckedTiles<'a, E>,
);

impl<E: Element, const PIXELS: usize, const PANELS: usize, const POINTWISE: bool> Kernel
    for TileLoop<'_, E, PIXELS, PANELS, POINTWISE>
{
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let CheckedTiles(tile, count) = self.0;
        for left in (0..count).rev() {
            SizedTile::<E, PIXELS, PANELS>(tile).compute::<S, POINTWISE>(s, left > 0);
            tile.advance(PIXELS);
        }
    }
}
