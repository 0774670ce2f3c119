//! The microkernel for quads. A tile's sums stay in registers over all taps and channels.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use std::hint::select_unpredictable;
use std::ops::Range;

use super::inputs::PixelWords;
use super::weights::{FACTOR, OFFSET, PackedWeights};
use super::{CACHE_LINE, RUN_QUADS};
use crate::LANES;
use crate::gemm::dispatch::{Microkernel, TileLimits, dispatch};
use crate::gemm::indirection::PADDING;
use crate::gemm::tiles::tile_limits;
use crate::simd::{Kernel, Simd, prefetch_l1, prefetch_l2};

/// The runs in one block of a pixel's words.
const BLOCK_RUNS: usize = LANES / RUN_QUADS;

/// The operands of all tiles of one strip and one band. Distances are in words.
pub(super) struct ByteTile<'a> {
    pub input: *const i32,
    pub words: PixelWords,
    /// What a tap in the padding reads: the zero point in each byte.
    pub padding: &'a [i32; LANES],
    pub runs: Range<usize>,
    pub taps: usize,
    /// The band's indirection table, and its number of pixels.
    pub table: *const u32,
    pub table_row: usize,
    /// The strip's 1, 2 or 4 panels.
    pub weights: PackedWeights<'a>,
    /// Stored weights that a later call packs, and how many cache lines of them to prefetch for
    /// each pixel. It may point anywhere.
    pub prefetch: (*const u8, usize),
    /// Null, or values to add to the sums, laid out like the output.
    pub initial: *const i32,
    /// The first panel's output plane, and the distance to the next.
    pub output: *mut i32,
    pub plane_stride: usize,
}

impl ByteTile<'_> {
    /// Computes the band, in tiles of nearly equal size.
    ///
    /// # Safety
    /// The table must have `1 + taps` rows. With each of its offsets, `input` must be readable for
    /// `runs` and the pixel's sum, and `initial` readable and `output` writable for each panel.
    #[inline(always)]
    pub unsafe fn run_band<S: Simd>(&self, simd: S) {
        let (pixels, panels) = (self.table_row, self.weights.corrections.len());
        assert_eq!(self.weights.runs.len(), panels * self.taps * self.runs.len());
        let tiles = pixels.div_ceil(S::TILE_ROWS);
        let (size, split) = (pixels / tiles, pixels % tiles * (pixels / tiles + 1));
        for (size, pixels) in [(size + 1, 0..split), (size, split..pixels)] {
            if !pixels.is_empty() {
                dispatch(simd, CheckedTiles(self, pixels), size, panels);
            }
        }
    }
}

/// The pixels of some whole tiles. Made only by [`ByteTile::run_band`], whose contract all the code
/// below relies on.
struct CheckedTiles<'a>(&'a ByteTile<'a>, Range<usize>);

impl<S: Simd> Microkernel<S> for CheckedTiles<'_> {
    const LIMITS: TileLimits = tile_limits::<S>();

    #[inline(always)]
    fn launch<const PIXELS: usize, const PANELS: usize>(self, simd: S) {
        simd.run(ByteTileLoop::<PIXELS, PANELS>(self));
    }
}

struct ByteTileLoop<'a, const PIXELS: usize, const PANELS: usize>(CheckedTiles<'a>);

impl<const PIXELS: usize, const PANELS: usize> Kernel for ByteTileLoop<'_, PIXELS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let CheckedTiles(tile, pixels) = self.0;
        for first in pixels.step_by(PIXELS) {
            let tile = SizedTile::<PIXELS, PANELS> { tile, first };
            tile.prefetch_sums();
            tile.prefetch_weights();
            let pixel_sums = tile.pixel_sums();
            tile.finish(s, tile.multiply(s), &pixel_sums);
        }
    }
}

struct SizedTile<'a, const PIXELS: usize, const PANELS: usize> {
    tile: &'a ByteTile<'a>,
    /// The tile's first pixel in the band.
    first: usize,
}

