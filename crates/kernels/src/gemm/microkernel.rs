//! The GEMM microkernel. It computes a *tile*: a few pixels by a few panels of sums, which stay in
//! registers over a range of input channels.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use super::indirection::PADDING;
use super::tiles::ConvTile;
use crate::LANES;
use crate::element::Element;
use crate::simd::{Simd, prefetch_l1, prefetch_l2};

/// What a tap in the padding reads. These bits are zero in every element type.
static ZEROS: [u32; LANES] = [0; LANES];

/// The cache lines of later weights that are prefetched for each tap of each block of channels.
pub(super) const PREFETCH_LINES: usize = 2;

/// The channels of a photo. A first layer with so few has a loop of its own.
const PHOTO_CHANNELS: usize = 3;

/// The microkernel for one size of tile. Made only within [`ConvTile::run_and_advance`], whose
/// contract all the code below relies on.
pub(super) struct SizedTile<'a, E: Element, const PIXELS: usize, const PANELS: usize>(
    pub &'a ConvTile<E>,
);

type Sums<S, E, const PIXELS: usize, const PANELS: usize> =
    [[<E as Element>::Vector<S>; PANELS]; PIXELS];

impl<E: Element, const PIXELS: usize, const PANELS: usize> SizedTile<'_, E, PIXELS, PANELS> {
    #[inline(always)]
    pub fn compute<S: Simd, const POINTWISE: bool>(&self, s: S, has_next: bool) {
        let mut sums = self.start(s);
        if has_next {
            self.prefetch_next_sums();
        }
        if POINTWISE {
            self.add_point(s, &mut sums)
        } else {
            self.add_window(s, &mut sums)
        }
        self.finish(s, sums);
    }

    /// The loop for any window.
    #[inline(always)]
    fn add_window<S: Simd>(&self, s: S, sums: &mut Sums<S, E, PIXELS, PANELS>) {
        let tile = self.0;
        let (mut channel, mut weights) = (tile.channels.start, tile.weights);
        let mut prefetch = tile.prefetch;
        while channel < tile.channels.end {
            let count = (LANES - channel % LANES).min(tile.channels.end - channel);
            let input = tile.input.wrapping_add(tile.strides.offset(channel));
            if count == LANES && tile.strides.channel == 1 {
                self.add_block(s, sums, input, weights, &mut prefetch);
            } else if count == PHOTO_CHANNELS && self.is_inside() {
                self.add_photo(s, sums, input, weights);
            } else {
                self.add_channels(s, sums, input, weights, count);
            }
            channel += count;
            weights = weights.wrapping_add(count * tile.taps * LANES);
        }
    }

    /// The loop for 1×1 filters, without table look-ups. Most of a network's time is spent here.
    #[inline(always)]
    fn add_point<S: Simd>(&self, s: S, sums: &mut Sums<S, E, PIXELS, PANELS>) {
        let tile = self.0;
        let mut pixels =
            [tile.input.wrapping_add(tile.strides.offset(tile.channels.start)); PIXELS];
        for pixel in 0..PIXELS {
            pixels[pixel] = pixels[pixel].wrapping_add(self.offset(1, pixel) as usize);
        }
        let (mut weights, mut prefetch) = (tile.weights, tile.prefetch);
        for _ in 0..tile.channels.len() / LANES {
            self.prefetch_next(&mut prefetch, &pixels);
            macro_rules! steps {
                ($($channel:literal)*) => {$(
                    // SAFETY: each pixel has a whole block of channels.
                    let input = |pixel: usize| unsafe { *pixels[pixel].add($channel) };
                    self.step(s, sums, weights.wrapping_add($channel * LANES), input);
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
            self.step(s, sums, weights.wrapping_add(channel * LANES), input);
        }
    }

    /// Prefetches what the next tile's sums start from, or else where they go.
    #[inline(always)]
    fn prefetch_next_sums(&self) {
        let ConvTile { initial, output, .. } = *self.0;
        let sums = if initial.is_null() { output } else { initial };
        for pixel in PIXELS..2 * PIXELS {
            for panel in 0..PANELS {
                prefetch_l1(sums.wrapping_add(self.output_offset(pixel, panel)));
            }
        }
    }

    /// Prefetches later weights, and the next block of input channels. That block is a whole plane
    /// away, too far for the CPU's own prefetcher.
    #[inline(always)]
    fn prefetch_next(&self, prefetch: &mut *const E, pixels: &[*const E; PIXELS]) {
        for pixel in pixels {
            prefetch_l1(pixel.wrapping_add(self.0.strides.block));
        }
        for panel in 0..PANELS {
            for line in 0..PREFETCH_LINES {
                prefetch_l2(prefetch.wrapping_add(panel * self.0.panel_len + line * LANES));
            }
        }
        *prefetch = prefetch.wrapping_add(PREFETCH_LINES * LANES);
    }

    #[inline(always)]
    fn offset(&self, row: usize, pixel: usize) -> u32 {
        // SAFETY: the table has this row, with an entry for each pixel of the tiles that are left.
        unsafe { *self.0.table.add(row * self.0.table_row + pixel) }
    }

    #[inline(always)]
    fn output_offset(&self, pixel: usize, panel: usize) -> usize {
        self.offset(0, pixel) as usize + panel * self.0.plane_stride
    }

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> Sums<S, E, PIXELS, PANELS> {
        let ConvTile { bias, initial, .. } = *self.0;
        let mut first = [E::zeros(s); PANELS];
        if !bias.is_null() {
            for panel in 0..PANELS {
                // SAFETY: the bias has a block for each panel.
                first[panel] = E::load_sums(s, unsafe { &*bias.add(panel * LANES).cast() });
            }
        }
        let mut sums = [first; PIXELS];
        if !initial.is_null() {
            for pixel in 0..PIXELS {
                for panel in 0..PANELS {
                    // SAFETY: the initial values are laid out like the output.
                    let initial = E::load_sums(s, unsafe {
                        &*initial.add(self.output_offset(pixel, panel)).cast()
                    });
                    sums[pixel][panel] = E::add_sums(s, sums[pixel][panel], initial);
                }
            }
        }
        sums
    }

    /// The hot loop: 16 neighbouring channels under each tap.
    #[inline(always)]
    fn add_block<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, E, PIXELS, PANELS>,
        input: *const E,
        weights: *const E,
        prefetch: &mut *const E,
    ) {
        let taps = self.0.taps;
        for tap in 0..taps {
            let mut pixels = [ZEROS.as_ptr().cast::<E>(); PIXELS];
            for pixel in 0..PIXELS {
                let offset = self.offset(1 + tap, pixel);
                let real = input.wrapping_add(offset as usize);
                pixels[pixel] =
                    std::hint::select_unpredictable(offset == PADDING, pixels[pixel], real);
            }
            self.prefetch_next(prefetch, &pixels);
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

    /// Part of a block, or channels of a plain input, in the same order as `add_block`.
    #[inline(always)]
    fn add_channels<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, E, PIXELS, PANELS>,
        input: *const E,
        weights: *const E,
        count: usize,
    ) {
        let ConvTile { taps, strides, .. } = *self.0;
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
                    self.step(s, sums, weights, |p| {
                        if offsets[p] == PADDING { E::ZERO } else { read(p) }
                    });
                } else {
                    self.step(s, sums, weights, read);
                }
            }
        }
    }

    /// Whether no tap of the tile is in the padding.
    #[inline(always)]
    fn is_inside(&self) -> bool {
        let mut is_inside = self.0.is_regular;
        for pixel in 0..PIXELS {
            is_inside &= self.offset(1, pixel).max(self.offset(self.0.taps, pixel)) != PADDING;
        }
        is_inside
    }

    /// Like `add_channels`, with one table look-up for each tap and no loop over the channels.
    #[inline(always)]
    fn add_photo<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, E, PIXELS, PANELS>,
        input: *const E,
        weights: *const E,
    ) {
        let ConvTile { taps, strides, .. } = *self.0;
        let mut pixels = [input; PIXELS];
        for pixel in 0..PIXELS {
            pixels[pixel] = input.wrapping_add(self.offset(1, pixel) as usize);
        }
        let origin = self.offset(1, 0);
        for tap in 0..taps {
            for channel in 0..PHOTO_CHANNELS {
                let at = (self.offset(1 + tap, 0) - origin) as usize + channel * strides.channel;
                let weights = weights.wrapping_add((channel * taps + tap) * LANES);
                // Without `black_box`, the compiler would keep more pointers than it has registers.
                let at = std::hint::black_box(at);
                // SAFETY: each pixel's tap is as far from its first tap as the first pixel's is.
                self.step(s, sums, weights, |pixel| unsafe { *pixels[pixel].add(at) });
            }
        }
    }

    /// Adds one input channel under one tap.
    #[inline(always)]
    fn step<S: Simd>(
        &self,
        s: S,
        sums: &mut Sums<S, E, PIXELS, PANELS>,
        weights: *const E,
        input: impl Fn(usize) -> E,
    ) {
        let mut row = [E::zeros(s); PANELS];
        for panel in 0..PANELS {
            // SAFETY: each panel has a block of weights for this channel and tap.
            row[panel] = E::load(s, unsafe { &*weights.add(panel * self.0.panel_len).cast() });
        }
        for pixel in 0..PIXELS {
            let value = input(pixel);
            for panel in 0..PANELS {
                sums[pixel][panel] = E::accumulate(s, value, row[panel], sums[pixel][panel]);
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, sums: Sums<S, E, PIXELS, PANELS>) {
        let ConvTile { output, clamp, ref lanes, .. } = *self.0;
        // If groups share a block, it is computed once for each, and only that group's lanes are
        // kept.
        let shared = PANELS == 1 && lanes.len() < LANES;
        let mut spare = [[E::ZERO_SUM; LANES]; PIXELS];
        for pixel in 0..PIXELS {
            for panel in 0..PANELS {
                let value = E::clamp(s, sums[pixel][panel], clamp);
                // SAFETY: the output has a block for each pixel and panel.
                let real = unsafe { &mut *output.add(self.output_offset(pixel, panel)).cast() };
                E::store_sums(s, value, if shared { &mut spare[pixel] } else { real });
            }
        }
        if shared {
            for pixel in 0..PIXELS {
                // SAFETY: as above.
                let real: &mut [E::Sum; LANES] =
                    unsafe { &mut *output.add(self.output_offset(pixel, 0)).cast() };
                for lane in 0..LANES {
                    real[lane] =
                        if lanes.contains(&lane) { spare[pixel][lane] } else { real[lane] };
                }
            }
        }
    }
}
