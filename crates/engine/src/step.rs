//! The steps that a graph is lowered to. They refer to tensors by slot: addresses come later, from
//! the plan.

use std::sync::Arc;

use cloister_graph::{BlockFormat, DType, Op, Tensor};
use cloister_kernels::{
    Activation, Affine, Attention, BlockGemm, BlockWeights, CachedAttention, ChannelCopy,
    ChannelPairing, Col2Im, Convolution, ImageShape, LayerNorm, Pooling, ReduceAxis, ReduceOp,
    Rescale, StridedLoop, Trees, Upsampling, WeightMatrix, Winograd,
};

use crate::elementwise::Elementwise;
use crate::pixel_shuffle::PixelShuffle;
use crate::resampling::Resampling;

/// A model's steps in order, for one set of input shapes.
#[derive(Clone)]
pub(crate) struct Program {
    pub slots: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<(SlotId, TensorType)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotId(pub usize);

/// The storage of one tensor in one layout.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    /// The caller's input with this index, which is read where it is.
    Input(usize),
    /// This many bytes in the pool.
    Pool(usize),
    /// A range of bytes inside another slot.
    Within { parent: SlotId, start: usize, len: usize },
}

/// A tensor's element type and shape.
pub type TensorType = (DType, Vec<usize>);

/// One call of a kernel. Several steps may write one slot, each filling a part of it.
#[derive(Clone)]
pub(crate) struct Step {
    pub task: Task,
    /// The model's node that it belongs to.
    pub node: Option<usize>,
    /// The number of bands that its layer is split into.
    pub bands: usize,
    /// The operands, in the order that the [`Task`] gives. An optional one may be absent.
    pub reads: Vec<Option<SlotId>>,
    pub write: SlotId,
}

/// What a step computes.
#[derive(Clone)]
pub(crate) enum Task {
    /// Copies a constant into the pool.
    Literal(Arc<Tensor>),
    /// Copies a section of the sealed file into the pool.
    Load {
        section: usize,
    },
    /// Gathers rows of a stored table, such as embeddings. Reads: the indices.
    Lookup(Lookup),
    /// Sums the leaves of decision trees. Reads: the rows.
    Trees(Box<Ensemble>),
    /// A convolution or GEMM. Reads: a residual, the input, a bias, weights that are in a slot, and
    /// the zero points of 8-bit weights.
    Conv(Arc<Conv>),
    /// Makes the input of an integer [`Conv`]. Reads: the quantized image and its zero point.
    PairChannels(ChannelPairing, Option<Quads>),
    /// Requantizes sums. The shape is given if they are blocked. Reads: the sums, the multipliers
    /// and the shifts.
    Rescale(Rescale, Option<ImageShape>),
    Pool(Arc<Pooling>),
    Col2Im(Arc<Col2Im>),
    /// Reads: the tensor, and then the other operand of each stage that has one.
    Elementwise(Arc<Elementwise>),
    /// Reads: the image, the scales, the shifts.
    Affine(Affine),
    /// Reads: the input, the scales, the shifts.
    LayerNorm {
        normalization: LayerNorm,
        len: usize,
    },
    /// Reads: the queries, the keys, the values, the mask, the two biases.
    Attention {
        attention: Arc<Attention>,
        heads: usize,
    },
    /// A product of `rows` rows with a language model's matrix. Reads: the rows.
    Linear {
        matrix: BlockMatrix,
        rows: usize,
    },
    /// Gathers `rows` rows of such a matrix. Reads: the indices.
    Embedding {
        table: BlockMatrix,
        rows: usize,
    },
    /// Reads: the queries, the keys, the values, the cosines, the sines.
    SelfAttention(Box<SelfAttention>),
    /// Reads: the operands of [`Op::Recurrent`], without those that are empty or packed.
    Recurrent(Box<RecurrentLayer>),
    /// Writes the tokens of a pass if it is 0, and their positions if it is 1.
    TokenInput(usize),
    Softmax {
        axis: ReduceAxis,
        logarithm: bool,
        len: usize,
    },
    Reduce {
        axis: ReduceAxis,
        op: ReduceOp,
        len: usize,
    },
    /// Reads: the input, a mask, and the value that replaces the input where the mask equals
    /// `when`.
    MaskedFill {
        strided: Arc<StridedLoop>,
        when: bool,
        len: usize,
    },
    Copy {
        strided: Arc<StridedLoop>,
        element: usize,
    },
    CopyChannels(Arc<ChannelCopy>),
    /// Joins the channels of blocked images. As one step, it can run in bands.
    Concat(Arc<[ChannelCopy]>),
    Upsample(Arc<Upsampling>),
    /// Resizes or pads an image along one axis.
    Resample(Arc<Resampling>),
    PixelShuffle(Arc<PixelShuffle>),
    ToBlocked(ImageShape),
    ToPlain(ImageShape),
    /// A primitive that has no kernel, and runs on the graph's own evaluator.
    Evaluate(Arc<Evaluate>),
}

