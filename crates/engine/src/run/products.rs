//! A convolution or a matrix product, one sub-layer at a time.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::DType;
use cloister_kernels::{Epilogue, Isa, LANES, Layout, Levels, Panels, Residual};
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
    pub weights: Option<&'a [u8]>,
    pub zeros: Option<&'a [f32]>,
    pub scratch: &'a mut [f32],
    pub output: &'a mut [f32],
}

pub(super) fn run(
    isa: Isa,
    product @ &Product { ref layer, activation, weights, dtype, .. }: &Product,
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
    let epilogue = Epilogue { bias, residual, activation };
    let (scratch, staged) =
        operands.scratch.split_at_mut(layer.scratch_len().next_multiple_of(LANES));
    let (all_blocks, depth) = (layer.output.blocks(), layer.depth());
    let channel_len = layer.window.taps() * LANES;
    let parts = |cut: Cut| {
        (0..all_blocks).step_by(cut.blocks).flat_map(move |block| {
            (0..depth).step_by(cut.channels).map(move |channel| {
                (
                    block..all_blocks.min(block + cut.blocks),
                    channel..depth.min(channel + cut.channels),
                )
            })
        })
    };
    // Where a part lies in the panels, as bytes.
    let place = |(blocks, channels): &Part| {
        let [first, end] = [channels.start, channels.end].map(|at| product.channels_before(at));
        let [start, len] = [blocks.start * product.depth + first, blocks.len() * (end - first)];
        start * channel_len * dtype.size()..(start + len) * channel_len * dtype.size()
    };
    let mut multiply = |bytes: &[u8], part: Part, input: &[f32], output: &mut [f32]| {
        let weights = widen(isa, product, (bytes, operands.zeros), &part, staged);
        let panels = Panels { weights, blocks: part.0, channels: part.1 };
        layer.run(isa, input, &panels, &epilogue, scratch, output);
    };

    match weights {
        Weights::Stored { section } => {
            let mut stream = store.stream(section, window);
            if stream.is_resident() && dtype == DType::Float32 {
                (cut.blocks, cut.channels) = (all_blocks, depth);
            }
            for part in parts(cut) {
                multiply(stream.fetch(place(&part))?, part, input, output);
            }
        }
        Weights::Computed { matrix, stack } => {
            let matrices = operands.weights.expect("computed weights are read");
            let stack = (matrices.chunks(matrix.outputs * matrix.depth * dtype.size()).take(stack))
                .zip(input.chunks(layer.input.len(layer.layout)))
                .zip(output.chunks_mut(layer.output.len(Layout::Blocked)));
            for ((source, input), output) in stack {
                for part in parts(cut) {
                    let packed = &mut window[..place(&part).len()];
                    match dtype.size() {
                        1 => matrix.pack(source, part.0.clone(), packed),
                        _ => matrix.pack::<f32>(
                            cast_slice(source),
                            part.0.clone(),
                            cast_slice_mut(packed),
                        ),
                    }
                    multiply(packed, part, input, output);
                }
            }
        }
    }
    Ok(())
}

/// Blocks of outputs, and the layer's input channels.
type Part = (Range<usize>, Range<usize>);

/// Weights as the kernel takes them: where they are, or widened into `staged`.
fn widen<'a>(
    isa: Isa,
    product: &Product,
    (bytes, zeros): (&'a [u8], Option<&[f32]>),
    (blocks, channels): &Part,
    staged: &'a mut [f32],
) -> &'a [f32] {
    if product.dtype == DType::Float32 {
        return cast_slice(bytes);
    }
    let taps = product.layer.window.taps();
    let wide = &mut staged[..blocks.len() * channels.len() * taps * LANES];
    match product.dtype {
        DType::Float16 => {
            cast_slice::<_, u16>(bytes).reinterpret_cast::<f16>().convert_to_f32_slice(wide)
        }
        DType::Bfloat16 => {
            cast_slice::<_, u16>(bytes).reinterpret_cast::<bf16>().convert_to_f32_slice(wide)
        }
        dtype => {
            let zeros = &zeros.expect("8-bit weights have zeros")[blocks.start * LANES..];
            let (signed, channels) =
                (dtype == DType::Int8, bytes.len() / (blocks.len() * taps * LANES));
            Levels { bytes, signed, zeros, channels, taps }.widen(isa, product.layer.pairs, wide);
        }
    }
    wide
}
