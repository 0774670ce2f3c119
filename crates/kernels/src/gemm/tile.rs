//! The register tile: a few pixels times a few panels, summed over a range of input channels.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::offsets::PADDING;
use crate::LANES;
use crate::image::Strides;
use crate::simd::{Block, Kernel, Simd, prefetch, prefetch_near};

/// What a tap in the padding reads.
static ZEROS: Block = [0.0; LANES];

/// Cache lines of coming weights that are requested for each tap of each block of channels.
const LINES_AHEAD: usize = 2;

/// The most panels in the tiles of a band. A lone pixel needs several to keep the CPU busy.
#[inline(always)]
pub(super) fn widest<S: Simd>(pixels: usize) -> usize {
    if pixels == 1 { 4 } else { S::TILE_PANELS }
}

pub(super) struct Tile {
    pub input: *const f32,
    pub strides: Strides,
    pub channels: Range<usize>,
    pub taps: usize,
    /// Whether there is one tap, which is never padding, and the channels are in blocks.
    pub is_pointwise: bool,
    /// The table's entry for the tile's first pixel, and the length of a row of the table.
    pub table: *const u32,
    pub table_row: usize,
    /// The first panel's weights for `channels.start`, and the distance to the next panel.
    pub weights: *const f32,
    pub panel_len: usize,
    /// Weights that a later pass needs. Only prefetched, so it may point anywhere.
    pub ahead: *const f32,
    /// Null, or a value for each output channel.
    pub bias: *const f32,
    /// Null, or the values that the sums start from, laid out like the output.
    pub seed: *const f32,
    /// The first panel's output plane, and the distance to the next.
    pub output: *mut f32,
    pub plane: usize,
    /// The lanes to store.
    pub lanes: Range<usize>,
    pub clamp: [f32; 2],
}

impl Tile {
    /// Computes `pixels` (1 to 6) by `panels` (1, 2 or 4), then moves on to the next pixels.
    ///
    /// # Safety
    /// The table must have `1 + taps` rows with `pixels` more entries each. With each of those
    /// offsets, `input` must be readable for `channels`, and `seed` readable and `output`
    /// writable for `panels` planes. `weights` and `bias` must be readable for `panels` panels.
    #[inline(always)]
    pub unsafe fn run_and_advance<S: Simd>(&mut self, simd: S, pixels: usize, panels: usize) {
        match panels {
            1 => self.dispatch::<S, 1>(simd, pixels),
            2 if pixels == 1 => Shaped::<1, 2>(self).launch(simd),
            4 if pixels == 1 => Shaped::<1, 4>(self).launch(simd),
            2 if S::TILE_PANELS >= 2 => self.dispatch::<S, 2>(simd, pixels),
            4 if S::TILE_PANELS >= 4 => self.dispatch::<S, 4>(simd, pixels),
            _ => unreachable!("no tile has {panels} panels"),
        }
        self.table = self.table.wrapping_add(pixels);
        self.ahead = self.ahead.wrapping_add(self.channels.len() * self.taps * LINES_AHEAD);
    }

    #[inline(always)]
    fn dispatch<S: Simd, const PANELS: usize>(&self, simd: S, pixels: usize) {
        match pixels {
            1 => Shaped::<1, PANELS>(self).launch(simd),
            2 => Shaped::<2, PANELS>(self).launch(simd),
            3 if S::TILE_PIXELS >= 3 => Shaped::<3, PANELS>(self).launch(simd),
            4 if S::TILE_PIXELS >= 4 => Shaped::<4, PANELS>(self).launch(simd),
            5 if S::TILE_PIXELS >= 5 => Shaped::<5, PANELS>(self).launch(simd),
            6 if S::TILE_PIXELS >= 6 => Shaped::<6, PANELS>(self).launch(simd),
            _ => unreachable!("no tile has {pixels} pixels"),
        }
    }
}

/// Made only by [`Tile::run_and_advance`], whose contract every method here relies on.
struct Shaped<'a, const PIXELS: usize, const PANELS: usize>(&'a Tile);

type Sums<S, const PIXELS: usize, const PANELS: usize> = [[<S as Simd>::Vector; PANELS]; PIXELS];

