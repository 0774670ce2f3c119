//! A convolution or a matrix product, one sub-layer at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use arrayvec::ArrayVec;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cloister_graph::DType;
use cloister_kernels::{
    Epilogue, ImageLayout, Isa, LANES, OutputRegion, Panels, QuantizedWeights, Residual,
    ThreadPool, WeightMatrix, Winograd,
};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::MAX_BATCH;
use super::pool::floats_mut;
use super::steps::Loan;
use super::weights::Store;
use crate::Error;
use crate::plan::Cut;
use crate::step::{Product, Weights};

const _: () = assert!(cloister_graph::PANEL == LANES, "stored panels are used as they are");

/// The most pieces in a share, and the least that a piece has.
const PIECES: usize = 8;
const PIECE_PIXELS: usize = 48;
const PIECE_BLOCKS: usize = 4;

pub(super) struct Layer<'a> {
    pub isa: Isa,
    pub store: Store<'a>,
    pub product: &'a Product,
    pub cut: &'a Cut,
}

#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub residual: Option<&'a [u8]>,
    /// Whether the output holds the residual.
    pub in_place: bool,
    pub input: &'a [u8],
    pub bias: Option<&'a [u8]>,
    pub weights: Option<&'a [u8]>,
    pub zeros: Option<&'a [f32]>,
}

/// Where the panels come from.
#[derive(Clone, Copy)]
enum Supply<'a> {
    Whole(&'a [u8]),
    Streamed { section: usize },
    Packed(WeightMatrix, &'a [u8]),
}

/// One request's part in a piece.
struct Lane<'a, 'b> {
    operands: Operands<'a>,
    scratch: &'a mut [u8],
    output: OutputRegion<'b>,
}

/// The part of a layer whose weights are brought in together.
struct Part {
    /// Blocks of output channels.
    blocks: Range<usize>,
    /// Input channels, which count pairs in an integer layer.
    channels: Range<usize>,
}

impl Part {
    fn panels<'a, E: Pod>(&self, weights: &'a [u8]) -> Panels<'a, E> {
        Panels {
            weights: cast_slice(weights),
            blocks: self.blocks.clone(),
            channels: self.channels.clone(),
        }
    }
}

impl<'a> Layer<'a> {
    pub fn run(
        &self,
        thread_pool: &mut ThreadPool,
        operands: Operands,
        room: &mut [u8],
        output: &mut [f32],
    ) -> Result<(), Error> {
        let Product { layer, weights, dtype, .. } = self.product;
        let (held, room) = room.split_at_mut(self.cut.held);
        match *weights {
            Weights::Stored { section } => {
                let supply = self.supply(thread_pool, section, held)?;
                self.share_out(thread_pool, supply, operands, room, output)
            }
            Weights::Computed { matrix, stack } => {
                let matrices = operands.weights.expect("computed weights are read");
                (matrices.chunks(matrix.outputs * matrix.depth * dtype.size()).take(stack))
                    .zip(operands.input.chunks(layer.input.len(layer.layout) * size_of::<f32>()))
                    .zip(output.chunks_mut(layer.output.len(ImageLayout::Blocked)))
                    .try_for_each(|((source, input), output)| {
                        self.share_out(
                            thread_pool,
                            Supply::Packed(matrix, source),
                            Operands { input, ..operands },
                            room,
                            output,
                        )
                    })
            }
        }
    }

