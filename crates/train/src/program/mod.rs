//! One step as a list of actions on tiles.
//!
//! A batch is cut into slabs of a few examples, and large weights into pieces of a few outputs.
//! Each slab of a tensor and each piece is a tile. A slab goes through as many layers as it can
//! while it is in the cache: up to a batch normalisation, or until many weights have been used.

mod backward;
mod forward;

use std::ops::Range;

use arrayvec::ArrayVec;
use cloister_kernels::training::RangeCopy;
use cloister_kernels::{ImageLayout, LANES};

use crate::Error;
use crate::feed::Feed;
use crate::network::{Network, Role};

/// In floats: about the most in a slab or a piece, unless one example or block has more.
const TILE_LEN: usize = 256 << 10;
/// The weights that slabs go through one after another.
const STRETCH_LEN: usize = 512 << 10;
const MAX_ACTIONS: usize = 1 << 20;
pub(crate) const MAX_OPERANDS: usize = 6;

/// A position in [`Program::lens`].
pub(crate) type Tile = usize;
/// Stands for an operand that is not needed. It is empty.
pub(crate) const NONE: Tile = 0;

/// The tiles that last from step to step. They are the first of every program.
pub(crate) struct Kept {
    pub lens: Vec<usize>,
    /// For each parameter.
    pub pieces: Vec<Vec<Piece>>,
}

#[derive(Clone)]
pub(crate) struct Piece {
    pub blocks: Range<usize>,
    /// The floats that a section has of it. A vector's tile has some more.
    pub stored: usize,
    /// The values, and the optimizer's two moments.
    pub tiles: [Tile; 3],
}

pub(crate) struct Program {
    /// In floats.
    pub lens: Vec<usize>,
    pub actions: Vec<Action>,
}

pub(crate) struct Action {
    pub task: Task,
    pub layer: usize,
    /// Of the batch.
    pub examples: Range<usize>,
    pub tiles: ArrayVec<Tile, MAX_OPERANDS>,
    /// So many of the first tiles are written.
    pub written: usize,
}

/// Each with the tiles that it writes, and those that it reads. Ranges are blocks of outputs.
#[derive(Clone)]
pub(crate) enum Task {
    /// Input, targets, records.
    Load,
    /// The output's gradient; output, targets.
    Judge,
    /// Output; input, weights, bias.
    Multiply(Range<usize>),
    /// Transposed weights; weights.
    Transpose(Range<usize>),
    /// The input's gradient; the output's, and the weights, transposed unless they are in groups.
    MultiplyBack(Range<usize>),
    /// The weights' gradient; input, the output's gradient.
    Gradient(Range<usize>),
    /// Each plane's moments; a tensor shaped like the output.
    Measure,
    /// The bias's gradient; moments.
    Total,
    /// Norms, running mean, running variance; gain, shift, and moments unless the running ones hold.
    Settle,
    /// Output; input, norms.
    Normalize,
    /// Moments; input, the output's gradient, norms.
    Tally,
    /// Norms, the gradients of the gain and the shift; moments.
    Share,
    /// The input's gradient; input, the output's gradient, norms.
    NormalizeBack,
    /// Output; input.
    Map,
    /// The input's gradient; input, output, the output's gradient.
    MapBack,
    /// To; from.
    Copy(Box<RangeCopy>),
    /// Values, two moments, gradient. The number is the parameter's.
    Update(usize, Range<usize>),
}

impl Kept {
    pub fn of(network: &Network, moments: usize) -> Self {
        let (mut lens, mut pieces) = (vec![0], Vec::new());
        for parameter in &network.parameters {
            let blocks = parameter.outputs.div_ceil(LANES);
            let has_moments =
                network.layers[parameter.layer].learns && parameter.role != Role::Statistic;
            let (each, step) = match parameter.role {
                Role::Weights(depth) => (depth * LANES, (TILE_LEN / (depth * LANES)).max(1)),
                Role::Vector | Role::Statistic => (LANES, blocks),
            };
            // Register tiles take four blocks.
            let step = if (5..blocks).contains(&step) { step / 4 * 4 } else { step };
            let piece = |first: usize| {
                let blocks = first..blocks.min(first + step);
                let mut tiles = [NONE; 3];
                for tile in &mut tiles[..=if has_moments { moments } else { 0 }] {
                    *tile = lens.len();
                    lens.push(blocks.len() * each);
                }
                let is_padded = matches!(parameter.role, Role::Weights(_));
                Piece {
                    stored: if is_padded { blocks.len() * each } else { parameter.outputs },
                    blocks,
                    tiles,
                }
            };
            pieces.push((0..blocks).step_by(step).map(piece).collect());
        }
        Self { lens, pieces }
    }
}