impl<const PIXELS: usize, const PANELS: usize> Kernel for Shaped<'_, PIXELS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let tile = self.0;
        let mut sums = self.start(s);
        let (mut channel, mut weights) = (tile.channels.start, tile.weights);
        let mut ahead = tile.ahead;
        while channel < tile.channels.end {
            let count = (LANES - channel % LANES).min(tile.channels.end - channel);
            let input = tile.input.wrapping_add(tile.strides.offset(channel));
            if count == LANES && tile.strides.channel == 1 {
                self.whole_block(s, &mut sums, input, weights, &mut ahead);
            } else {
                self.some_channels(s, &mut sums, input, weights, count);
            }
            channel += count;
            weights = weights.wrapping_add(count * tile.taps * LANES);
        }
        self.finish(s, sums);
    }
}

/// Most of a network's time is spent here, so it has a loop with nothing to look up.
struct Pointwise<'a, const PIXELS: usize, const PANELS: usize>(Shaped<'a, PIXELS, PANELS>);

impl<const PIXELS: usize, const PANELS: usize> Kernel for Pointwise<'_, PIXELS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (shaped, tile) = (&self.0, self.0.0);
        let mut sums = shaped.start(s);
        let mut pixels =
            [tile.input.wrapping_add(tile.strides.offset(tile.channels.start)); PIXELS];
        for pixel in 0..PIXELS {
            pixels[pixel] = pixels[pixel].wrapping_add(shaped.offset(1, pixel) as usize);
        }
        let (mut weights, mut ahead) = (tile.weights, tile.ahead);
        for _ in 0..tile.channels.len() / LANES {
            shaped.look_ahead(&mut ahead, &pixels);
            macro_rules! steps {
                ($($channel:literal)*) => {$(
                    // SAFETY: each pixel has a whole block of channels.
                    let input = |pixel: usize| unsafe { *pixels[pixel].add($channel) };
                    shaped.step(s, &mut sums, weights.wrapping_add($channel * LANES), input);
                )*};
            }
            steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            weights = weights.wrapping_add(LANES * LANES);
            for pixel in &mut pixels {
                *pixel = pixel.wrapping_add(tile.strides.block);
            }
        }
        for channel in 0..tile.channels.len() % LANES {
            // SAFETY: each pixel has the channels of the last block.
            let input = |pixel: usize| unsafe { *pixels[pixel].add(channel) };
            shaped.step(s, &mut sums, weights.wrapping_add(channel * LANES), input);
        }
        shaped.finish(s, sums);
    }
}