#[derive(Clone)]
pub(crate) struct Lookup {
    pub section: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub indices: TensorType,
}

/// Decision trees in a section of the sealed file, and the rows that they take.
#[derive(Clone, Copy)]
pub(crate) struct Ensemble {
    pub kernel: Trees,
    pub rows: usize,
    pub section: usize,
    pub pages: usize,
    pub page_bytes: usize,
    /// The size of a feature, and of a word in a page.
    pub word_bytes: usize,
}

/// A matrix in the sealed file, in panels of blocks.
#[derive(Clone, Copy)]
pub(crate) struct BlockMatrix {
    pub section: usize,
    pub format: BlockFormat,
    pub outputs: usize,
    pub depth: usize,
}

/// Causal attention within each of `batch` sequences of `len` tokens.
#[derive(Clone)]
pub(crate) struct SelfAttention {
    pub kernel: CachedAttention,
    pub batch: usize,
    pub len: usize,
    /// In a plan for generation: where this layer's part of each page of a cache starts.
    pub page_offset: Option<usize>,
}

/// One direction of a recurrent layer, over `steps` time steps.
#[derive(Clone)]
pub(crate) struct RecurrentLayer {
    pub kernel: cloister_kernels::Recurrence,
    pub steps: usize,
    pub is_reversed: bool,
    /// The section with the panels of its recurrent weights, unless they are read from a slot.
    pub section: Option<usize>,
}

/// A convolution or GEMM, with all that is fused into it.
#[derive(Clone)]
pub(crate) struct Conv {
    pub layer: Convolution,
    pub activation: Activation,
    /// Whether the residual is added after the activation, which only Winograd's kernel can do.
    pub residual_last: bool,
    pub weights: ConvWeights,
    /// The type of the weights, before they are widened for the kernel.
    pub dtype: DType,
    /// Whether it multiplies pairs of `i16` into `i32` sums.
    pub is_integer: bool,
    /// Set if its input may hold quads of bytes instead.
    pub quads: Option<Quads>,
    /// The weights' input channels. An integer `layer` has half as many, since it counts pairs.
    pub depth: usize,
}

/// An integer layer and its input use quads if the instruction set is exact for the layer's weights.
#[derive(Clone, Copy)]
pub(crate) struct Quads {
    /// The section of those weights, if they are stored in panels.
    pub section: Option<usize>,
}

/// Where a [`Conv`] gets its weights.
#[derive(Clone, Copy)]
pub(crate) enum ConvWeights {
    /// Panels in the sealed file.
    Stored { section: usize },
    /// Such panels in a slot, so that all bands of the layer use one decryption.
    Loaded,
    /// `stack` plain matrices in a slot. The layer runs once for each, on successive inputs.
    Computed { matrix: WeightMatrix, stack: usize },
}

#[derive(Clone)]
pub(crate) struct Evaluate {
    pub op: Op,
    pub operands: Vec<TensorType>,
    pub result: TensorType,
}

impl Program {
    pub fn slot(&mut self, slot: Slot) -> SlotId {
        self.slots.push(slot);
        SlotId(self.slots.len() - 1)
    }

    /// The bytes that `slot` takes in the pool.
    pub fn len(&self, slot: SlotId) -> usize {
        match self.slots[slot.0] {
            Slot::Input(_) => 0,
            Slot::Pool(len) | Slot::Within { len, .. } => len,
        }
    }

    /// The outermost slot that `slot` lies in, and its offset there.
    pub fn locate(&self, mut slot: SlotId) -> (SlotId, usize) {
        let mut offset = 0;
        while let Slot::Within { parent, start, .. } = self.slots[slot.0] {
            (slot, offset) = (parent, offset + start);
        }
        (slot, offset)
    }

    /// Removes the steps whose results no output needs, as of a view that its users read through.
    pub fn drop_unused_steps(&mut self) {
        let mut is_needed = vec![false; self.slots.len()];
        self.outputs.iter().for_each(|(slot, _)| is_needed[slot.0] = true);
        for step in self.steps.iter().rev() {
            if is_needed[step.write.0] {
                step.reads.iter().flatten().for_each(|slot| is_needed[slot.0] = true);
            }
        }
        self.steps.retain(|step| is_needed[step.write.0]);
    }

