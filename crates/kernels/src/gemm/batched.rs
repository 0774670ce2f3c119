//! Batched GEMM on small matrices in scratch memory, which need no indirection and no padding.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use super::dispatch::{Microkernel, TileLimits, dispatch};
use crate::LANES;
use crate::simd::{Kernel, Simd, prefetch_l1, prefetch_l2};

const CACHE_LINE: usize = 64;

/// `batch` products, each of a `rows × depth` matrix and 1, 2 or 4 `panels`. Strides are in
/// elements.
#[derive(Clone, Copy)]
pub(crate) struct BatchedGemm {
    pub batch: usize,
    pub rows: usize,
    pub depth: usize,
    pub panels: usize,
    /// From one product to the next, and from one row to the next.
    pub input_strides: [usize; 2],
    /// From one product to the next, and from one panel to the next.
    pub weight_strides: [usize; 2],
    /// From one product, one row and one panel to the next.
    pub output_strides: [usize; 3],
    /// Whether the products are added to the output, instead of replacing it.
    pub accumulates: bool,
    pub prefetch: Prefetch,
}

/// Memory that a later GEMM needs. Asking for it evenly during this one hides the wait for it.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    /// Only prefetched, so it may point anywhere.
    pub start: *const u8,
    /// The bytes to ask for during each product, for each panel.
    pub len: usize,
    /// The bytes from one panel's part to the next.
    pub panel_stride: usize,
}

impl Prefetch {
    /// Asks only for a line that is in the cache anyway. An unmapped address would be slow.
    pub fn none(cached: &[f32]) -> Self {
        Self { start: cached.as_ptr().cast(), len: 0, panel_stride: 0 }
    }
}

impl BatchedGemm {
    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, input: &[f32], weights: &[f32], output: &mut [f32]) {
        let [batch, rows, panels] = [self.batch, self.rows, self.panels]
            .map(|count| count.checked_sub(1).expect("a product is not empty"));
        assert!(
            batch * self.input_strides[0] + rows * self.input_strides[1] + self.depth
                <= input.len()
        );
        let last = batch * self.weight_strides[0] + panels * self.weight_strides[1];
        assert!(last + self.depth * LANES <= weights.len());
        let last = batch * self.output_strides[0]
            + rows * self.output_strides[1]
            + panels * self.output_strides[2];
        assert!(last + LANES <= output.len());

        // Tiles of nearly equal size.
        let tiles = self.rows.div_ceil(S::TILE_ROWS);
        let (size, larger) = (self.rows / tiles, self.rows % tiles);
        let prefetch_step =
            self.prefetch.len.div_ceil((tiles * (self.depth / 4)).max(1)).min(CACHE_LINE);
        for (first, size, before, tiles) in
            [(0, size + 1, 0, larger), (larger * (size + 1), size, larger, tiles - larger)]
        {
            let prefetched = before * (self.depth / 4) * prefetch_step;
            let run = TileRun {
                gemm: self,
                tiles,
                prefetch: (self.prefetch.start.wrapping_add(prefetched), prefetch_step),
                input: input.as_ptr().wrapping_add(first * self.input_strides[1]),
                weights: weights.as_ptr(),
                output: output.as_mut_ptr().wrapping_add(first * self.output_strides[1]),
            };
            if tiles != 0 {
                dispatch(simd, &run, size, self.panels);
            }
        }
    }
}

/// Tiles of one size, one below the other, in each product. Made only by [`BatchedGemm::run`], after
/// its checks.
struct TileRun<'a> {
    gemm: &'a BatchedGemm,
    tiles: usize,
    /// Where to prefetch, and how far to move on after each four steps of the depth.
    prefetch: (*const u8, usize),
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
}

impl<S: Simd> Microkernel<S> for &TileRun<'_> {
    const LIMITS: TileLimits = TileLimits::of::<S>();

    #[inline(always)]
    fn launch<const ROWS: usize, const PANELS: usize>(self, simd: S) {
        simd.run(SizedTiles::<ROWS, PANELS>(self));
    }
}

