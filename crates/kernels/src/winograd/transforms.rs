//! Winograd's transforms: of inputs and weights to the 36 points, and of the sums back to pixels.

// Constant indices keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{CHUNK, INPUT_SIDE, OUTPUT_SIDE, POINTS, Winograd, formulas};
use crate::simd::{Block, Kernel, Simd, prefetch_l2};
use crate::{Activation, Epilogue, ImageShape, LANES, OutputRegion, Residual};

/// For each of `tiles`: its image, and the row and column of its first output pixel.
#[inline(always)]
fn corners(output: ImageShape, tiles: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
    let (down, across) = (output.height.div_ceil(OUTPUT_SIDE), output.width.div_ceil(OUTPUT_SIDE));
    let (line, column) = (tiles.start / across, tiles.start % across);
    let mut next = [line / down, line % down * OUTPUT_SIDE, column * OUTPUT_SIDE];
    tiles.map(move |_| {
        let [image, y, x] = next;
        next = match (y + OUTPUT_SIDE < output.height, x + OUTPUT_SIDE < output.width) {
            (_, true) => [image, y, x + OUTPUT_SIDE],
            (true, _) => [image, y + OUTPUT_SIDE, 0],
            _ => [image + 1, 0, 0],
        };
        [image, y, x]
    })
}

pub(super) struct InputTransform<'a> {
    pub winograd: &'a Winograd,
    pub input: &'a [f32],
    pub blocks: Range<usize>,
    pub tiles: Range<usize>,
    pub out: &'a mut [f32],
}

impl Kernel for InputTransform<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { winograd, blocks, tiles, .. } = self;
        let (input, out) = (self.input.as_chunks::<LANES>().0, self.out.as_chunks_mut().0);
        let (image, window) = (winograd.layer.input, winograd.layer.window);
        let (point, width) =
            (winograd.input_point_stride() / LANES, winograd.chunk_channels() / LANES);
        let mut half = [[[0.0; LANES]; INPUT_SIDE]; INPUT_SIDE];
        for (chunk, first) in blocks.clone().step_by(CHUNK / LANES).enumerate() {
            for (tile, [item, y, x]) in corners(winograd.layer.output, tiles.clone()).enumerate() {
                let (top, left) = (window.rows.position(y, 0), window.columns.position(x, 0));
                let rows: [usize; INPUT_SIDE] = std::array::from_fn(|row| top.wrapping_add(row));
                let is_inside = rows[0] < image.height && rows[INPUT_SIDE - 1] < image.height;
                for block in first..blocks.end.min(first + CHUNK / LANES) {
                    let plane = &input[(item * image.blocks() + block) * image.plane_stride()..];
                    let plane = &plane[..image.pixels()];
                    for column in 0..INPUT_SIDE {
                        let (x, mut pixels) =
                            (left.wrapping_add(column), [s.splat(0.0); INPUT_SIDE]);
                        for row in 0..INPUT_SIDE {
                            if x < image.width && (is_inside || rows[row] < image.height) {
                                // SAFETY: this row and this column are on the plane.
                                let pixel =
                                    unsafe { plane.get_unchecked(rows[row] * image.width + x) };
                                pixels[row] = s.load(pixel);
                            }
                        }
                        let points = formulas::inputs(s, pixels);
                        for row in 0..INPUT_SIDE {
                            s.store(points[row], &mut half[row][column]);
                        }
                    }
                    let start = chunk * POINTS * point + tile * width + block - first;
                    let out = &mut out[start..][..(POINTS - 1) * point + 1];
                    for row in 0..INPUT_SIDE {
                        let points = formulas::inputs(s, gather(s, |column| &half[row][column]));
                        for column in 0..INPUT_SIDE {
                            // SAFETY: `out` reaches the last point.
                            let to = unsafe {
                                out.get_unchecked_mut((row * INPUT_SIDE + column) * point)
                            };
                            s.store(points[column], to);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn gather<'a, S: Simd, const N: usize>(s: S, block: impl Fn(usize) -> &'a Block) -> [S::Vector; N] {
    let mut vectors = [s.splat(0.0); N];
    for index in 0..N {
        vectors[index] = s.load(block(index));
    }
    vectors
}

/// Transforms weights for one row of the 6×6 points.
pub(super) struct WeightTransform<'a> {
    pub winograd: &'a Winograd,
    pub raw: &'a [f32],
    pub panels: usize,
    /// Counted from the first channel of [`Winograd::input_span`].
    pub channels: Range<usize>,
    pub row: usize,
    pub out: &'a mut [f32],
}

impl Kernel for WeightTransform<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.row {
            0 => self.transform::<S, 0>(s),
            1 => self.transform::<S, 1>(s),
            2 => self.transform::<S, 2>(s),
            3 => self.transform::<S, 3>(s),
            4 => self.transform::<S, 4>(s),
            _ => self.transform::<S, 5>(s),
        }
    }
}

impl WeightTransform<'_> {
    #[inline(always)]
    fn transform<S: Simd, const ROW: usize>(self, s: S) {
        let Self { winograd, panels, channels, .. } = self;
        let (depth, count) = (winograd.layer.depth(), channels.len());
        let raw = self.raw.as_chunks::<LANES>().0.as_chunks::<9>().0;
        let (out, panel_len) = (self.out.as_chunks_mut().0, winograd.weight_panel_stride() / LANES);
        let is_shared = depth < Winograd::input_span(&winograd.layer);
        // The next chunk, or else the next strip.
        let ahead = if channels.end < depth { channels.end } else { panels * depth };
        for panel in 0..panels {
            let out =
                &mut out[panel * panel_len..][..(INPUT_SIDE - 1) * panels * panel_len + count];
            let ahead = raw.as_ptr().wrapping_add(panel * depth + ahead).cast::<f32>();
            for index in 0..count {
                let channel = channels.start + index;
                let taps =
                    &raw[panel * depth + if is_shared { channel & (depth - 1) } else { channel }];
                let line = (ROW * count + index) * 3 / 2;
                prefetch_l2(ahead.wrapping_add(line * LANES));
                prefetch_l2(ahead.wrapping_add((line + 1) * LANES));
                let mut half = [s.splat(0.0); 3];
                for column in 0..3 {
                    half[column] =
                        formulas::weight(s, ROW, gather(s, |row| &taps[row * 3 + column]));
                }
                if is_shared {
                    // Only the lanes of the channel's own group keep their weights.
                    let own = &GROUPS[depth.trailing_zeros() as usize][channel];
                    for column in 0..3 {
                        half[column] = s.mul(half[column], s.load(own));
                    }
                }
                for column in 0..INPUT_SIDE {
                    // SAFETY: `out` reaches the last channel of the last column.
                    let to = unsafe { out.get_unchecked_mut(column * panels * panel_len + index) };
                    s.store(formulas::weight(s, column, half), to);
                }
            }
        }
    }
}

