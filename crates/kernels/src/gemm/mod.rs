//! GEMM (general matrix multiplication), and convolution as an indirect GEMM.
//!
//! One kernel computes both: a matrix is a batch of images of one pixel, and a matrix product is a
//! 1×1 [`Convolution`]. There is no im2col buffer. Instead a table gives the input offset under
//! each *tap* (position in the filter), and the microkernel reads through it.
//!
//! | module | what it holds |
//! |---|---|
//! | `operands` | a layer's geometry, its weight panels and its fused epilogue |
//! | `pack` | packing of plain matrices into panels |
//! | `blocking` | the outer loops, which keep their operands in the cache |
//! | `indirection` | the table of offsets |
//! | `tiles` | the loop over the tiles of a band |
//! | `microkernel` | the inner loop, which keeps a *tile* of sums in registers |
//! | `dispatch` | the choice of a microkernel by the tile's size |
//! | `depthwise` | convolution with one input channel for each output |
//! | `bytes` | integer GEMM with dot products of bytes, on the instruction sets that have them |
//! | `batched` | GEMM on small matrices in scratch memory, for Winograd and attention |

mod batched;
mod blocking;
mod bytes;
mod depthwise;
mod dispatch;
mod indirection;
mod microkernel;
mod operands;
mod pack;
mod tiles;

use std::ops::Range;

pub(crate) use batched::{BatchedGemm, Prefetch, step};
use blocking::DirectConv;
use bytemuck::{Pod, cast_slice_mut};
pub use bytes::BytePanels;
use depthwise::Depthwise;
pub(crate) use dispatch::{Microkernel, TileLimits, dispatch, next_tile_panels};
pub use operands::{Convolution, Epilogue, Panels, Residual};
pub use pack::WeightMatrix;

use crate::element::Element;
use crate::{Activation, I16Pair, ImageLayout, Isa, LANES, OutputRegion, VolumeAxis, Window};

// The entry points are not generic, so that the kernels are compiled here, with this crate's
// optimization settings, and not in the crate that calls them.
impl Convolution {
    /// The length of the scratch slice that [`run`](Self::run) needs.
    pub fn scratch_len(&self) -> usize {
        let pixels = blocking::max_band_pixels(self).min(self.output.batch * self.output.pixels());
        if self.is_depthwise() { 0 } else { indirection::len(self, pixels) }
    }

    /// All of `output`, which holds `f32` or `i32`, as a region whose cells are pixels. A
    /// depthwise layer's region may be split by blocks only.
    pub fn region<'a, T: Pod>(&self, output: &'a mut [T]) -> OutputRegion<'a> {
        OutputRegion::new(cast_slice_mut(output), self.output, 1)
    }

    /// Computes what `panels` contribute to `output`. The call with a block's first channels
    /// starts from the bias and the residual, and the one with its last applies the activation.
    pub fn run(
        &self,
        isa: Isa,
        input: &[f32],
        panels: &Panels,
        epilogue: &Epilogue,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.compute(isa, input, panels, epilogue, scratch, output);
    }

    /// Like [`run`](Self::run), for a quantized layer. Its sums are exact.
    ///
    /// The layer's input channels count pairs, as [`ChannelPairing`](crate::ChannelPairing) makes
    /// them. The output holds `i32`, or `f32` if the activation is [`Activation::I32ToF32`].
    pub fn run_integer(
        &self,
        isa: Isa,
        input: &[I16Pair],
        panels: &Panels<I16Pair>,
        epilogue: &Epilogue<i32>,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.compute(isa, input, panels, epilogue, scratch, output);
    }

    /// Like [`run`](Self::run), with the same result, to the bit, on every instruction set.
    ///
    /// With `is_transposed`, it computes a transposed convolution, which is how training gets the
    /// gradient of a layer's input: see [`transposed`](Self::transposed).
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
        assert!(!(is_transposed && self.is_grouped()) && self.window.volume.is_none());
        let layer = self;
        if self.is_depthwise() {
            isa.run_reproducible(Depthwise { layer, input, panels, epilogue, output });
        } else {
            let table = cast_slice_mut(&mut scratch[..self.scratch_len()]);
            isa.run_reproducible(DirectConv {
                layer,
                input,
                panels,
                epilogue,
                is_transposed,
                table,
                output,
            });
        }
    }

    fn compute<E: Element>(
        &self,
        isa: Isa,
        input: &[E],
        panels: &Panels<E>,
        epilogue: &Epilogue<E::Sum>,
        scratch: &mut [f32],
        output: &mut OutputRegion,
    ) {
        self.check(input, panels, epilogue, (output, 1));
        let (layer, is_transposed) = (self, false);
        if self.is_depthwise() {
            E::run(isa, Depthwise { layer, input, panels, epilogue, output });
        } else {
            let table = cast_slice_mut(&mut scratch[..self.scratch_len()]);
            E::run(
                isa,
                DirectConv { layer, input, panels, epilogue, is_transposed, table, output },
            );
        }
    }

    /// Checks each slice against the geometry. The microkernel's raw pointers rely on this.
    pub(crate) fn check<E: Element>(
        &self,
        input: &[E],
        panels: &Panels<E>,
        epilogue: &Epilogue<E::Sum>,
        output: (&OutputRegion, usize),
    ) {
        let Panels { weights, blocks, channels } = panels;
        let len = self.check_part(input, [blocks, channels], epilogue, output);
        assert_eq!(len, weights.len());
    }

    /// The same for all but the weights, whose length it returns.
    fn check_part<E, T>(
        &self,
        input: &[E],
        [blocks, channels]: [&Range<usize>; 2],
        epilogue: &Epilogue<T>,
        (output, side): (&OutputRegion, usize),
    ) -> usize {
        let (input_len, output_len) =
            (self.input.len(self.layout), self.output.len(ImageLayout::Blocked));
        assert!(input.len() >= input_len);
        output.check(self.output, side, blocks);
        assert!(input_len.max(output_len) < indirection::PADDING as usize);
        assert_eq!(self.input.batch, self.output.batch);
        assert!(self.input.channels.is_multiple_of(self.groups));
        assert!(self.output.channels.is_multiple_of(self.groups));

        assert!(channels.start < channels.end && channels.end <= self.depth());
        assert!(channels.start.is_multiple_of(LANES));
        assert!(self.groups == 1 || channels.len() == self.depth());
        let Window { rows, columns, volume } = self.window;
        if let Some(VolumeAxis { widths: [from, to], .. }) = volume {
            assert!(self.input.width.is_multiple_of(from) && self.output.width.is_multiple_of(to));
        }
        let lines = volume.map_or(1, |volume| volume.lines.size);
        let sizes = [blocks.len(), channels.len(), rows.size, lines, columns.size];
        assert!(!sizes.contains(&0));

        assert!(epilogue.bias.is_none_or(|bias| bias.len() >= blocks.end * LANES));
        if let Residual::Separate(residual) = epilogue.residual {
            assert!(residual.len() >= output_len);
        }
        sizes.into_iter().try_fold(LANES, usize::checked_mul).expect("the weights fit in memory")
    }
}
