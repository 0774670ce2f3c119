//! Runs a convolution or GEMM, one sub-layer at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use arrayvec::ArrayVec;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cloister_graph::DType;
use cloister_kernels::{
    BytePanels, Epilogue, I16Pair, ImageLayout, Isa, LANES, OutputRegion, Panels, QuantizedWeights,
    Residual, ThreadPool, WeightMatrix, Winograd,
};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::MAX_BATCH;
use super::buffers::{StepBuffers, StepInputs};
use super::pool::floats_mut;
use super::weights::WeightStore;
use crate::Error;
use crate::plan::Tiling;
use crate::step::{Conv, ConvWeights};

const _: () = assert!(cloister_graph::PANEL == LANES, "stored panels are used as they are");

/// A thread's share is split into at most this many pieces, of at least these sizes.
const MAX_PIECES: usize = 8;
const MIN_PIECE_PIXELS: usize = 48;
const MIN_PIECE_BLOCKS: usize = 4;

/// A convolution or GEMM with its planned tiling.
pub(super) struct ConvStep<'a> {
    pub isa: Isa,
    pub store: WeightStore<'a>,
    pub conv: &'a Conv,
    pub tiling: &'a Tiling,
}

/// One request's operands. Those given as bytes hold floats, or integers in an integer layer.
#[derive(Clone, Copy)]
pub(super) struct ConvOperands<'a> {
    pub residual: Option<&'a [u8]>,
    /// Whether the output holds the residual.
    pub in_place: bool,
    pub input: &'a [u8],
    pub bias: Option<&'a [u8]>,
    pub weights: Option<&'a [u8]>,
    pub zero_points: Option<&'a [f32]>,
}

impl<'a> ConvOperands<'a> {
    pub fn new(reads: StepInputs<'a>) -> Self {
        Self {
            residual: reads.bytes(0),
            in_place: reads.is_in_place(),
            input: reads.bytes(1).expect("a convolution has an input"),
            bias: reads.bytes(2),
            weights: reads.bytes(3),
            zero_points: reads.bytes(4).map(cast_slice),
        }
    }
}

/// Where the panels come from.
#[derive(Clone, Copy)]
enum WeightSource<'a> {
    /// All panels are decrypted already: resident, or preloaded for this step.
    InMemory(&'a [u8]),
    /// They are decrypted through the window, one sub-layer at a time.
    Streamed { section: usize },
    /// They are packed into the window from a plain matrix, one sub-layer at a time.
    Unpacked(WeightMatrix, &'a [u8]),
}

/// One request's buffers for one piece of the output.
struct BatchItem<'a, 'b> {
    operands: ConvOperands<'a>,
    scratch: &'a mut [u8],
    output: OutputRegion<'b>,
}

/// The part of a layer whose weights are brought in together.
struct SubLayer {
    /// Blocks of output channels.
    blocks: Range<usize>,
    /// Input channels, which count pairs in an integer layer.
    channels: Range<usize>,
}

impl SubLayer {
    fn panels<'a, E: Pod>(&self, weights: &'a [u8]) -> Panels<'a, E> {
        Panels {
            weights: cast_slice(weights),
            blocks: self.blocks.clone(),
            channels: self.channels.clone(),
        }
    }
}

impl<'a> ConvStep<'a> {
    pub fn run(
        &self,
        thread_pool: &mut ThreadPool,
        operands: ConvOperands,
        workspace: &mut [u8],
        output: &mut [f32],
    ) -> Result<(), Error> {
        let Conv { layer, weights, dtype, .. } = self.conv;
        let (preloaded, workspace) = workspace.split_at_mut(self.tiling.shared);
        match *weights {
            ConvWeights::Stored { section } => {
                let source = self.weight_source(thread_pool, section, preloaded)?;
                self.run_parallel(thread_pool, source, operands, workspace, output)
            }
            ConvWeights::Loaded => {
                let source = WeightSource::InMemory(operands.weights.expect("they are read"));
                self.run_parallel(thread_pool, source, operands, workspace, output)
            }
            ConvWeights::Computed { matrix, stack } => {
                let matrices = operands.weights.expect("computed weights are read");
                (matrices.chunks(matrix.outputs * matrix.depth * dtype.size()).take(stack))
                    .zip(operands.input.chunks(layer.input.len(layer.layout) * size_of::<f32>()))
                    .zip(output.chunks_mut(layer.output.len(ImageLayout::Blocked)))
                    .try_for_each(|((matrix_bytes, input), output)| {
                        self.run_parallel(
                            thread_pool,
                            WeightSource::Unpacked(matrix, matrix_bytes),
                            ConvOperands { input, ..operands },
                            workspace,
                            output,
                        )
                    })
            }
        }
    }

