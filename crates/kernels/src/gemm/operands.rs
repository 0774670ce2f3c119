//! What a GEMM or convolution works on: its geometry, its weights and its fused epilogue.

use std::ops::Range;

use crate::{Activation, ImageLayout, ImageShape, LANES, Window};

/// The geometry of a convolution, or of a GEMM as a 1×1 convolution of one-pixel images.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// The input's size. For a GEMM, the batch is M and the channels are K.
    pub input: ImageShape,
    /// The input's layout. The output is always blocked.
    pub layout: ImageLayout,
    /// The output's size. For a GEMM, the channels are N.
    pub output: ImageShape,
    /// The filter's size, stride, dilation and padding.
    pub window: Window,
    /// The groups of channels. An output channel reads only the input channels of its group.
    pub groups: usize,
}

/// A part of a layer's packed weights. A *panel* has those of one block of output channels.
///
/// A caller may give a layer's parts one at a time, with each block's channels in rising order. The
/// result is the same to the last bit however the layer is split.
pub struct Panels<'a, E = f32> {
    /// Laid out as `[block][channel][tap][16]`.
    pub weights: &'a [E],
    /// The blocks of output channels in this part.
    pub blocks: Range<usize>,
    /// The input channels in this part. Only an ungrouped layer may be split by them, and only at
    /// multiples of 16.
    pub channels: Range<usize>,
}

/// What is fused into the GEMM: `activation(bias + residual + product)`.
pub struct Epilogue<'a, T = f32> {
    /// A value for each output channel, padded to a whole block.
    pub bias: Option<&'a [T]>,
    /// A tensor to add, as for a skip connection.
    pub residual: Residual<'a, T>,
    /// Applied last.
    pub activation: Activation,
}

/// Where an [`Epilogue`] finds the tensor that it adds.
#[derive(Clone, Copy)]
pub enum Residual<'a, T = f32> {
    /// There is none.
    None,
    /// In a slice of its own, laid out like the output.
    Separate(&'a [T]),
    /// In the output, which is updated in place.
    InOutput,
}

impl Convolution {
    /// The number of input channels that each output channel reads.
    pub fn depth(&self) -> usize {
        self.input.channels / self.groups
    }

    /// How many groups a block of output channels belongs to, on average. It is computed once for
    /// each.
    pub fn groups_per_block(&self) -> f64 {
        let each = self.output.channels / self.groups;
        let common = LANES.min(1 << each.max(1).trailing_zeros());
        if self.groups == 1 { 1.0 } else { (each + LANES - common) as f64 / each as f64 }
    }

    /// The layer with its input and output swapped. With the weights from
    /// [`transpose_weights`](Self::transpose_weights), it computes the gradient of this layer's
    /// input.
    pub fn transposed(&self) -> Self {
        Self { input: self.output, output: self.input, ..*self }
    }

    /// Whether it has several groups or is depthwise.
    pub fn is_grouped(&self) -> bool {
        self.groups > 1 || self.is_depthwise()
    }

    /// Whether the depthwise kernel runs it: the input is a blocked image, and each channel is a
    /// group.
    pub fn is_depthwise(&self) -> bool {
        self.layout == ImageLayout::Blocked
            && self.window.volume.is_none()
            && self.groups == self.input.channels
            && self.groups == self.output.channels
    }
}
