//! Products of small matrices in scratch memory, which need no table and no padding.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use crate::LANES;
use crate::simd::{Kernel, Simd};

/// `stack` products, each of `rows` rows of `depth` and `panels` (1, 2 or 4) panels.
/// Distances are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub stack: usize,
    pub rows: usize,
    pub depth: usize,
    pub panels: usize,
    /// From one product to the next, and from one row to the next.
    pub input: [usize; 2],
    /// From one product to the next, and from one panel to the next.
    pub weights: [usize; 2],
    /// From one product, one row and one panel to the next.
    pub output: [usize; 3],
    /// Whether the sums start from the output.
    pub accumulates: bool,
}

impl Dense {
    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, input: &[f32], weights: &[f32], output: &mut [f32]) {
        let [stack, rows, panels] = [self.stack, self.rows, self.panels]
            .map(|count| count.checked_sub(1).expect("a product is not empty"));
        assert!(stack * self.input[0] + rows * self.input[1] + self.depth <= input.len());
        let last = stack * self.weights[0] + panels * self.weights[1];
        assert!(last + self.depth * LANES <= weights.len());
        let last = stack * self.output[0] + rows * self.output[1] + panels * self.output[2];
        assert!(last + LANES <= output.len());

        // Tiles of nearly equal size.
        let tiles = self.rows.div_ceil(S::TILE_PIXELS);
        let (size, larger) = (self.rows / tiles, self.rows % tiles);
        for product in 0..self.stack {
            for (first, size, tiles) in
                [(0, size + 1, larger), (larger * (size + 1), size, tiles - larger)]
            {
                let run = Run {
                    dense: self,
                    tiles,
                    input: input
                        .as_ptr()
                        .wrapping_add(product * self.input[0] + first * self.input[1]),
                    weights: weights.as_ptr().wrapping_add(product * self.weights[0]),
                    output: (output.as_mut_ptr())
                        .wrapping_add(product * self.output[0] + first * self.output[1]),
                };
                match self.panels {
                    _ if tiles == 0 => {}
                    1 => run.dispatch::<S, 1>(simd, size),
                    2 if S::TILE_PANELS >= 2 => run.dispatch::<S, 2>(simd, size),
                    4 if S::TILE_PANELS >= 4 => run.dispatch::<S, 4>(simd, size),
                    panels => unreachable!("no tile has {panels} panels"),
                }
            }
        }
    }
}

/// Tiles of one size, one below the other. Made only by [`Dense::run`], after its checks.
struct Run<'a> {
    dense: &'a Dense,
    tiles: usize,
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
}

impl Run<'_> {
    #[inline(always)]
    fn dispatch<S: Simd, const PANELS: usize>(&self, simd: S, rows: usize) {
        match rows {
            1 => simd.run(Shaped::<1, PANELS>(self)),
            2 => simd.run(Shaped::<2, PANELS>(self)),
            3 if S::TILE_PIXELS >= 3 => simd.run(Shaped::<3, PANELS>(self)),
            4 if S::TILE_PIXELS >= 4 => simd.run(Shaped::<4, PANELS>(self)),
            5 if S::TILE_PIXELS >= 5 => simd.run(Shaped::<5, PANELS>(self)),
            6 if S::TILE_PIXELS >= 6 => simd.run(Shaped::<6, PANELS>(self)),
            _ => unreachable!("no tile has {rows} rows"),
        }
    }
}

struct Shaped<'a, const ROWS: usize, const PANELS: usize>(&'a Run<'a>);

impl<const ROWS: usize, const PANELS: usize> Kernel for Shaped<'_, ROWS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Run { dense: &dense, tiles, mut input, weights, mut output } = *self.0;
        let Dense { input: [_, input_row], weights: [_, panel_len], depth, .. } = dense;
        let place = |row: usize, panel: usize| row * dense.output[1] + panel * dense.output[2];
        for _ in 0..tiles {
            let mut sums = [[s.splat(0.0); PANELS]; ROWS];
            if dense.accumulates {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        // SAFETY: the output has a block for each row and panel.
                        sums[row][panel] =
                            s.load(unsafe { &*output.add(place(row, panel)).cast() });
                    }
                }
            }
            for four in 0..depth / 4 {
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
            output = output.wrapping_add(ROWS * dense.output[1]);
        }
    }
}

/// # Safety
/// At the distances that come with them, `input` must have a value for each row, and `weights` a
/// block for each panel.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const PANELS: usize>(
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
        let value = s.splat(unsafe { *input.add(row * row_len) });
        for panel in 0..PANELS {
            sums[row][panel] = s.accumulate(value, blocks[panel], sums[row][panel]);
        }
    }
}