    /// Runs a batch of requests on one thread, with stored weights. Each sub-layer is used for all
    /// of them before the next is decrypted.
    pub fn run_together(
        &self,
        thread_pool: &mut ThreadPool,
        batch: impl Iterator<Item = StepBuffers<'a>>,
    ) -> Result<(), Error> {
        let (ConvWeights::Stored { section }, 1) = (self.conv.weights, self.tiling.share.count)
        else {
            unreachable!("a batch has a plan for one thread")
        };
        let (mut preloaded, mut window) = (&mut [][..], &mut [][..]);
        let item = |StepBuffers { out, workspace, reads }: StepBuffers<'a>| {
            let (rest, scratch);
            (preloaded, rest) = workspace.split_at_mut(self.tiling.shared);
            (scratch, window) = rest.split_at_mut(self.tiling.scratch);
            BatchItem {
                operands: ConvOperands::new(reads),
                scratch,
                output: self.region(floats_mut(out)),
            }
        };
        let mut items: ArrayVec<_, MAX_BATCH> = batch.map(item).collect();
        self.compute(self.weight_source(thread_pool, section, preloaded)?, window, &mut items)
    }

    fn weight_source<'b>(
        &'b self,
        thread_pool: &mut ThreadPool,
        section: usize,
        preloaded: &'b mut [u8],
    ) -> Result<WeightSource<'b>, Error> {
        Ok(match self.store.resident(section) {
            whole if whole.len() == self.store.len(section) => WeightSource::InMemory(whole),
            _ if preloaded.is_empty() => WeightSource::Streamed { section },
            _ => {
                self.store.copy(thread_pool, section, preloaded)?;
                WeightSource::InMemory(preloaded)
            }
        })
    }

    fn winograd(&self) -> Option<Winograd> {
        let tiles = self.tiling.winograd?;
        let winograd = Winograd::new(self.conv.layer, tiles, self.tiling.blocks);
        Some(winograd.with_residual_last(self.conv.residual_last))
    }

    fn region<'b>(&self, output: &'b mut [f32]) -> OutputRegion<'b> {
        match self.winograd() {
            Some(winograd) => winograd.region(output),
            None => self.conv.layer.region(output),
        }
    }

    fn run_parallel(
        &self,
        thread_pool: &mut ThreadPool,
        source: WeightSource,
        operands: ConvOperands,
        mut workspace: &mut [u8],
        output: &mut [f32],
    ) -> Result<(), Error> {
        let (Tiling { share, scratch, window, .. }, whole) = (*self.tiling, self.region(output));
        let (blocks, cells) = self.piece_size(source, &whole);
        let pieces = Mutex::new(whole.split(blocks, cells));
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        let workspaces = (0..share.count).map(|_| {
            [scratch, window].map(|len| {
                workspace.split_off_mut(..len).expect("the workspace has a part for each thread")
            })
        });
        thread_pool.try_for_each(workspaces, |[scratch, window]| {
            std::iter::from_fn(next).try_for_each(|output| {
                self.compute(source, window, &mut [BatchItem { operands, scratch, output }])
            })
        })
    }

    /// The blocks and cells that a thread takes at a time. Where that costs nothing, it is less
    /// than the thread's share, so that the others can take over work from a slow core.
    fn piece_size(&self, source: WeightSource, whole: &OutputRegion) -> (usize, usize) {
        let Tiling { share, winograd, .. } = *self.tiling;
        let (is_in_memory, by_cells) =
            (matches!(source, WeightSource::InMemory(_)), share.cells < whole.cells().len());
        match winograd {
            _ if share.count == 1 => (share.blocks, share.cells),
            Some(tiles) if by_cells => (share.blocks, tiles),
            None if by_cells && is_in_memory && self.conv.dtype == DType::Float32 => {
                let count = (share.cells / MIN_PIECE_PIXELS).clamp(1, MAX_PIECES);
                (share.blocks, share.cells.div_ceil(count))
            }
            None if !by_cells => {
                let unit = if is_in_memory {
                    MIN_PIECE_BLOCKS
                } else {
                    self.tiling.blocks.next_multiple_of(MIN_PIECE_BLOCKS)
                };
                let count = (share.blocks / unit).clamp(1, MAX_PIECES);
                let even =
                    (1..=count).rev().find(|count| share.blocks.is_multiple_of(count * unit));
                (share.blocks / even.unwrap_or(1), share.cells)
            }
            _ => (share.blocks, share.cells),
        }
    }

    /// Computes the same piece of the output for each of `items`.
    fn compute(
        &self,
        source: WeightSource,
        window: &mut [u8],
        items: &mut [BatchItem],
    ) -> Result<(), Error> {
        let (isa, layer, blocks) = (self.isa, &self.conv.layer, items[0].output.blocks());
        let Some(winograd) = self.winograd() else {
            return self.for_each_sublayer(source, blocks, window, |bytes, sublayer| {
                for BatchItem { operands, scratch, output } in &mut *items {
                    if self.store.uses_quads(isa, self.conv.quads) {
                        self.multiply_bytes(operands, (bytes, &sublayer), scratch, output);
                        continue;
                    }
                    let (weights, scratch) =
                        self.stage(operands, (bytes, &sublayer), scratch, layer.scratch_len());

                    if self.conv.is_integer {
                        let panels = sublayer.panels::<I16Pair>(weights);
                        let (input, epilogue) =
                            (cast_slice(operands.input), self.epilogue(operands));
                        layer.run_integer(isa, input, &panels, &epilogue, scratch, output);
                    } else {
                        let panels = sublayer.panels::<f32>(weights);
                        let (input, epilogue) =
                            (cast_slice(operands.input), self.epilogue(operands));
                        layer.run(isa, input, &panels, &epilogue, scratch, output);
                    }
                }
            });
        };
        winograd.passes(&items[0].output).try_for_each(|pass| {
            let mut passes: ArrayVec<_, MAX_BATCH> = items.iter().map(|_| pass.clone()).collect();
            self.for_each_sublayer(source, blocks.clone(), window, |bytes, sublayer| {
                for (BatchItem { operands, scratch, output }, pass) in
                    items.iter_mut().zip(&mut passes)
                {
                    let (weights, scratch) =
                        self.stage(operands, (bytes, &sublayer), scratch, winograd.scratch_len());
                    let (panels, epilogue) = (sublayer.panels(weights), self.epilogue(operands));
                    let input = cast_slice(operands.input);
                    winograd.run(isa, (input, pass), &panels, &epilogue, scratch, output);
                }
            })
        })
    }

    /// Computes a sub-layer of an integer layer whose input is in quads.
    fn multiply_bytes(
        &self,
        operands: &ConvOperands,
        (bytes, sublayer): (&[u8], &SubLayer),
        scratch: &mut [u8],
        output: &mut OutputRegion,
    ) {
        let (layer, SubLayer { blocks, channels }) = (&self.conv.layer, sublayer);
        let weights = quantized(self.conv, (bytes, operands.zero_points), blocks);
        let panels = BytePanels { weights, blocks: blocks.clone(), channels: channels.clone() };
        let (scratch, staged) =
            floats_mut(scratch).split_at_mut(layer.scratch_len().next_multiple_of(LANES));
        let (input, epilogue) = (cast_slice(operands.input), self.epilogue(operands));
        layer.run_bytes(
            self.isa,
            input,
            &panels,
            &epilogue,
            (scratch, cast_slice_mut(staged)),
            output,
        );
    }

    /// `T` is the type of the layer's sums.
    fn epilogue<'b, T: Pod>(&self, operands: &ConvOperands<'b>) -> Epilogue<'b, T> {
        let residual = match operands.residual {
            Some(residual) => Residual::Separate(cast_slice(residual)),
            None if operands.in_place => Residual::InOutput,
            None => Residual::None,
        };
        Epilogue { bias: operands.bias.map(cast_slice), residual, activation: self.conv.activation }
    }

    /// Returns a sub-layer's weights in the kernel's element type, and the kernel's `own` floats of
    /// scratch. Weights that need widening go into the rest of `scratch`.
    fn stage<'b>(
        &self,
        operands: &ConvOperands,
        (bytes, sublayer): (&'b [u8], &SubLayer),
        scratch: &'b mut [u8],
        own: usize,
    ) -> (&'b [u8], &'b mut [f32]) {
        let (scratch, staged) =
            scratch.split_at_mut(own.next_multiple_of(LANES) * size_of::<f32>());
        let weights = widen(self.isa, self.conv, (bytes, operands.zero_points), sublayer, staged);
        (weights, floats_mut(scratch))
    }

    /// Calls `multiply` with each sub-layer of `blocks` and its weights.
    fn for_each_sublayer(
        &self,
        source: WeightSource,
        blocks: Range<usize>,
        window: &mut [u8],
        mut multiply: impl FnMut(&[u8], SubLayer),
    ) -> Result<(), Error> {
        let (conv, depth) = (self.conv, self.conv.layer.depth());
        let (block_step, channel_step) = match source {
            WeightSource::InMemory(_) if conv.dtype == DType::Float32 => (blocks.len(), depth),
            _ => (self.tiling.blocks, self.tiling.channels),
        };
        let sublayers = blocks.clone().step_by(block_step).flat_map(|block| {
            let blocks = block..blocks.end.min(block + block_step);
            let channels = (0..depth).step_by(channel_step);
            channels.map(move |first| SubLayer {
                blocks: blocks.clone(),
                channels: first..depth.min(first + channel_step),
            })
        });
        match source {
            WeightSource::InMemory(all) => sublayers
                .for_each(|sublayer| multiply(&all[weight_range(conv, &sublayer)], sublayer)),
            WeightSource::Streamed { section } => {
                let mut stream = self.store.stream(section, window);
                for sublayer in sublayers {
                    multiply(stream.fetch(weight_range(conv, &sublayer))?, sublayer);
                }
            }
            WeightSource::Unpacked(matrix, matrix_bytes) => sublayers.for_each(|sublayer| {
                let (packed, blocks) =
                    (&mut window[..weight_range(conv, &sublayer).len()], sublayer.blocks.clone());
                match conv.dtype.size() {
                    1 => matrix.pack(matrix_bytes, blocks, packed),
                    _ => {
                        matrix.pack::<f32>(cast_slice(matrix_bytes), blocks, cast_slice_mut(packed))
                    }
                }
                multiply(packed, sublayer);
            }),
        }
        Ok(())
    }
}