    /// For each slot, the steps that write it.
    pub fn writers(&self) -> Vec<Vec<usize>> {
        let mut writers = vec![Vec::new(); self.slots.len()];
        for (index, step) in self.steps.iter().enumerate() {
            writers[step.write.0].push(index);
        }
        writers
    }
}

impl Ensemble {
    pub fn input_bytes(&self) -> usize {
        self.rows * self.kernel.features * self.word_bytes
    }
}

impl BlockMatrix {
    /// A scan costs some work for each row and part, so the parts grow by this much with each row.
    const SCAN_BYTES_PER_ROW: usize = 16 << 10;

    pub fn gemm(&self) -> BlockGemm {
        let weights = match self.format {
            BlockFormat::F32 => BlockWeights::F32,
            BlockFormat::F16 => BlockWeights::F16,
            BlockFormat::BF16 => BlockWeights::Bf16,
            format => BlockWeights::Quantized {
                bits: format.bits(),
                has_minimum: format.has_minimum(),
                has_factors: format.has_factors(),
            },
        };
        BlockGemm { weights, depth: self.depth }
    }

    pub fn panels(&self) -> usize {
        self.outputs.div_ceil(BlockGemm::PANEL)
    }

    pub fn panel_bytes(&self) -> usize {
        self.format.panel_bytes(self.depth)
    }

    /// The panels in each part of a scan for `rows` indices.
    pub fn scan_panels(&self, rows: usize) -> usize {
        (rows.clamp(16, 64) * Self::SCAN_BYTES_PER_ROW / self.panel_bytes()).clamp(1, self.panels())
    }
}

impl SelfAttention {
    /// The floats in a row of each operand. The result's rows are as long as the queries'.
    pub fn widths(&self) -> [usize; 5] {
        let CachedAttention { group, kv_heads, head_dim, .. } = self.kernel;
        let shared = kv_heads * head_dim;
        [group * shared, shared, shared, head_dim / 2, head_dim / 2]
    }
}

impl RecurrentLayer {
    pub fn panels(&self) -> usize {
        self.kernel.width().div_ceil(cloister_graph::PANEL)
    }

    pub fn panel_bytes(&self) -> usize {
        self.kernel.hidden * cloister_graph::PANEL * size_of::<f32>()
    }
}

impl Conv {
    /// The number of multiplications and additions in the direct algorithm.
    pub fn operations(&self) -> f64 {
        let (Convolution { output, window, .. }, depth) = (self.layer, self.depth);
        let stack = if let ConvWeights::Computed { stack, .. } = self.weights { stack } else { 1 };
        let factors =
            [2, stack, output.batch, output.channels, output.pixels(), depth, window.taps()];
        factors.iter().map(|&factor| factor as f64).product()
    }

    pub fn supports_winograd(&self) -> bool {
        !self.is_integer && Winograd::supports(&self.layer)
    }

    /// How many of the weights' input channels come before `channel` of `layer`.
    pub fn channels_before(&self, channel: usize) -> usize {
        self.depth.min(channel << u8::from(self.is_integer))
    }
}

impl Task {
    /// The most parts of a [`Task::Concat`].
    pub const MAX_PARTS: usize = 8;

    pub fn copy_bytes(start: usize, len: usize) -> Self {
        Self::Copy {
            strided: Arc::new(StridedLoop::new(&[len], (start, &[1]), (0, &[1]))),
            element: 1,
        }
    }

    /// The multiplications and additions of a convolution, GEMM or attention. Zero for all else.
    pub fn operations(&self) -> f64 {
        match self {
            Self::Conv(conv) => conv.operations(),
            Self::Attention { attention: a, heads } => {
                [2, *heads, a.query_len, a.key_len, a.head_dim + a.value_dim]
                    .iter()
                    .map(|&x| x as f64)
                    .product()
            }
            Self::Linear { matrix, rows } => {
                2.0 * (rows * matrix.outputs) as f64 * matrix.depth as f64
            }
            Self::Recurrent(layer) => {
                let (kernel, steps) = (&layer.kernel, layer.steps);
                2.0 * (steps * kernel.batch) as f64 * (kernel.width() * kernel.hidden) as f64
            }
            Self::SelfAttention(a) => 2.0 * (a.batch * a.len * a.widths()[0]) as f64 * a.len as f64,
            _ => 0.0,
        }
    }

    /// Whether the output may take the place of the first read.
    pub fn works_in_place(&self) -> bool {
        match self {
            Self::Conv(_) | Self::Elementwise(_) | Self::Softmax { .. } => true,
            Self::MaskedFill { .. } | Self::Rescale(..) => true,
            Self::Affine(_) | Self::LayerNorm { .. } => true,
            Self::ToPlain(image) => image.pixels() == 1,
            _ => false,
        }
    }
}
