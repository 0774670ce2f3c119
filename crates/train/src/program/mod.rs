//! One training step, as a list of actions on tiles.
//!
//! A batch is split into *micro-batches* of a few examples, and large weights into *shards* of a
//! few output channels. A *tile* is one micro-batch of a tensor, or one shard. A micro-batch goes
//! through as many layers as it can while it is in the cache: up to a batch normalisation, or until
//! many weights have been used.

mod backward;
mod forward;

use std::ops::Range;

use arrayvec::ArrayVec;
use cloister_kernels::training::RangeCopy;
use cloister_kernels::{ImageLayout, LANES};

use crate::Error;
use crate::loader::DataLoader;
use crate::network::{Network, ParameterKind};

/// The target size of a tile in floats. A tile is larger only if one example or one block of
/// channels is.
const TILE_LEN: usize = 256 << 10;
/// How many weights a micro-batch goes through before the next micro-batch gets its turn.
const STRETCH_LEN: usize = 512 << 10;
const MAX_ACTIONS: usize = 1 << 20;
pub(crate) const MAX_OPERANDS: usize = 6;

/// An index into [`Program::lens`].
pub(crate) type Tile = usize;
/// The empty tile, which stands for an absent operand.
pub(crate) const NONE: Tile = 0;

/// The tiles that last from step to step: the parameters and the optimizer's state. They are the
/// first tiles of every program.
pub(crate) struct PersistentTiles {
    /// Each tile's length in floats.
    pub lens: Vec<usize>,
    /// Each parameter's shards.
    pub shards: Vec<Vec<Shard>>,
}

/// The part of a parameter that belongs to a range of output channels.
#[derive(Clone)]
pub(crate) struct Shard {
    /// The output channels, in blocks of [`LANES`].
    pub blocks: Range<usize>,
    /// The number of floats that a sealed file stores. A vector's tile is padded beyond that.
    pub stored: usize,
    /// The values, and the optimizer's two moments. Unused moments are [`NONE`].
    pub tiles: [Tile; 3],
}

pub(crate) struct Program {
    /// Each tile's length in floats.
    pub lens: Vec<usize>,
    pub actions: Vec<Action>,
}

pub(crate) struct Action {
    pub task: Task,
    pub layer: usize,
    /// The examples of the batch that the action covers.
    pub examples: Range<usize>,
    pub tiles: ArrayVec<Tile, MAX_OPERANDS>,
    /// The first `written` of `tiles` are outputs, and the rest are inputs.
    pub written: usize,
}

/// What an action computes. Each variant lists its operands as `outputs <- inputs`.
///
/// `x` and `y` are the layer's input and output, and `dx` and `dy` their gradients. `sums` has two
/// sums for each channel of each example. `coefficients` has what the batch normalisation kernels
/// need for each channel. A range is in blocks of output channels.
#[derive(Clone)]
pub(crate) enum Task {
    /// `x, targets, records <-` the data set. `records` is the buffer for decryption.
    LoadBatch,
    /// `dy <- y, targets`. It also adds to the loss and the accuracy.
    Loss,
    /// `y <- x, weights, bias`
    Conv(Range<usize>),
    /// `transposed weights <- weights`
    TransposeWeights(Range<usize>),
    /// `dx <- dy, weights`. The weights are transposed, unless the convolution is grouped.
    ConvGradInput(Range<usize>),
    /// `weight gradient <- x, dy`
    ConvGradWeight(Range<usize>),
    /// `sums <- x or dy`: each plane's sum, and its sum of squared deviations.
    PlaneStats,
    /// `bias gradient <- sums`
    BiasGrad,
    /// `coefficients, running mean, running variance <- scale, shift, sums`. Without `sums`, it
    /// uses the running statistics and leaves them unchanged.
    BatchNormStats,
    /// `y <- x, coefficients`
    BatchNorm,
    /// `sums <- x, dy, coefficients`
    BatchNormGradSums,
    /// `coefficients, scale gradient, shift gradient <- sums`
    BatchNormGradParams,
    /// `dx <- x, dy, coefficients`
    BatchNormGradInput,
    /// `y <- x`, for an activation, pooling, fixed scaling or dropout.
    Planewise,
    /// `dx <- x, y, dy`, for the same layers.
    PlanewiseGradInput,
    /// `destination <- source`, either copying or accumulating.
    Copy(Box<RangeCopy>),
    /// `values, first moment, second moment, gradient`, all changed in place. The number is the
    /// parameter's index.
    OptimizerStep(usize, Range<usize>),
}