struct SizedTiles<'a, const ROWS: usize, const PANELS: usize>(&'a TileRun<'a>);

impl<const ROWS: usize, const PANELS: usize> Kernel for SizedTiles<'_, ROWS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for product in 0..self.0.gemm.batch {
            self.multiply(s, product);
        }
    }
}

impl<const ROWS: usize, const PANELS: usize> SizedTiles<'_, ROWS, PANELS> {
    #[inline(always)]
    fn multiply<S: Simd>(&self, s: S, product: usize) {
        let TileRun { gemm: &gemm, tiles, prefetch: (prefetch, prefetch_step), .. } = *self.0;
        let first_input = self.0.input.wrapping_add(product * gemm.input_strides[0]);
        let mut input = first_input;
        let weights = self.0.weights.wrapping_add(product * gemm.weight_strides[0]);
        let mut output = self.0.output.wrapping_add(product * gemm.output_strides[0]);
        let mut prefetch = prefetch.wrapping_add(product * gemm.prefetch.len);
        let BatchedGemm {
            input_strides: [_, input_row],
            weight_strides: [_, panel_len],
            depth,
            ..
        } = gemm;
        let place = |row: usize, panel: usize| {
            row * gemm.output_strides[1] + panel * gemm.output_strides[2]
        };
        for left in (0..tiles).rev() {
            let mut sums = [[s.splat(0.0); PANELS]; ROWS];
            if gemm.accumulates {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        // SAFETY: the output has a block for each row and panel.
                        sums[row][panel] =
                            s.load(unsafe { &*output.add(place(row, panel)).cast() });
                    }
                }
            }
            let mut ahead = match left {
                0 => first_input.wrapping_add(gemm.input_strides[0]),
                _ => input.wrapping_add(ROWS * input_row),
            };
            for four in 0..depth / 4 {
                for panel in 0..PANELS {
                    prefetch_l2(prefetch.wrapping_add(panel * gemm.prefetch.panel_stride));
                }
                prefetch = prefetch.wrapping_add(prefetch_step);
                // The rows of a tile are read side by side, which the CPU's own prefetcher misses.
                for line in (0..4 * ROWS).step_by(LANES) {
                    prefetch_l1(ahead.wrapping_add(line));
                }
                ahead = ahead.wrapping_add(4 * ROWS);
                for k in 4 * four..4 * four + 4 {
                    // SAFETY: `k` is below the depth.
                    unsafe {
                        step(
                            s,
                            &mut sums,
                            (input.add(k), input_row),
                            (weights.add(k * LANES), panel_len),
                        )
                    };
                }
            }
            for k in depth / 4 * 4..depth {
                // SAFETY: `k` is below the depth.
                unsafe {
                    step(
                        s,
                        &mut sums,
                        (input.add(k), input_row),
                        (weights.add(k * LANES), panel_len),
                    )
                };
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    // SAFETY: the output has a block for each row and panel.
                    s.store(sums[row][panel], unsafe {
                        &mut *output.add(place(row, panel)).cast()
                    });
                }
            }
            input = input.wrapping_add(ROWS * input_row);
            output = output.wrapping_add(ROWS * gemm.output_strides[1]);
        }
    }
}

/// # Safety
/// At the distances that come with them, `input` must have a value for each row, and `weights` a
/// block for each panel.
#[inline(always)]
pub(crate) unsafe fn step<S: Simd, const ROWS: usize, const PANELS: usize>(
    s: S,
    sums: &mut [[S::Vector; PANELS]; ROWS],
    (input, row_len): (*const f32, usize),
    (weights, panel_len): (*const f32, usize),
) {
    let mut blocks = [s.splat(0.0); PANELS];
    for panel in 0..PANELS {
        // SAFETY: by this function's contract.
        blocks[panel] = s.load(unsafe { &*weights.add(panel * panel_len).cast() });
    }
    for row in 0..ROWS {
        // SAFETY: by this function's contract.
        let value = unsafe { *input.add(row * row_len) };
        for panel in 0..PANELS {
            sums[row][panel] = s.accumulate(value, blocks[panel], sums[row][panel]);
        }
    }
}
