//! Convolution and the matrix product, which is a convolution of one-pixel images.
//!
//! The input is never unfolded. A table gives the input offset under each tap for one band of
//! output pixels, and the register tile reads through it.

mod bands;
mod offsets;
mod pack;
mod tile;

use std::ops::Range;

pub use pack::WeightMatrix;

use crate::simd::Kernel;
use crate::window::Depthwise;
use crate::{Activation, ImageLayout, ImageShape, Isa, LANES, OutputRegion, Window};

#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub input: ImageShape,
    /// The input's layout. The output is always blocked.
    pub layout: ImageLayout,
    pub output: ImageShape,
    pub window: Window,
    pub groups: usize,
}

/// A part of a layer's weights: `[block][channel][tap][16]`.
///
/// A caller may give a layer's parts one at a time, with each block's channels in rising order.
/// The result is the same to the last bit however the layer is cut.
pub struct Panels<'a> {
    pub weights: &'a [f32],
    /// Blocks of output channels.
    pub blocks: Range<usize>,
    /// Input channels. Only an ungrouped layer may be cut here, and only at multiples of 16.
    pub channels: Range<usize>,
}

/// What is fused with the product: `activation(bias + residual + product)`.
pub struct Epilogue<'a> {
    /// A value for each output channel, filled up to a whole block.
    pub bias: Option<&'a [f32]>,
    pub residual: Residual<'a>,
    pub activation: Activation,
}

#[derive(Clone, Copy)]
pub enum Residual<'a> {
    None,
    /// Laid out like the output.
    Separate(&'a [f32]),
    /// The output holds it on entry.
    InOutput,
}

impl Convolution {
    /// The input channels that each output channel reads.
    pub fn depth(&self) -> usize {
        self.input.channels / self.groups
    }

    /// The elements of scratch that [`run`](Self::run) needs.
    pub fn scratch_len(&self) -> usize {
        let pixels = bands::most_pixels(self).min(self.output.batch * self.output.pixels());
        if self.is_depthwise() { 0 } else { offsets::len(self, pixels) }
    }

    /// All of `output`, in cells of one pixel. That of a depthwise layer splits only by blocks.
    pub fn region<'a>(&self, output: &'a mut [f32]) -> OutputRegion<'a> {
        OutputRegion::new(output, self.output, 1)
    }

    /// Computes what `panels` contributes to `output`.
    pub fn run(
        &self,
        isa: Isa,
        input: &[f32],
        panels: &Panels,
        epilogue: &Epilogue,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.run_on((isa, false), input, panels, epilogue, scratch, output);
    }

    /// The same on pairs of `i16`, with sums of `i32`.
    pub fn run_integer(
        &self,
        isa: Isa,
        input: &[f32],
        panels: &Panels,
        epilogue: &Epilogue,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.run_on((isa, true), input, panels, epilogue, scratch, output);
    }

    fn run_on(
        &self,
        isa: (Isa, bool),
        input: &[f32],
        panels: &Panels,
        epilogue: &Epilogue,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.check(input, panels, epilogue, (output, 1));
        if self.is_depthwise() {
            self.start(isa, Depthwise { layer: self, input, panels, epilogue, output });
        } else {
            let table = bytemuck::cast_slice_mut(&mut scratch[..self.scratch_len()]);
            self.start(
                isa,
                bands::Bands {
                    layer: self,
                    input,
                    panels,
                    epilogue,
                    is_transposed: false,
                    table,
                    output,
                },
            );
        }
    }

    /// Like [`run`](Self::run), with the same bits on every instruction set.
    pub fn run_reproducible(
        &self,
        isa: Isa,
        (input, is_transposed): (&[f32], bool),
        panels: &Panels,
        bias: Option<&[f32]>,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        let epilogue =
            &Epilogue { bias, residual: Residual::None, activation: Activation::Identity };
        self.check(input, panels, epilogue, (output, 1));
        assert!(!(is_transposed && self.is_grouped()));
        if self.is_depthwise() {
            isa.run_reproducible(Depthwise { layer: self, input, panels, epilogue, output });
        } else {
            let table = bytemuck::cast_slice_mut(&mut scratch[..self.scratch_len()]);
            isa.run_reproducible(bands::Bands {
                layer: self,
                input,
                panels,
                epilogue,
                is_transposed,
                table,
                output,
            });
        }
    }

    /// With the weights of [`transpose_weights`](Self::transpose_weights), it carries gradients back.
    pub fn transposed(&self) -> Self {
        Self { input: self.output, output: self.input, ..*self }
    }

    pub fn is_grouped(&self) -> bool {
        self.groups > 1 || self.is_depthwise()
    }

    fn start(&self, (isa, pairs): (Isa, bool), kernel: impl Kernel) {
        if pairs { isa.run_on_pairs(kernel) } else { isa.run(kernel) }
    }

    pub fn is_depthwise(&self) -> bool {
        self.layout == ImageLayout::Blocked
            && self.groups == self.input.channels
            && self.groups == self.output.channels
    }

    /// The register tile reads and writes through pointers. This is what keeps them in bounds.
    pub(crate) fn check(
        &self,
        input: &[f32],
        panels: &Panels,
        epilogue: &Epilogue,
        (output, side): (&OutputRegion, usize),
    ) {
        let (input_len, output_len) =
            (self.input.len(self.layout), self.output.len(ImageLayout::Blocked));
        assert!(input.len() >= input_len);
        output.check(self.output, side, &panels.blocks);
        assert!(input_len.max(output_len) < offsets::PADDING as usize);
        assert_eq!(self.input.batch, self.output.batch);
        assert!(self.input.channels.is_multiple_of(self.groups));
        assert!(self.output.channels.is_multiple_of(self.groups));

        let Panels { weights, blocks, channels } = panels;
        assert!(channels.start < channels.end && channels.end <= self.depth());
        assert!(channels.start.is_multiple_of(LANES));
        assert!(self.groups == 1 || channels.len() == self.depth());
        let sizes = [blocks.len(), channels.len(), self.window.rows.size, self.window.columns.size];
        assert!(!sizes.contains(&0));
        assert_eq!(sizes.into_iter().try_fold(LANES, usize::checked_mul), Some(weights.len()));

        assert!(epilogue.bias.is_none_or(|bias| bias.len() >= blocks.end * LANES));
        if let Residual::Separate(residual) = epilogue.residual {
            assert!(residual.len() >= output_len);
        }
    }
}