impl Program {
    /// Without `learns`, it only scores a batch.
    pub fn new(
        network: &Network,
        kept: &Kept,
        (feed, batch): (&Feed, usize),
        learns: bool,
    ) -> Result<Self, Error> {
        let largest =
            network.shapes.iter().map(|shape| shape.len(ImageLayout::Blocked)).max().unwrap_or(1);
        let each = 1 << (TILE_LEN / largest).max(1).ilog2();
        let slabs: Vec<_> =
            (0..batch).step_by(each).map(|first| first..batch.min(first + each)).collect();
        let operands: usize = network.layers.iter().map(|layer| layer.inputs.len()).sum();
        if slabs.len() * 3 * (operands + kept.pieces.iter().flatten().count()) > MAX_ACTIONS {
            return Err(Error::Unfit(
                "one step would have over a million parts; lower --batch".into(),
            ));
        }
        let mut builder = Builder {
            network,
            kept,
            learns,
            program: Self { lens: kept.lens.clone(), actions: Vec::new() },
            waiting: slabs.iter().map(|_| Vec::new()).collect(),
            slabs,
            late: Vec::new(),
            stretch: 0,
            layer: 0,
            values: Vec::new(),
            norms: vec![NONE; network.layers.len()],
        };
        let (input, targets) = (builder.tensor(0), builder.slabs_of(feed.target_len()));
        let records = builder.slabs_of(feed.record_len());
        builder.each(Task::Load, |s| ([input[s], targets[s], records[s]], []));
        builder.values.push(input);
        (0..network.layers.len()).for_each(|layer| builder.forward(layer));

        let output = builder.values[network.layers.len()].clone();
        let gradient =
            if learns { builder.tensor(network.layers.len()) } else { vec![NONE; output.len()] };
        builder.each(Task::Judge, |s| ([gradient[s]], [output[s], targets[s]]));
        if learns {
            builder.backward(gradient);
        }
        builder.flush();
        Ok(builder.program)
    }
}

/// A tile for each slab.
type Slabs = Vec<Tile>;

struct Builder<'a> {
    network: &'a Network,
    kept: &'a Kept,
    learns: bool,
    program: Program,
    slabs: Vec<Range<usize>>,
    /// Each slab's actions since the last flush, and those that follow all of them.
    waiting: Vec<Vec<Action>>,
    late: Vec<Action>,
    /// The weights that the waiting actions use.
    stretch: usize,
    layer: usize,
    values: Vec<Slabs>,
    /// For each layer.
    norms: Vec<Tile>,
}

impl Builder<'_> {
    fn tile(&mut self, len: usize) -> Tile {
        self.program.lens.push(len.next_multiple_of(LANES));
        self.program.lens.len() - 1
    }

    fn slabs_of(&mut self, each: usize) -> Slabs {
        (0..self.slabs.len()).map(|slab| self.tile(each * self.slabs[slab].len())).collect()
    }

    fn tensor(&mut self, tensor: usize) -> Slabs {
        self.slabs_of(self.network.shapes[tensor].len(ImageLayout::Blocked))
    }

    /// Room for the moments of each plane of the layer's output.
    fn moments(&mut self) -> Tile {
        self.tile(self.batch() * self.network.shapes[self.layer + 1].blocks() * 2 * LANES)
    }

    fn batch(&self) -> usize {
        self.slabs[self.slabs.len() - 1].end
    }

    fn vector(&self, parameter: usize) -> Tile {
        self.kept.pieces[parameter][0].tiles[0]
    }

    /// For the whole batch.
    fn action(&self, task: Task, writes: &[Tile], reads: &[Tile]) -> Action {
        let tiles = writes.iter().chain(reads).copied().collect();
        Action { task, layer: self.layer, examples: 0..self.batch(), tiles, written: writes.len() }
    }

    fn each<const W: usize, const R: usize>(
        &mut self,
        task: Task,
        tiles: impl Fn(usize) -> ([Tile; W], [Tile; R]),
    ) {
        for (slab, examples) in self.slabs.iter().enumerate() {
            let (writes, reads) = tiles(slab);
            let action =
                Action { examples: examples.clone(), ..self.action(task.clone(), &writes, &reads) };
            self.waiting[slab].push(action);
        }
    }

    /// Before all that waits.
    fn now(&mut self, task: Task, writes: &[Tile], reads: &[Tile]) {
        self.program.actions.push(self.action(task, writes, reads));
    }

    fn afterwards(&mut self, task: Task, writes: &[Tile], reads: &[Tile]) {
        self.late.push(self.action(task, writes, reads));
    }

    fn flush(&mut self) {
        self.waiting
            .iter_mut()
            .chain([&mut self.late])
            .for_each(|list| self.program.actions.append(list));
        self.stretch = 0;
    }

    /// Weights that are larger than the batch's tensors go past all slabs one piece at a time.
    fn each_piece(&mut self, weights: usize, mut add: impl FnMut(&mut Self, &Piece)) {
        let pieces = &self.kept.pieces[weights];
        let len: usize = pieces.iter().map(|piece| piece.stored).sum();
        if self.stretch + len > STRETCH_LEN {
            self.flush();
        }
        let tensors = self
            .network
            .images(self.layer, self.batch())
            .map(|image| image.len(ImageLayout::Blocked));
        for piece in pieces {
            add(self, piece);
            if len > STRETCH_LEN.max(tensors[0] + tensors[1]) {
                self.flush();
            }
        }
        self.stretch += len;
    }

    fn copy(&mut self, span: RangeCopy, to: &Slabs, from: &Slabs) {
        self.each(Task::Copy(Box::new(span)), |s| ([to[s]], [from[s]]));
    }

    /// All of tensor `from`, into tensor `to` from `start` on.
    fn span(&self, from: usize, (to, start): (usize, usize), adds: bool) -> RangeCopy {
        let (from, to) = (self.network.shapes[from], self.network.shapes[to]);
        RangeCopy {
            from: (from, 0),
            to: (to, start),
            len: from.len(ImageLayout::Plain),
            accumulates: adds,
        }
    }
}