impl PersistentTiles {
    pub fn of(network: &Network, moments: usize) -> Self {
        let (mut lens, mut shards) = (vec![0], Vec::new());
        for parameter in &network.parameters {
            let blocks = parameter.outputs.div_ceil(LANES);
            let has_moments = network.layers[parameter.layer].is_trainable
                && parameter.kind != ParameterKind::RunningStat;
            let (each, step) = match parameter.kind {
                ParameterKind::Weights(depth) => {
                    (depth * LANES, (TILE_LEN / (depth * LANES)).max(1))
                }
                ParameterKind::Vector | ParameterKind::RunningStat => (LANES, blocks),
            };
            // The kernels work on four blocks at a time.
            let step = if (5..blocks).contains(&step) { step / 4 * 4 } else { step };
            let shard = |first: usize| {
                let blocks = first..blocks.min(first + step);
                let mut tiles = [NONE; 3];
                for tile in &mut tiles[..=if has_moments { moments } else { 0 }] {
                    *tile = lens.len();
                    lens.push(blocks.len() * each);
                }
                let is_padded = matches!(parameter.kind, ParameterKind::Weights(_));
                Shard {
                    stored: if is_padded { blocks.len() * each } else { parameter.outputs },
                    blocks,
                    tiles,
                }
            };
            shards.push((0..blocks).step_by(step).map(shard).collect());
        }
        Self { lens, shards }
    }

    pub fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Each tile's offset in the pool, if they are resident.
    pub fn offsets(&self) -> Vec<usize> {
        self.lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect()
    }
}

impl Program {
    /// Builds a training step. Without `is_training`, builds only the forward pass and the loss.
    pub fn new(
        network: &Network,
        persistent: &PersistentTiles,
        (loader, batch): (&DataLoader, usize),
        is_training: bool,
    ) -> Result<Self, Error> {
        let largest =
            network.shapes.iter().map(|shape| shape.len(ImageLayout::Blocked)).max().unwrap_or(1);
        let each = 1 << (TILE_LEN / largest).max(1).ilog2();
        let micro_batches: Vec<_> =
            (0..batch).step_by(each).map(|first| first..batch.min(first + each)).collect();
        let operands: usize = network.layers.iter().map(|layer| layer.inputs.len()).sum();
        if micro_batches.len() * 3 * (operands + persistent.shards.iter().flatten().count())
            > MAX_ACTIONS
        {
            return Err(Error::Unfit(
                "one step would take over a million operations; lower --batch".into(),
            ));
        }
        let mut builder = Builder {
            network,
            persistent,
            is_training,
            program: Self { lens: persistent.lens.clone(), actions: Vec::new() },
            queued: micro_batches.iter().map(|_| Vec::new()).collect(),
            micro_batches,
            late: Vec::new(),
            stretch: 0,
            layer: 0,
            values: Vec::new(),
            coefficients: vec![NONE; network.layers.len()],
        };
        let (input, targets) = (builder.tensor(0), builder.batch_tiles(loader.target_len()));
        let records = builder.batch_tiles(loader.record_len());
        builder.each(Task::LoadBatch, |s| ([input[s], targets[s], records[s]], []));
        builder.values.push(input);
        (0..network.layers.len()).for_each(|layer| builder.forward(layer));

        let output = builder.values[network.layers.len()].clone();
        let gradient = if is_training {
            builder.tensor(network.layers.len())
        } else {
            vec![NONE; output.len()]
        };
        builder.each(Task::Loss, |s| ([gradient[s]], [output[s], targets[s]]));
        if is_training {
            builder.backward(gradient);
        }
        builder.flush();
        Ok(builder.program)
    }
}

/// A tensor's tiles, one for each micro-batch.
type BatchTiles = Vec<Tile>;

