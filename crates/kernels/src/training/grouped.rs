//! The gradients of a grouped convolution. Only a depthwise one can read whole blocks at once.

use std::ops::Range;

use super::{Block, lanes};
use crate::{Convolution, ImageLayout, Isa, LANES, Panels};

impl Convolution {
    /// Adds what `panels` contribute to the gradient of one example's input.
    pub fn add_grouped_input_gradient(
        &self,
        isa: Isa,
        gradient: &[f32],
        panels: &Panels,
        out: &mut [f32],
    ) {
        let (gradient, weights) =
            (gradient.as_chunks::<LANES>().0, panels.weights.as_chunks::<LANES>().0);
        isa.vectorize(
            #[inline(always)]
            || {
                self.for_each_weight_use(
                    panels.blocks.clone(),
                    #[inline(always)]
                    |row, sources, from, to| {
                        let (dy, weight) = (gradient[to], weights[row]);
                        if self.is_depthwise() {
                            let total: &mut Block =
                                &mut out.as_chunks_mut().0[sources[0] / LANES + from];
                            *total = lanes(|l| total[l] + dy[l] * weight[l]);
                        } else {
                            for (l, source) in sources.iter().enumerate() {
                                out[source + from * LANES] += dy[l] * weight[l];
                            }
                        }
                    },
                );
            },
        );
    }

    pub(super) fn add_grouped_weight_gradient(
        &self,
        isa: Isa,
        [input, gradient]: [&[f32]; 2],
        blocks: Range<usize>,
        sums: &mut [f32],
    ) {
        let [from, to] =
            [self.input, self.output].map(|image| image.strides(ImageLayout::Blocked).image);
        let sums: &mut [Block] = sums.as_chunks_mut().0;
        isa.vectorize(
            #[inline(always)]
            || {
                for (input, gradient) in
                    input.chunks(from).zip(gradient.chunks(to)).take(self.input.batch)
                {
                    self.for_each_weight_use(
                        blocks.clone(),
                        #[inline(always)]
                        |row, sources, from, to| {
                            let x = match self.is_depthwise() {
                                true => input.as_chunks().0[sources[0] / LANES + from],
                                false => lanes(|l| {
                                    sources.get(l).map_or(0.0, |at| input[at + from * LANES])
                                }),
                            };
                            let (dy, total): (Block, _) = (gradient.as_chunks().0[to], sums[row]);
                            sums[row] = lanes(|l| total[l] + x[l] * dy[l]);
                        },
                    );
                }
            },
        );
    }

    /// Calls `visit` for each use of a row of 16 weights in one example. It gets the row's index,
    /// the offset of each lane's input channel, the input pixel, and the index of the output block.
    #[inline(always)]
    fn for_each_weight_use(
        &self,
        blocks: Range<usize>,
        mut visit: impl FnMut(usize, &[usize], usize, usize),
    ) {
        let Self { input, output, window, groups, .. } = *self;
        let (strides, mut row) = (input.strides(ImageLayout::Blocked), 0);
        for block in blocks {
            for channel in 0..self.depth() {
                let sources: [usize; LANES] = std::array::from_fn(|lane| {
                    strides.offset(
                        (block * LANES + lane) / (output.channels / groups) * self.depth()
                            + channel,
                    )
                });
                let sources = &sources[..LANES.min(output.channels - block * LANES)];
                for tap in 0..window.taps() {
                    let (down, across) = (tap / window.columns.size, tap % window.columns.size);
                    for y in window.rows.outputs_with_tap_inside(down, input.height, output.height)
                    {
                        for x in window.columns.outputs_with_tap_inside(
                            across,
                            input.width,
                            output.width,
                        ) {
                            let from = window.rows.position(y, down) * input.width
                                + window.columns.position(x, across);
                            visit(
                                row,
                                sources,
                                from,
                                block * output.plane_stride() + y * output.width + x,
                            );
                        }
                    }
                    row += 1;
                }
            }
        }
    }
}