/// The bytes of a sub-layer within the layer's panels.
fn weight_range(conv: &Conv, SubLayer { blocks, channels }: &SubLayer) -> Range<usize> {
    let [first, end] = [channels.start, channels.end].map(|at| conv.channels_before(at));
    let [start, len] = [blocks.start * conv.depth + first, blocks.len() * (end - first)];
    let channel_bytes = conv.layer.window.taps() * LANES * conv.dtype.size();
    start * channel_bytes..(start + len) * channel_bytes
}

/// Weights as the kernel takes them: where they are, or widened into `staged`.
fn widen<'a>(
    isa: Isa,
    conv: &Conv,
    (bytes, zero_points): (&'a [u8], Option<&[f32]>),
    SubLayer { blocks, channels }: &SubLayer,
    staged: &'a mut [u8],
) -> &'a [u8] {
    if conv.dtype == DType::Float32 {
        return bytes;
    }
    let taps = conv.layer.window.taps();
    // A pair of `i16` is as large as a float.
    let wide = &mut staged[..blocks.len() * channels.len() * taps * LANES * size_of::<f32>()];
    match conv.dtype {
        DType::Float16 => cast_slice::<_, u16>(bytes)
            .reinterpret_cast::<f16>()
            .convert_to_f32_slice(cast_slice_mut(wide)),
        DType::Bfloat16 => cast_slice::<_, u16>(bytes)
            .reinterpret_cast::<bf16>()
            .convert_to_f32_slice(cast_slice_mut(wide)),
        _ => {
            let weights = quantized(conv, (bytes, zero_points), blocks);
            match conv.is_integer {
                true => weights.to_pairs(isa, cast_slice_mut(wide)),
                false => weights.to_floats(isa, cast_slice_mut(wide)),
            }
        }
    }
    wide
}

/// The 8-bit weights of a sub-layer with these `blocks`.
fn quantized<'a>(
    conv: &Conv,
    (bytes, zero_points): (&'a [u8], Option<&'a [f32]>),
    blocks: &Range<usize>,
) -> QuantizedWeights<'a> {
    let taps = conv.layer.window.taps();
    QuantizedWeights {
        bytes,
        signed: conv.dtype == DType::Int8,
        zero_points: &zero_points.expect("8-bit weights have zero points")[blocks.start * LANES..],
        channels: bytes.len() / (blocks.len() * taps * LANES),
        taps,
    }
}