impl<const PIXELS: usize, const PANELS: usize> SizedTile<'_, PIXELS, PANELS> {
    #[inline(always)]
    fn offset(&self, row: usize, pixel: usize) -> u32 {
        // SAFETY: the table has this row, with an entry for each pixel of the band.
        unsafe { *self.tile.table.add(row * self.tile.table_row + self.first + pixel) }
    }

    #[inline(always)]
    fn output_offset(&self, pixel: usize, panel: usize) -> usize {
        self.offset(0, pixel) as usize + panel * self.tile.plane_stride
    }

    /// Prefetches what [`finish`](Self::finish) adds to the sums, or else where they go.
    #[inline(always)]
    fn prefetch_sums(&self) {
        let ByteTile { initial, output, .. } = *self.tile;
        let sums = if initial.is_null() { output } else { initial };
        for pixel in 0..PIXELS {
            for panel in 0..PANELS {
                prefetch_l1(sums.wrapping_add(self.output_offset(pixel, panel)));
            }
        }
    }

    #[inline(always)]
    fn prefetch_weights(&self) {
        let (start, lines) = self.tile.prefetch;
        for line in self.first * lines..(self.first + PIXELS) * lines {
            prefetch_l2(start.wrapping_add(line * CACHE_LINE));
        }
    }

    /// For each pixel, the sum of the inputs under its window, each minus the zero point.
    #[inline(always)]
    fn pixel_sums(&self) -> [i32; PIXELS] {
        let ByteTile { input, words, taps, .. } = *self.tile;
        let mut sums = [0_i32; PIXELS];
        for tap in 0..taps {
            for pixel in 0..PIXELS {
                let offset = self.offset(1 + tap, pixel);
                if offset != PADDING {
                    // SAFETY: an offset that is not padding is that of an input pixel.
                    let sum = unsafe { *input.add(offset as usize + words.sum) };
                    sums[pixel] = sums[pixel].wrapping_add(sum);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, s: S) -> [[S::Integers; PANELS]; PIXELS] {
        let ByteTile { input, words, padding, ref runs, taps, .. } = *self.tile;
        let (mut weights, panel_len) = (self.tile.weights.runs.as_ptr(), taps * runs.len());
        let mut sums = [[s.splat_i32(0); PANELS]; PIXELS];
        for tap in 0..taps {
            let mut run = runs.start;
            while run < runs.end {
                let (block, first) = (run / BLOCK_RUNS, run % BLOCK_RUNS);
                let mut pixels = [padding.as_ptr(); PIXELS];
                for pixel in 0..PIXELS {
                    let offset = self.offset(1 + tap, pixel);
                    let real = input.wrapping_add(block * words.strides.block + offset as usize);
                    // The next block is a whole plane away, too far for the CPU's own prefetcher.
                    prefetch_l1(real.wrapping_add(words.strides.block));
                    pixels[pixel] = select_unpredictable(offset == PADDING, pixels[pixel], real);
                }
                let count = (BLOCK_RUNS - first).min(runs.end - run);
                // Without `black_box`, the compiler would unroll this, and then spill.
                for at in first..first + std::hint::black_box(count) {
                    // SAFETY: each pixel, real or padding, has this run, and so has each panel.
                    let (inputs, panels) = unsafe {
                        let inputs = pixels.map(|pixel| &*pixel.add(at * RUN_QUADS).cast());
                        (inputs, std::array::from_fn(|panel| &*weights.add(panel * panel_len)))
                    };
                    s.accumulate_quads(inputs, panels, &mut sums);
                    weights = weights.wrapping_add(1);
                }
                run += count;
            }
        }
        s.arrange_sums(&mut sums);
        sums
    }

    #[inline(always)]
    fn finish<S: Simd>(
        &self,
        s: S,
        sums: [[S::Integers; PANELS]; PIXELS],
        pixel_sums: &[i32; PIXELS],
    ) {
        let ByteTile { initial, output, ref weights, .. } = *self.tile;
        let corrections = &weights.corrections[..PANELS];
        for pixel in 0..PIXELS {
            let pixel_sum = s.splat_i32(pixel_sums[pixel]);
            for panel in 0..PANELS {
                let (at, corrections) = (self.output_offset(pixel, panel), &corrections[panel]);
                let sum = s.add_i32(sums[pixel][panel], s.load_i32(&corrections[OFFSET]));
                let mut sum =
                    s.add_i32(sum, s.mul_i32(pixel_sum, s.load_i32(&corrections[FACTOR])));
                if !initial.is_null() {
                    // SAFETY: the initial values are laid out like the output.
                    sum = s.add_i32(sum, s.load_i32(unsafe { &*initial.add(at).cast() }));
                }
                // SAFETY: the output has a block for each pixel and panel.
                s.store_i32(sum, unsafe { &mut *output.add(at).cast() });
            }
        }
    }
}
