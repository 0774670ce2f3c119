//! A convolution or a matrix product, one sub-layer at a time.

use bytemuck::cast_slice;
use cloister_graph::DType;
use cloister_kernels::{Epilogue, Isa, LANES, Layout, Panels, Residual};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::weights::Store;
use crate::Error;
use crate::plan::Cut;
use crate::step::{Product, Weights};

const _: () = assert!(cloister_graph::PANEL == LANES, "stored panels are used as they are");

pub(super) struct Operands<'a> {
    pub residual: Option<&'a [f32]>,
    /// Whether the output holds the residual.
    pub in_place: bool,
    pub input: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub weights: Option<&'a [f32]>,
    pub scratch: &'a mut [f32],
    pub output: &'a mut [f32],
}

pub(super) fn run(
    isa: Isa,
    Product { layer, activation, weights }: &Product,
    mut cut: Cut,
    operands: Operands,
    (store, window): (Store, &mut [u8]),
) -> Result<(), Error> {
    let Operands { input, bias, output, .. } = operands;
    let residual = match operands.residual {
        Some(residual) => Residual::Separate(residual),
        None if operands.in_place => Residual::InOutput,
        None => Residual::None,
    };
    let epilogue = Epilogue { bias, residual, activation: *activation };
    let (scratch, staged) =
        operands.scratch.split_at_mut(layer.scratch_len().next_multiple_of(LANES));
    let (all_blocks, depth) = (layer.output.blocks(), layer.depth());
    let channel_len = layer.window.taps() * LANES;
    let parts = |cut: Cut| {
        (0..all_blocks).step_by(cut.blocks).flat_map(move |block| {
            (0..depth).step_by(cut.channels).map(move |channel| {
                let blocks = block..all_blocks.min(block + cut.blocks);
                let channels = channel..depth.min(channel + cut.channels);
                let len = blocks.len() * channels.len() * channel_len;
                (blocks, channels, len)
            })
        })
    };

    match *weights {
        Weights::Stored { section, dtype } => {
            let mut stream = store.stream(section, window);
            if stream.is_resident() && dtype == DType::Float32 {
                (cut.blocks, cut.channels) = (all_blocks, depth);
            }
            for (blocks, channels, len) in parts(cut) {
                let start = (blocks.start * depth + channels.start) * channel_len;
                let bytes = stream.fetch(start * dtype.size()..(start + len) * dtype.size())?;
                let panels = Panels { weights: widen(dtype, bytes, staged), blocks, channels };
                layer.run(isa, input, &panels, &epilogue, scratch, output);
            }
        }
        Weights::Computed { matrix, stack } => {
            let matrices = operands.weights.expect("computed weights are read");
            let stack = (matrices.chunks(matrix.outputs * matrix.depth).take(stack))
                .zip(input.chunks(layer.input.len(layer.layout)))
                .zip(output.chunks_mut(layer.output.len(Layout::Blocked)));
            for ((source, input), output) in stack {
                for (blocks, channels, len) in parts(cut) {
                    matrix.pack(source, blocks.clone(), staged);
                    let panels = Panels { weights: &staged[..len], blocks, channels };
                    layer.run(isa, input, &panels, &epilogue, scratch, output);
                }
            }
        }
    }
    Ok(())
}

/// Weights as `f32`: where they are, or widened into `staged`.
fn widen<'a>(dtype: DType, bytes: &'a [u8], staged: &'a mut [f32]) -> &'a [f32] {
    if dtype == DType::Float32 {
        return cast_slice(bytes);
    }
    let bits: &[u16] = cast_slice(bytes);
    let wide = &mut staged[..bits.len()];
    if dtype == DType::Float16 {
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(wide);
    } else {
        bits.reinterpret_cast::<bf16>().convert_to_f32_slice(wide);
    }
    wide
}
