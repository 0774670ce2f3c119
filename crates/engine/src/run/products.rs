//! A convolution or a matrix product, one sub-layer at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::DType;
use cloister_kernels::{
    Crew, Epilogue, Isa, LANES, Layout, Levels, Matrix, Panels, Region, Residual, Winograd,
};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::pool::floats_mut;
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
    pub operands: Operands<'a>,
}

pub(super) struct Operands<'a> {
    pub residual: Option<&'a [f32]>,
    /// Whether the output holds the residual.
    pub in_place: bool,
    pub input: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub weights: Option<&'a [u8]>,
    pub zeros: Option<&'a [f32]>,
}

/// Where the panels come from.
#[derive(Clone, Copy)]
enum Supply<'a> {
    Whole(&'a [u8]),
    Streamed { section: usize },
    Packed(Matrix, &'a [u8]),
}

impl Layer<'_> {
    pub fn run(&self, crew: &mut Crew, room: &mut [u8], output: &mut [f32]) -> Result<(), Error> {
        let (Product { layer, weights, dtype, .. }, input) = (self.product, self.operands.input);
        let (held, room) = room.split_at_mut(self.cut.held);
        match *weights {
            Weights::Stored { section } => {
                let supply = match self.store.resident(section) {
                    whole if whole.len() == self.store.len(section) => Supply::Whole(whole),
                    _ if held.is_empty() => Supply::Streamed { section },
                    _ => {
                        self.store.copy(crew, section, held)?;
                        Supply::Whole(held)
                    }
                };
                self.share_out(crew, supply, input, room, output)
            }
            Weights::Computed { matrix, stack } => {
                let matrices = self.operands.weights.expect("computed weights are read");
                (matrices.chunks(matrix.outputs * matrix.depth * dtype.size()).take(stack))
                    .zip(input.chunks(layer.input.len(layer.layout)))
                    .zip(output.chunks_mut(layer.output.len(Layout::Blocked)))
                    .try_for_each(|((source, input), output)| {
                        self.share_out(crew, Supply::Packed(matrix, source), input, room, output)
                    })
            }
        }
    }

    fn winograd(&self) -> Option<Winograd> {
        self.cut.winograd.map(|tiles| Winograd::new(self.product.layer, tiles, self.cut.blocks))
    }

    fn share_out(
        &self,
        crew: &mut Crew,
        supply: Supply,
        input: &[f32],
        mut room: &mut [u8],
        output: &mut [f32],
    ) -> Result<(), Error> {
        let Cut { share, scratch, window, .. } = *self.cut;
        let whole = match self.winograd() {
            Some(winograd) => winograd.region(output),
            None => self.product.layer.region(output),
        };
        let (blocks, cells) = self.piece(supply, &whole);
        let pieces = Mutex::new(whole.split(blocks, cells));
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        let rooms = (0..share.count).map(|_| {
            [scratch, window].map(|len| room.split_off_mut(..len).expect("each has room"))
        });
        crew.try_each(rooms, |[scratch, window]| {
            std::iter::from_fn(next)
                .try_for_each(|piece| self.compute(supply, input, [scratch, window], piece))
        })
    }

    /// The blocks and cells that a thread takes at a time. Where it costs nothing, that is less
    /// than its share, so that a core that is slowed by its neighbours holds up no other.
    fn piece(&self, supply: Supply, whole: &Region) -> (usize, usize) {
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

    /// One piece.
    fn compute(
        &self,
        supply: Supply,
        input: &[f32],
        [scratch, window]: [&mut [u8]; 2],
        mut output: Region,
    ) -> Result<(), Error> {
        let (isa, layer, operands) = (self.isa, &self.product.layer, &self.operands);
        let residual = match operands.residual {
            Some(residual) => Residual::Separate(residual),
            None if operands.in_place => Residual::InOutput,
            None => Residual::None,
        };
        let epilogue =
            Epilogue { bias: operands.bias, residual, activation: self.product.activation };
        let (winograd, blocks) = (self.winograd(), output.blocks());
        let own = winograd.map_or_else(|| layer.scratch_len(), |winograd| winograd.scratch_len());
        let (scratch, staged) = floats_mut(scratch).split_at_mut(own.next_multiple_of(LANES));
        let Some(winograd) = winograd else {
            return self.each_part(supply, blocks, (window, staged), |panels| {
                layer.run(isa, input, panels, &epilogue, scratch, &mut output);
            });
        };
        winograd.passes(&output).try_for_each(|mut pass| {
            self.each_part(supply, blocks.clone(), (window, staged), |panels| {
                winograd.run(isa, (input, &mut pass), panels, &epilogue, scratch, &mut output);
            })
        })
    }

    /// Brings in the weights of `blocks`, one sub-layer at a time.
    fn each_part(
        &self,
        supply: Supply,
        blocks: Range<usize>,
        (window, staged): (&mut [u8], &mut [f32]),
        mut multiply: impl FnMut(&Panels),
    ) -> Result<(), Error> {
        let (product, depth) = (self.product, self.product.layer.depth());
        let (block_step, channel_step) = match supply {
            Supply::Whole(_) if product.dtype == DType::Float32 => (blocks.len(), depth),
            _ => (self.cut.blocks, self.cut.channels),
        };
        let parts = blocks.clone().step_by(block_step).flat_map(|block| {
            let blocks = block..blocks.end.min(block + block_step);
            let channels = (0..depth).step_by(channel_step);
            channels.map(move |first| (blocks.clone(), first..depth.min(first + channel_step)))
        });
        let mut multiply = |bytes: &[u8], part: Part| {
            let weights = widen(self.isa, product, (bytes, self.operands.zeros), &part, staged);
            multiply(&Panels { weights, blocks: part.0, channels: part.1 });
        };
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
                let (packed, blocks) = (&mut window[..place(product, &part).len()], part.0.clone());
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
fn place(product: &Product, (blocks, channels): &Part) -> Range<usize> {
    let [first, end] = [channels.start, channels.end].map(|at| product.channels_before(at));
    let [start, len] = [blocks.start * product.depth + first, blocks.len() * (end - first)];
    let channel_bytes = product.layer.window.taps() * LANES * product.dtype.size();
    start * channel_bytes..(start + len) * channel_bytes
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