/// Masks for groups of 1, 2, 4 and 8 channels. For each channel of a block, the lanes of its group
/// are one and the others zero.
static GROUPS: [[Block; LANES]; 4] = {
    let (mut groups, mut index) = ([[[0.0; LANES]; LANES]; 4], 0);
    while index < 4 * LANES * LANES {
        let (shift, channel, lane) = (index / LANES / LANES, index / LANES % LANES, index % LANES);
        if channel >> shift == lane >> shift {
            groups[shift][channel][lane] = 1.0;
        }
        index += 1;
    }
    groups
};

/// Made only after [`Winograd::run`] has checked that the region has `block` and `tiles`.
pub(super) struct OutputTransform<'a, 'b> {
    pub winograd: &'a Winograd,
    pub sums: &'a [f32],
    pub block: usize,
    pub tiles: Range<usize>,
    pub epilogue: &'a Epilogue<'a>,
    pub output: &'a mut OutputRegion<'b>,
}

impl Kernel for OutputTransform<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { winograd, block, tiles, epilogue, .. } = self;
        let (image, point) = (winograd.layer.output, winograd.sum_point_stride() / LANES);
        let (sums, output) =
            (self.sums.as_chunks::<LANES>().0, self.output.start::<f32>().cast::<Block>());
        let bias = epilogue.bias.map_or([0.0; LANES], |bias| bias.as_chunks().0[block]);
        let residual_start: *const Block = match epilogue.residual {
            Residual::None => std::ptr::null(),
            Residual::Separate(residual) => residual.as_ptr().cast(),
            Residual::InOutput => output,
        };
        let ([min, max], rest) = epilogue.activation.split_clamp();
        let mut half = [[[0.0; LANES]; INPUT_SIDE]; OUTPUT_SIDE];
        for (tile, [item, y, x]) in corners(image, tiles).enumerate() {
            let sums = &sums[tile..][..(POINTS - 1) * point + 1];
            for column in 0..INPUT_SIDE {
                // SAFETY: `sums` reaches the last point.
                let points = gather(s, |row| unsafe {
                    sums.get_unchecked((row * INPUT_SIDE + column) * point)
                });
                let rows = formulas::outputs(s, points);
                for row in 0..OUTPUT_SIDE {
                    s.store(rows[row], &mut half[row][column]);
                }
            }
            let (plane, width) =
                ((item * image.blocks() + block) * image.plane_stride(), image.width - x);
            for row in 0..OUTPUT_SIDE.min(image.height - y) {
                let pixels = formulas::outputs(s, gather(s, |column| &half[row][column]));
                let start = plane + (y + row) * image.width + x;
                for column in 0..OUTPUT_SIDE {
                    if column < width {
                        let mut value = s.add(pixels[column], s.load(&bias));
                        if !residual_start.is_null() {
                            // SAFETY: the residual is laid out like the output.
                            value = s.add(
                                value,
                                s.load(unsafe { &*residual_start.add(start + column) }),
                            );
                        }
                        let value = s.min(s.splat(max), s.max(s.splat(min), value));
                        // SAFETY: the region has this tile, and the pixel is on the image.
                        s.store(value, unsafe { &mut *output.add(start + column) });
                    }
                }
                if rest != Activation::Identity {
                    let len = OUTPUT_SIDE.min(width) * LANES;
                    // SAFETY: these are the pixels that were just stored.
                    rest.apply::<S>(unsafe {
                        std::slice::from_raw_parts_mut(output.add(start).cast(), len)
                    });
                }
            }
        }
    }
}