    /// On one thread, with stored weights. Each sub-layer serves all before the next is decrypted.
    pub fn run_together(
        &self,
        thread_pool: &mut ThreadPool,
        loans: impl Iterator<Item = Loan<'a>>,
    ) -> Result<(), Error> {
        let (Weights::Stored { section }, 1) = (self.product.weights, self.cut.share.count) else {
            unreachable!("a batch has a plan for one thread")
        };
        let (mut held, mut window) = (&mut [][..], &mut [][..]);
        let lane = |Loan { out, room, reads }: Loan<'a>| {
            let (rest, scratch);
            (held, rest) = room.split_at_mut(self.cut.held);
            (scratch, window) = rest.split_at_mut(self.cut.scratch);
            Lane { operands: reads.of_product(), scratch, output: self.region(floats_mut(out)) }
        };
        let mut lanes: ArrayVec<_, MAX_BATCH> = loans.map(lane).collect();
        self.compute(self.supply(thread_pool, section, held)?, window, &mut lanes)
    }

    fn supply<'b>(
        &'b self,
        thread_pool: &mut ThreadPool,
        section: usize,
        held: &'b mut [u8],
    ) -> Result<Supply<'b>, Error> {
        Ok(match self.store.resident(section) {
            whole if whole.len() == self.store.len(section) => Supply::Whole(whole),
            _ if held.is_empty() => Supply::Streamed { section },
            _ => {
                self.store.copy(thread_pool, section, held)?;
                Supply::Whole(held)
            }
        })
    }

    fn winograd(&self) -> Option<Winograd> {
        self.cut.winograd.map(|tiles| Winograd::new(self.product.layer, tiles, self.cut.blocks))
    }

    fn region<'b>(&self, output: &'b mut [f32]) -> OutputRegion<'b> {
        match self.winograd() {
            Some(winograd) => winograd.region(output),
            None => self.product.layer.region(output),
        }
    }

    fn share_out(
        &self,
        thread_pool: &mut ThreadPool,
        supply: Supply,
        operands: Operands,
        mut room: &mut [u8],
        output: &mut [f32],
    ) -> Result<(), Error> {
        let (Cut { share, scratch, window, .. }, whole) = (*self.cut, self.region(output));
        let (blocks, cells) = self.piece(supply, &whole);
        let pieces = Mutex::new(whole.split(blocks, cells));
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        let rooms = (0..share.count).map(|_| {
            [scratch, window].map(|len| room.split_off_mut(..len).expect("each has room"))
        });
        thread_pool.try_for_each(rooms, |[scratch, window]| {
            std::iter::from_fn(next).try_for_each(|output| {
                self.compute(supply, window, &mut [Lane { operands, scratch, output }])
            })
        })
    }

    /// The blocks and cells that a thread takes at a time. Where it costs nothing, that is less
    /// than its share, so that a core that is slowed by its neighbours holds up no other.
    fn piece(&self, supply: Supply, whole: &OutputRegion) -> (usize, usize) {
        let Cut { share, winograd, .. } = *self.cut;
        let (is_whole, by_cells) =
            (matches!(supply, Supply::Whole(_)), share.cells < whole.cells().len());
        match winograd {
            _ if share.count == 1 => (share.blocks, share.cells),
            Some(tiles) if by_cells => (share.blocks, tiles),
            None if by_cells && is_whole && self.product.dtype == DType::Float32 => {
                let count = (share.cells / PIECE_PIXELS).clamp(1, PIECES);
                (share.blocks, share.cells.div_ceil(count))
            }
            None if !by_cells => {
                let unit = if is_whole {
                    PIECE_BLOCKS
                } else {
                    self.cut.blocks.next_multiple_of(PIECE_BLOCKS)
                };
                let count = (share.blocks / unit).clamp(1, PIECES);
                let even =
                    (1..=count).rev().find(|count| share.blocks.is_multiple_of(count * unit));
                (share.blocks / even.unwrap_or(1), share.cells)
            }
            _ => (share.blocks, share.cells),
        }
    }

    /// One piece, which is the same in each lane.
    fn compute(&self, supply: Supply, window: &mut [u8], lanes: &mut [Lane]) -> Result<(), Error> {
        let (isa, layer, blocks) = (self.isa, &self.product.layer, lanes[0].output.blocks());
        let Some(winograd) = self.winograd() else {
            return self.each_part(supply, blocks, window, |bytes, part| {
                for Lane { operands, scratch, output } in &mut *lanes {
                    let (weights, scratch) =
                        self.stage(operands, (bytes, &part), scratch, layer.scratch_len());
                    let input = operands.input;
                    if self.product.is_integer {
                        let (panels, epilogue) = (part.panels(weights), self.epilogue(operands));
                        layer.run_integer(
                            isa,
                            cast_slice(input),
                            &panels,
                            &epilogue,
                            scratch,
                            output,
                        );
                    } else {
                        let (panels, epilogue) = (part.panels(weights), self.epilogue(operands));
                        layer.run(isa, cast_slice(input), &panels, &epilogue, scratch, output);
                    }
                }
            });
        };
        winograd.passes(&lanes[0].output).try_for_each(|pass| {
            let mut passes: ArrayVec<_, MAX_BATCH> = lanes.iter().map(|_| pass.clone()).collect();
            self.each_part(supply, blocks.clone(), window, |bytes, part| {
                for (Lane { operands, scratch, output }, pass) in lanes.iter_mut().zip(&mut passes)
                {
                    let (weights, scratch) =
                        self.stage(operands, (bytes, &part), scratch, winograd.scratch_len());
                    let (panels, epilogue) = (part.panels(weights), self.epilogue(operands));
                    let input = cast_slice(operands.input);
                    winograd.run(isa, (input, pass), &panels, &epilogue, scratch, output);
                }
            })
        })
    }

    /// `T` is the type of the layer's sums.
    fn epilogue<'b, T: Pod>(&self, operands: &Operands<'b>) -> Epilogue<'b, T> {
        let residual = match operands.residual {
            Some(residual) => Residual::Separate(cast_slice(residual)),
            None if operands.in_place => Residual::InOutput,
            None => Residual::None,
        };
        Epilogue {
            bias: operands.bias.map(cast_slice),
            residual,
            activation: self.product.activation,
        }
    }

    /// Returns a part's weights in the kernel's element type, and the kernel's `own` floats of
    /// scratch. Weights that need widening go into the rest of `scratch`.
    fn stage<'b>(
        &self,
        operands: &Operands,
        (bytes, part): (&'b [u8], &Part),
        scratch: &'b mut [u8],
        own: usize,
    ) -> (&'b [u8], &'b mut [f32]) {
        let (scratch, staged) =
            scratch.split_at_mut(own.next_multiple_of(LANES) * size_of::<f32>());
        (widen(self.isa, self.product, (bytes, operands.zeros), part, staged), floats_mut(scratch))
    }

    /// Brings in the weights of `blocks`, one sub-layer at a time.
    fn each_part(
        &self,
        supply: Supply,
        blocks: Range<usize>,
        window: &mut [u8],
        mut multiply: impl FnMut(&[u8], Part),
    ) -> Result<(), Error> {
        let (product, depth) = (self.product, self.product.layer.depth());
        let (block_step, channel_step) = match supply {
            Supply::Whole(_) if product.dtype == DType::Float32 => (blocks.len(), depth),
            _ => (self.cut.blocks, self.cut.channels),
        };
        let parts = blocks.clone().step_by(block_step).flat_map(|block| {
            let blocks = block..blocks.end.min(block + block_step);
            let channels = (0..depth).step_by(channel_step);
            channels.map(move |first| Part {
                blocks: blocks.clone(),
                channels: first..depth.min(first + channel_step),
            })
        });
        match supply {
            Supply::Whole(all) => {
                parts.for_each(|part| multiply(&all[place(product, &part)], part))
            }
            Supply::Streamed { section } => {
                let mut stream = self.store.stream(section, window);
                for part in parts {
                    multiply(stream.fetch(place(product, &part))?, part);
                }
            }
            Supply::Packed(matrix, source) => parts.for_each(|part| {
                let (packed, blocks) =
                    (&mut window[..place(product, &part).len()], part.blocks.clone());
                match product.dtype.size() {
                    1 => matrix.pack(source, blocks, packed),
                    _ => matrix.pack::<f32>(cast_slice(source), blocks, cast_slice_mut(packed)),
                }
                multiply(packed, part);
            }),
        }
        Ok(())
    }
}