struct Builder<'a> {
    network: &'a Network,
    persistent: &'a PersistentTiles,
    is_training: bool,
    program: Program,
    micro_batches: Vec<Range<usize>>,
    /// Each micro-batch's actions since the last flush.
    queued: Vec<Vec<Action>>,
    /// Actions that must follow all of those.
    late: Vec<Action>,
    /// The number of weights that the queued actions use.
    stretch: usize,
    layer: usize,
    /// The tiles of each tensor of the forward pass.
    values: Vec<BatchTiles>,
    /// Each batch normalisation's coefficients, by layer.
    coefficients: Vec<Tile>,
}

impl Builder<'_> {
    fn tile(&mut self, len: usize) -> Tile {
        self.program.lens.push(len.next_multiple_of(LANES));
        self.program.lens.len() - 1
    }

    fn batch_tiles(&mut self, each: usize) -> BatchTiles {
        (0..self.micro_batches.len())
            .map(|micro_batch| self.tile(each * self.micro_batches[micro_batch].len()))
            .collect()
    }

    fn tensor(&mut self, tensor: usize) -> BatchTiles {
        self.batch_tiles(self.network.shapes[tensor].len(ImageLayout::Blocked))
    }

    /// Allocates a tile for the two sums of each plane of the layer's output.
    fn sums(&mut self) -> Tile {
        self.tile(self.batch() * self.network.shapes[self.layer + 1].blocks() * 2 * LANES)
    }

    fn batch(&self) -> usize {
        self.micro_batches[self.micro_batches.len() - 1].end
    }

    fn vector(&self, parameter: usize) -> Tile {
        self.persistent.shards[parameter][0].tiles[0]
    }

    /// An action on the whole batch.
    fn action(&self, task: Task, writes: &[Tile], reads: &[Tile]) -> Action {
        let tiles = writes.iter().chain(reads).copied().collect();
        Action { task, layer: self.layer, examples: 0..self.batch(), tiles, written: writes.len() }
    }

    /// Queues `task` for each micro-batch. `tiles` gives that micro-batch's outputs and inputs.
    fn each<const W: usize, const R: usize>(
        &mut self,
        task: Task,
        tiles: impl Fn(usize) -> ([Tile; W], [Tile; R]),
    ) {
        for (micro_batch, examples) in self.micro_batches.iter().enumerate() {
            let (writes, reads) = tiles(micro_batch);
            let action =
                Action { examples: examples.clone(), ..self.action(task.clone(), &writes, &reads) };
            self.queued[micro_batch].push(action);
        }
    }

    /// Adds a whole-batch action before everything that is queued.
    fn before_queued(&mut self, task: Task, writes: &[Tile], reads: &[Tile]) {
        self.program.actions.push(self.action(task, writes, reads));
    }

    /// Adds a whole-batch action after everything that is queued.
    fn after_queued(&mut self, task: Task, writes: &[Tile], reads: &[Tile]) {
        self.late.push(self.action(task, writes, reads));
    }

    /// Emits the queued actions, one micro-batch after another.
    fn flush(&mut self) {
        self.queued
            .iter_mut()
            .chain([&mut self.late])
            .for_each(|list| self.program.actions.append(list));
        self.stretch = 0;
    }

    /// Calls `add` for each shard of `weights`. If the weights are larger than the batch's tensors,
    /// all micro-batches use one shard before the next is loaded.
    fn each_shard(&mut self, weights: usize, mut add: impl FnMut(&mut Self, &Shard)) {
        let shards = &self.persistent.shards[weights];
        let len: usize = shards.iter().map(|shard| shard.stored).sum();
        if self.stretch + len > STRETCH_LEN {
            self.flush();
        }
        let tensors = self
            .network
            .images(self.layer, self.batch())
            .map(|image| image.len(ImageLayout::Blocked));
        for shard in shards {
            add(self, shard);
            if len > STRETCH_LEN.max(tensors[0] + tensors[1]) {
                self.flush();
            }
        }
        self.stretch += len;
    }

    fn copy(&mut self, span: RangeCopy, to: &BatchTiles, from: &BatchTiles) {
        self.each(Task::Copy(Box::new(span)), |s| ([to[s]], [from[s]]));
    }

    /// Describes a copy of all of tensor `from` into tensor `to`, at offset `start`.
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
