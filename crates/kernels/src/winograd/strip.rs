//! The products of Winograd's algorithm, with weights that are transformed just before them.

use std::ops::Range;

use super::parts::{parts, points};
use super::weights::WeightTransform;
use super::{CHUNK, INPUT_SIDE, POINTS, Winograd};
use crate::LANES;
use crate::gemm::{BatchedGemm, Prefetch};
use crate::simd::{Block, Simd};

/// The blocks of outputs that are multiplied together.
pub(super) struct Strip<'a> {
    pub winograd: &'a Winograd,
    /// The weights of `panels` blocks of outputs, from `block` on.
    pub raw: &'a [Block],
    pub block: usize,
    pub panels: usize,
    pub tiles: usize,
}

impl Strip<'_> {
    /// Adds `channels`, which lie in one chunk, to `sums`. The strip's first channels replace them.
    /// The transformed `inputs` start with channel `first`.
    #[inline(always)]
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        channels: Range<usize>,
        (inputs, first): (&[f32], usize),
        weights: &mut [f32],
        sums: &mut [f32],
    ) {
        let Self { winograd, raw, block, panels, tiles } = *self;
        let (window, [lines, line_len]) = (winograd.layer.window, winograd.points);
        let (chunk, skipped) = ((channels.start - first) / CHUNK, (channels.start - first) % CHUNK);
        let (input_point, sum_point) = (winograd.input_point_stride(), winograd.sum_point_stride());
        let (all, panel_stride) = (winograd.channels_of(block), winograd.weight_panel_stride());
        let mut prefetch = self.next_weights(&channels, &all);
        for down in parts(window.rows) {
            for (row, line) in points(down.taps).zip(chunk * lines + down.offset..) {
                for across in parts(window.columns) {
                    let (part, out) = ([down, across], weights.as_chunks_mut().0);
                    let channels = channels.clone();
                    let (depth, is_first) = (channels.len(), channels.start == all.start);
                    WeightTransform { winograd, raw, block, panels, channels, part, row, out }
                        .launch(simd);

                    let columns = points(across.taps);
                    let gemm = BatchedGemm {
                        batch: columns.len(),
                        rows: tiles,
                        depth,
                        panels,
                        input_strides: [input_point, winograd.chunk_channels()],
                        weight_strides: [panels * panel_stride, panel_stride],
                        output_strides: [sum_point, LANES, POINTS * sum_point],
                        accumulates: !is_first || down.offset + across.offset > 0,
                        prefetch,
                    };
                    let inputs =
                        &inputs[(line * line_len + across.offset) * input_point + skipped..];
                    let sums = &mut sums[(row * INPUT_SIDE + columns.start) * sum_point..];
                    gemm.run(simd, inputs, weights, sums);
                    prefetch.start = prefetch.start.wrapping_add(gemm.batch * prefetch.len);
                }
            }
        }
    }

    /// The weights of the chunk after `channels`, or else of the next strip.
    #[inline(always)]
    fn next_weights(&self, channels: &Range<usize>, all: &Range<usize>) -> Prefetch {
        let Winograd { layer, points: [lines, line_len], .. } = self.winograd;
        let next = match channels.end < all.end {
            true => channels.end - all.start,
            false => self.panels * layer.depth(),
        };
        let filter_bytes = layer.window.taps() * size_of::<Block>();
        Prefetch {
            start: self.raw.as_ptr().cast::<u8>().wrapping_add(next * filter_bytes),
            len: channels.len() * filter_bytes / (lines * line_len),
            panel_stride: layer.depth() * filter_bytes,
        }
    }
}
