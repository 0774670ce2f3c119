//! What a program consists of.

use std::ops::Range;

use arrayvec::ArrayVec;
use cloister_graph::{Binary, Unary, ValueId};
use cloister_kernels::training::{MatrixOrder, RangeCopy};
use cloister_kernels::{ImageShape, StridedLoop};

use super::{NONE, Tile};
use crate::network::TextInput;

pub(crate) const MAX_OPERANDS: usize = 7;

pub(crate) struct Action {
    pub task: Task,
    /// The value that it computes. For a gradient's own kernel, that of the forward pass.
    pub value: ValueId,
    /// The examples of the batch that it covers. It is `0..1` if its operands are all shared.
    pub examples: Range<usize>,
    /// No tile is here twice: a repeat is [`NONE`].
    pub tiles: ArrayVec<Tile, MAX_OPERANDS>,
    /// For each operand, the position in `tiles` of its first occurrence.
    pub sources: [u8; MAX_OPERANDS],
    /// The first `written` of `tiles` are outputs, and the rest are inputs.
    pub written: usize,
}

/// What an action computes. Each variant lists its operands as `outputs <- inputs`.
///
/// `x` and `y` are a layer's input and output, and `dx` and `dy` their gradients. `sums` has two
/// sums for each channel of each example. `coefficients` has what the batch normalisation kernels
/// need for each channel. A gradient of weights is added to what its tile holds, from the second
/// example of a step on.
#[derive(Clone)]
pub(crate) enum Task {
    /// `x, targets, records <-` the data set. `records` is the buffer for decryption.
    LoadBatch,
    /// `input <- tokens and their flags`
    TextInput(TextInput),
    /// `scores, dy <- y, targets`
    Loss,
    /// `statistics <- logits, tokens`, for this range of the vocabulary.
    TokenStats(Range<usize>),
    /// `scores <- statistics, tokens`
    TokenLoss,
    /// `logits <- statistics, tokens`. It turns the logits into their gradient.
    TokenGradient(Range<usize>),
    /// `<- scores`. It adds each example's to the totals.
    Score,

    /// `y <- x, weights, bias`, for these blocks of output channels.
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
    /// `y <- x`
    Pool,
    /// `dx <- dy, x, y`
    PoolGradInput,

    /// `panels of float32 <- weights`, for a shard with this many outputs.
    Unpack { outputs: usize, transposes: bool },
    /// `y <- x, weights, bias`
    Dense(Columns),
    /// `dx <- dy, transposed weights`
    DenseGradInput(Columns),
    /// `weight gradient <- x, dy`
    DenseGradWeight(Columns),
    /// `sum <- rows` of this many floats.
    SumRows(usize),
    /// `y <- table, indices`, for these rows of the table.
    Lookup(Range<usize>),
    /// `table's gradient <- dy, indices`
    LookupGradient(Range<usize>),
    /// `y <- left, right`, each given as the value that holds it.
    MatMul(Box<[StackedMatrices; 2]>),
    /// `y by heads <- queries, keys, values, cosines, sines`
    Attention,
    /// `their gradients <- queries, keys, values, cosines, sines, dy`
    AttentionGradient,

    /// `y <- x`, in any layout.
    Map(Unary),
    /// `dx <- dy, x or y`, in any layout.
    MapGradient(Unary),
    /// `y <- a, b`, in any layout. The flags say which operands are single numbers.
    Zip(Binary, [bool; 2]),
    /// `y <- x` or `dx <- dy`. The number tells the dropout layers apart.
    Dropout(f32, u64),
    /// `y <-` its operands: any primitive, in row-major order.
    Compute,
    /// `destination <- source`, from the first layout to the second.
    Relayout(Box<[ImageShape; 2]>),
    /// `destination <- source`, between blocked images.
    Copy(Box<RangeCopy>),
    /// `destination <- source`, in row-major order.
    Move(Box<Movement>),

    /// `<- gradient`. It adds the squares to the norm. The numbers are a parameter and its shard.
    Norm(usize, usize),
    /// `values, first moment, second moment <- gradient`
    OptimizerStep(usize, usize),
    /// Sends or receives one tile.
    Exchange(Exchange),
}

/// The outputs of a matrix that one shard has.
#[derive(Clone)]
pub(crate) struct Columns {
    pub outputs: Range<usize>,
    /// Whether `y` or `dy` has only these columns, and not all.
    pub is_apart: bool,
}

/// One operand of a batched product: where its matrices lie in the value `source`.
#[derive(Clone, Copy)]
pub(crate) struct StackedMatrices {
    pub source: ValueId,
    pub start: usize,
    /// The distance from one matrix to the next.
    pub stride: usize,
    pub order: MatrixOrder,
}

/// A strided copy for each example.
#[derive(Clone, Copy)]
pub(crate) struct Movement {
    pub strided: StridedLoop,
    /// The distance in floats between the source's examples.
    pub source_stride: usize,
    /// Whether the destination is zeroed first.
    pub clears: bool,
}

/// A message between workers.
#[derive(Clone, Copy)]
pub(crate) enum Exchange {
    /// Gets a partial sum from the previous worker.
    Receive,
    /// Passes it to the next.
    Send,
    /// Brings the last worker's tile to all others.
    Broadcast,
    /// Completes a tile in which each worker has filled this many floats for each of its examples.
    AllGather(usize),
}

impl Action {
    pub fn new(
        task: Task,
        (value, examples): (ValueId, Range<usize>),
        writes: impl ExactSizeIterator<Item = Tile>,
        reads: impl Iterator<Item = Tile>,
    ) -> Self {
        let (written, mut tiles, mut sources) = (writes.len(), ArrayVec::new(), [0; MAX_OPERANDS]);
        for (at, tile) in writes.chain(reads).enumerate() {
            let earlier = tiles.iter().position(|&own| own == tile && tile != NONE);
            sources[at] = earlier.unwrap_or(at) as u8;
            tiles.push(earlier.map_or(tile, |_| NONE));
        }
        Self { task, value, examples, tiles, sources, written }
    }
}
