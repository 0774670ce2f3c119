//! Winograd's transforms: of inputs to points, and of the sums back to pixels.

// Constant indices keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::parts::{FilterPart, points, with_taps};
use super::{CHUNK, INPUT_SIDE, OUTPUT_SIDE, POINTS, Winograd, formulas};
use crate::simd::{Block, Kernel, Simd};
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

/// Transforms the inputs of one part of the filter.
pub(super) struct InputTransform<'a> {
    pub winograd: &'a Winograd,
    pub input: &'a [f32],
    pub blocks: Range<usize>,
    pub tiles: Range<usize>,
    /// Along the rows and along the columns.
    pub part: [FilterPart; 2],
    pub out: &'a mut [f32],
}

impl InputTransform<'_> {
    #[inline(always)]
    pub fn launch<S: Simd>(self, s: S) {
        with_taps!((ROWS, COLUMNS) = (self.part[0].taps, self.part[1].taps), {
            s.run(SizedInputTransform::<ROWS, COLUMNS>(self))
        });
    }
}

struct SizedInputTransform<'a, const ROWS: usize, const COLUMNS: usize>(InputTransform<'a>);

impl<const ROWS: usize, const COLUMNS: usize> Kernel for SizedInputTransform<'_, ROWS, COLUMNS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let InputTransform { winograd, input, blocks, tiles, part: [down, across], out } = self.0;
        let (input, out) = (input.as_chunks::<LANES>().0, out.as_chunks_mut().0);
        let (image, window) = (winograd.layer.input, winograd.layer.window);
        let (point, width) =
            (winograd.input_point_stride() / LANES, winograd.chunk_channels() / LANES);
        let (rows, columns, line) = (points(ROWS), points(COLUMNS), winograd.points[1] * point);
        let mut half = [[[0.0; LANES]; INPUT_SIDE]; INPUT_SIDE];
        for (chunk, first) in blocks.clone().step_by(CHUNK / LANES).enumerate() {
            let start = (chunk * winograd.points[0] + down.offset) * line + across.offset * point;
            for (tile, [item, y, x]) in corners(winograd.layer.output, tiles.clone()).enumerate() {
                let ys: [usize; INPUT_SIDE] = std::array::from_fn(|row| {
                    window.rows.position(y + row.saturating_sub(rows.start), down.first_tap)
                });
                let is_inside = ys[rows.start] < image.height && ys[rows.end - 1] < image.height;
                for block in first..blocks.end.min(first + CHUNK / LANES) {
                    let plane = &input[(item * image.blocks() + block) * image.plane_stride()..];
                    let plane = &plane[..image.pixels()];
                    for column in columns.clone() {
                        let x =
                            window.columns.position(x + column - columns.start, across.first_tap);
                        let mut pixels = [s.splat(0.0); INPUT_SIDE];
                        for row in rows.clone() {
                            if x < image.width && (is_inside || ys[row] < image.height) {
                                // SAFETY: this row and this column are on the plane.
                                let pixel =
                                    unsafe { plane.get_unchecked(ys[row] * image.width + x) };
                                pixels[row] = s.load(pixel);
                            }
                        }
                        let values = formulas::inputs(s, pixels);
                        for row in rows.clone() {
                            s.store(values[row], &mut half[row][column]);
                        }
                    }
                    let len = (rows.len() - 1) * line + (columns.len() - 1) * point + 1;
                    let out = &mut out[start + tile * width + block - first..][..len];
                    for row in rows.clone() {
                        let values = formulas::inputs(s, gather(s, |column| &half[row][column]));
                        for column in columns.clone() {
                            let at = (row - rows.start) * line + (column - columns.start) * point;
                            // SAFETY: `out` reaches the last point.
                            s.store(values[column], unsafe { out.get_unchecked_mut(at) });
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn gather<'a, S: Simd, const N: usize>(
    s: S,
    block: impl Fn(usize) -> &'a Block,
) -> [S::Vector; N] {
    let mut vectors = [s.splat(0.0); N];
    for index in 0..N {
        vectors[index] = s.load(block(index));
    }
    vectors
}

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
                if winograd.residual_last && !residual_start.is_null() {
                    let mut line = [[0.0; LANES]; OUTPUT_SIDE];
                    for column in 0..OUTPUT_SIDE {
                        s.store(s.add(pixels[column], s.load(&bias)), &mut line[column]);
                    }
                    epilogue.activation.apply(s, line.as_flattened_mut());
                    for column in 0..OUTPUT_SIDE.min(width) {
                        // SAFETY: the residual is laid out like the output.
                        let residual = s.load(unsafe { &*residual_start.add(start + column) });
                        let value = s.add(s.load(&line[column]), residual);
                        // SAFETY: the region has this tile, and the pixel is on the image.
                        s.store(value, unsafe { &mut *output.add(start + column) });
                    }
                    continue;
                }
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
                    rest.apply(s, unsafe {
                        std::slice::from_raw_parts_mut(output.add(start).cast(), len)
                    });
                }
            }
        }
    }
}
