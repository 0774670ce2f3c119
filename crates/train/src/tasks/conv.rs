//! Convolutions and pooling, forward and backward. A dense layer with one row for each example is
//! run as a convolution.

use std::ops::Range;

use cloister_graph::Op;
use cloister_kernels::{Convolution, ImageLayout, LANES, Panels, Pooling, PoolingMode};

use super::{Pass, plane};
use crate::network::window;
use crate::program::Action;

/// With fewer pixels per thread than this, the threads divide the output channels instead.
const MIN_PIXELS_PER_THREAD: usize = 48;

impl Pass<'_> {
    pub(super) fn conv(
        &mut self,
        action: &Action,
        blocks: &Range<usize>,
        y: &mut [f32],
        [x, weights, bias]: [&[f32]; 3],
    ) {
        let layer = self.convolution(action);
        let panels = Panels { weights, blocks: blocks.clone(), channels: 0..layer.depth() };
        self.convolve(layer, (x, false), panels, Some(bias).filter(|bias| !bias.is_empty()), y);
    }

    pub(super) fn transpose_weights(
        &mut self,
        action: &Action,
        blocks: &Range<usize>,
        out: &mut [f32],
        weights: &[f32],
    ) {
        let layer = self.convolution(action);
        let (panels, len) = (
            Panels { weights, blocks: blocks.clone(), channels: 0..layer.depth() },
            out.len() / layer.input.blocks(),
        );
        self.in_parts(out, (len, len), |block, panel| {
            layer.transpose_weights(&panels, block, panel)
        });
    }

    pub(super) fn conv_grad_input(
        &mut self,
        action: &Action,
        blocks: &Range<usize>,
        dx: &mut [f32],
        [dy, weights]: [&[f32]; 2],
    ) {
        let (layer, isa) = (self.convolution(action), self.isa);
        if !layer.is_grouped() {
            let channels = blocks.start * LANES..layer.output.channels.min(blocks.end * LANES);
            let panels = Panels { weights, blocks: 0..layer.input.blocks(), channels };
            return self.convolve(layer.transposed(), (dy, true), panels, None, dx);
        }
        let panels = Panels { weights, blocks: blocks.clone(), channels: 0..layer.depth() };
        let [from, to] =
            self.network.images(action.value, 1).map(|image| image.len(ImageLayout::Blocked));
        self.in_parts(dx, (from, to), |example, dx| {
            if blocks.start == 0 {
                dx.fill(0.0);
            }
            layer.add_grouped_input_gradient(isa, &dy[example * to..], &panels, dx);
        });
    }

    pub(super) fn conv_grad_weight(
        &mut self,
        action: &Action,
        blocks: &Range<usize>,
        sums: &mut [f32],
        tensors: [&[f32]; 2],
    ) {
        let (layer, isa) = (self.convolution(action), self.isa);
        let (each, panel) =
            (blocks.len().div_ceil(self.thread_pool.threads()), sums.len() / blocks.len());
        let starts = self.starts_sum(action);
        self.thread_pool.for_each(
            sums.chunks_mut(each * panel).zip(blocks.clone().step_by(each)),
            |(sums, first)| {
                if starts {
                    sums.fill(0.0);
                }
                layer.add_weight_gradient(isa, tensors, first..first + sums.len() / panel, sums);
            },
        );
    }

    pub(super) fn pool(&mut self, action: &Action, y: &mut [f32], x: &[f32]) {
        let (layer, isa) = (self.pooling(action), self.isa);
        self.each_plane(y, layer.output, |index, out| {
            layer.run(isa, plane(x, layer.input, index).as_flattened(), out.as_flattened_mut());
        });
    }

    pub(super) fn pool_grad_input(
        &mut self,
        action: &Action,
        dx: &mut [f32],
        [dy, x, y]: [&[f32]; 3],
    ) {
        let (layer @ Pooling { input, output, .. }, isa) = (self.pooling(action), self.isa);
        self.each_plane(dx, input, |index, out| {
            let planes = [(x, input), (y, output), (dy, output)]
                .map(|(tile, image)| plane(tile, image, index));
            layer.backward(isa, planes, out);
        });
    }

    fn pooling(&self, action: &Action) -> Pooling {
        let Some(&Op::Pool { window: axes, average }) = self.network.graph[action.value].op()
        else {
            unreachable!("the layer pools")
        };
        let mode = average
            .map_or(PoolingMode::Max, |count_padding| PoolingMode::Average { count_padding });
        let [input, output] = self.images(action);
        Pooling { input, output, window: window(axes), mode }
    }

    fn convolve(
        &mut self,
        layer: Convolution,
        input: (&[f32], bool),
        panels: Panels,
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) {
        let (threads, isa, all) = (self.thread_pool.threads(), self.isa, &panels.blocks);
        let (region, panel) =
            (layer.region(out).with_blocks(all.clone()), panels.weights.len() / all.len());
        let parts = match region.cells().len() {
            pixels if pixels >= threads * MIN_PIXELS_PER_THREAD && !layer.is_depthwise() => {
                region.split(all.len(), pixels.div_ceil(threads))
            }
            pixels => region.split(all.len().div_ceil(threads), pixels),
        };
        let scratch = self.scratch.chunks_mut(self.scratch.len() / threads);
        self.thread_pool.for_each(parts.zip(scratch), |(mut part, scratch)| {
            let blocks = part.blocks();
            let weights =
                &panels.weights[(blocks.start - all.start) * panel..][..blocks.len() * panel];
            let own = Panels { weights, blocks, channels: panels.channels.clone() };
            layer.run_reproducible(isa, input, &own, bias, scratch, &mut part);
        });
    }

    fn convolution(&self, action: &Action) -> Convolution {
        self.network
            .convolution(action.value, action.examples.len())
            .expect("the layer is a convolution")
    }
}