impl<const PIXELS: usize, const PANELS: usize> Shaped<'_, PIXELS, PANELS> {
    #[inline(always)]
    fn launch<S: Simd>(self, simd: S) {
        if self.0.is_pointwise { simd.run(Pointwise(self)) } else { simd.run(self) }
    }

    /// The next block of channels is a plane away, where the CPU would not look by itself.
    #[inline(always)]
    fn look_ahead(&self, ahead: &mut *const f32, pixels: &[*const f32; PIXELS]) {
        for pixel in pixels {
            prefetch_near(pixel.wrapping_add(self.0.strides.block));
        }
        for panel in 0..PANELS {
            for line in 0..LINES_AHEAD {
                prefetch(ahead.wrapping_add(panel * self.0.panel_len + line * LANES));
            }
        }
        *ahead = ahead.wrapping_add(LINES_AHEAD * LANES);
    }

    #[inline(always)]
    fn offset(&self, row: usize, pixel: usize) -> u32 {
        // SAFETY: the table has this row, with an entry for each of the tile's pixels.
        unsafe { *self.0.table.add(row * self.0.table_row + pixel) }
    }

    #[inline(always)]
    fn place(&self, pixel: usize, panel: usize) -> usize {
        self.offset(0, pixel) as usize + panel * self.0.plane
    }

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> Sums<S, PIXELS, PANELS> {
        let Tile { bias, seed, .. } = *self.0;
        let mut first = [s.splat(0.0); PANELS];
        if !bias.is_null() {
            for panel in 0..PANELS {
                // SAFETY: the bias has a block for each panel.
                first[panel] = s.load(unsafe { &*bias.add(panel * LANES).cast() });
            }
        }
        let mut sums = [first; PIXELS];
        if !seed.is_null() {
            for pixel in 0..PIXELS {
                for panel in 0..PANELS {
                    // SAFETY: the seed is laid out like the output.
                    let seed = s.load(unsafe { &*seed.add(self.place(pixel, panel)).cast() });
                    sums[pixel][panel] = s.add(sums[pixel][panel], seed);
                }
            }
        }
        sums
    }

    /// The hot loop: 16 neighbouring channels under each tap.
    #[inline(always)]
    fn whole_block<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, PIXELS, PANELS>,
        input: *const f32,
        weights: *const f32,
        ahead: &mut *const f32,
    ) {
        let taps = self.0.taps;
        for tap in 0..taps {
            let mut pixels = [ZEROS.as_ptr(); PIXELS];
            for pixel in 0..PIXELS {
                let offset = self.offset(1 + tap, pixel);
                let real = input.wrapping_add(offset as usize);
                pixels[pixel] =
                    std::hint::select_unpredictable(offset == PADDING, pixels[pixel], real);
            }
            self.look_ahead(ahead, &pixels);
            let mut weights = weights.wrapping_add(tap * LANES);
            for quarter in 0..LANES / 4 {
                for channel in quarter * 4..quarter * 4 + 4 {
                    // SAFETY: each pixel, real or zero, has a whole block of channels.
                    self.step(s, sums, weights, |pixel| unsafe { *pixels[pixel].add(channel) });
                    weights = weights.wrapping_add(taps * LANES);
                }
            }
        }
    }

    /// Part of a block, or channels of a plain input, in the same order as `whole_block`.
    #[inline(always)]
    fn some_channels<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, PIXELS, PANELS>,
        input: *const f32,
        weights: *const f32,
        count: usize,
    ) {
        let Tile { taps, strides, .. } = *self.0;
        for tap in 0..taps {
            let mut offsets = [0; PIXELS];
            for pixel in 0..PIXELS {
                offsets[pixel] = self.offset(1 + tap, pixel);
            }
            let padded = offsets.iter().fold(false, |any, &offset| any | (offset == PADDING));
            for channel in 0..count {
                let input = input.wrapping_add(channel * strides.channel);
                let weights = weights.wrapping_add((channel * taps + tap) * LANES);
                // SAFETY: an offset that is not padding is that of an input pixel.
                let read = |pixel: usize| unsafe { *input.add(offsets[pixel] as usize) };
                if padded {
                    self.step(
                        s,
                        sums,
                        weights,
                        |p| if offsets[p] == PADDING { 0.0 } else { read(p) },
                    );
                } else {
                    self.step(s, sums, weights, read);
                }
            }
        }
    }

    /// Adds one input channel under one tap.
    #[inline(always)]
    fn step<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, PIXELS, PANELS>,
        weights: *const f32,
        input: impl Fn(usize) -> f32,
    ) {
        let mut row = [s.splat(0.0); PANELS];
        for panel in 0..PANELS {
            // SAFETY: each panel has a block of weights for this channel and tap.
            row[panel] = s.load(unsafe { &*weights.add(panel * self.0.panel_len).cast() });
        }
        for pixel in 0..PIXELS {
            let value = s.splat(input(pixel));
            for panel in 0..PANELS {
                sums[pixel][panel] = s.accumulate(value, row[panel], sums[pixel][panel]);
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, sums: Sums<S, PIXELS, PANELS>) {
        let Tile { output, clamp: [min, max], ref lanes, .. } = *self.0;
        // A block that groups share is computed whole for each, and only that group's lanes kept.
        let shared = PANELS == 1 && lanes.len() < LANES;
        let mut spare = [[0.0; LANES]; PIXELS];
        for pixel in 0..PIXELS {
            for panel in 0..PANELS {
                let value = s.min(s.splat(max), s.max(s.splat(min), sums[pixel][panel]));
                // SAFETY: the output has a block for each pixel and panel.
                let real = unsafe { &mut *output.add(self.place(pixel, panel)).cast() };
                s.store(value, if shared { &mut spare[pixel] } else { real });
            }
        }
        if shared {
            for pixel in 0..PIXELS {
                // SAFETY: as above.
                let real: &mut Block = unsafe { &mut *output.add(self.place(pixel, 0)).cast() };
                for lane in 0..LANES {
                    real[lane] =
                        if lanes.contains(&lane) { spare[pixel][lane] } else { real[lane] };
                }
            }
        }
    }
}