/// Where a part lies in the panels, as bytes.
fn place(product: &Product, Part { blocks, channels }: &Part) -> Range<usize> {
    let [first, end] = [channels.start, channels.end].map(|at| product.channels_before(at));
    let [start, len] = [blocks.start * product.depth + first, blocks.len() * (end - first)];
    let channel_bytes = product.layer.window.taps() * LANES * product.dtype.size();
    start * channel_bytes..(start + len) * channel_bytes
}

/// Weights as the kernel takes them: where they are, or widened into `staged`.
fn widen<'a>(
    isa: Isa,
    product: &Product,
    (bytes, zero_points): (&'a [u8], Option<&[f32]>),
    Part { blocks, channels }: &Part,
    staged: &'a mut [u8],
) -> &'a [u8] {
    if product.dtype == DType::Float32 {
        return bytes;
    }
    let taps = product.layer.window.taps();
    // A pair of `i16` is as large as a float.
    let wide = &mut staged[..blocks.len() * channels.len() * taps * LANES * size_of::<f32>()];
    match product.dtype {
        DType::Float16 => cast_slice::<_, u16>(bytes)
            .reinterpret_cast::<f16>()
            .convert_to_f32_slice(cast_slice_mut(wide)),
        DType::Bfloat16 => cast_slice::<_, u16>(bytes)
            .reinterpret_cast::<bf16>()
            .convert_to_f32_slice(cast_slice_mut(wide)),
        dtype => {
            let weights = QuantizedWeights {
                bytes,
                signed: dtype == DType::Int8,
                zero_points: &zero_points.expect("8-bit weights have zero points")
                    [blocks.start * LANES..],
                channels: bytes.len() / (blocks.len() * taps * LANES),
                taps,
            };
            match product.is_integer {
                true => weights.to_pairs(isa, cast_slice_mut(wide)),
                false => weights.to_floats(isa, cast_slice_mut(wide)),
            }
        }
    }
    wide
}
