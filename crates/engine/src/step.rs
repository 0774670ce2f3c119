//! The steps that a graph is lowered to. They name tensors, not yet addresses.

use std::sync::Arc;

use cloister_graph::{DType, Op, Tensor};
use cloister_kernels::{
    Activation, Affine, Attention, BinaryOp, ChannelPairing, Convolution, ImageShape, LayerNorm,
    Pooling, ReduceAxis, ReduceOp, Rescale, StridedLoop, WeightMatrix, Winograd,
};

#[derive(Clone)]
pub(crate) struct Program {
    pub slots: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<(SlotId, Signature)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotId(pub usize);

/// Room for one tensor in one layout.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    /// The caller's, and read where it is.
    Input(usize),
    /// This many bytes in the pool.
    Pool(usize),
    /// Bytes of another slot.
    Within { parent: SlotId, start: usize, len: usize },
}

pub type Signature = (DType, Vec<usize>);

/// A slot may be written by several steps, each filling a part of it.
#[derive(Clone)]
pub(crate) struct Step {
    pub task: Task,
    /// The model's node that it belongs to.
    pub node: Option<usize>,
    /// The bands that its layer runs in.
    pub bands: usize,
    pub reads: Vec<Option<SlotId>>,
    pub write: SlotId,
}

#[derive(Clone)]
pub(crate) enum Task {
    Literal(Arc<Tensor>),
    Load {
        section: usize,
    },
    /// Rows of a stored table. Reads: the indices.
    Lookup(Lookup),
    /// Reads: a residual, the input, a bias, computed weights, the zeros of 8-bit weights.
    Product(Arc<Product>),
    /// Reads: the levels, their zero.
    Pair(ChannelPairing),
    /// Reads: the sums, the multipliers, the shifts. With the image, if it is blocked.
    Rescale(Rescale, Option<ImageShape>),
    Pool(Arc<Pooling>),
    Activate {
        activation: Activation,
        len: usize,
        /// If it is blocked.
        image: Option<ImageShape>,
    },
    /// Reads: the image, the scales, the shifts.
    Affine(Affine),
    /// Reads: the lines, the scales, the shifts.
    Normalize {
        normalization: LayerNorm,
        len: usize,
    },
    /// Reads: the queries, the keys, the values, the mask, the shifts.
    Attend {
        attention: Arc<Attention>,
        heads: usize,
    },
    Softmax {
        lines: ReduceAxis,
        logarithm: bool,
        len: usize,
    },
    Reduce {
        lines: ReduceAxis,
        fold: ReduceOp,
        len: usize,
    },
    /// Reads: what the output starts as, a mask, the value that replaces it where that is `when`.
    Replace {
        walk: Arc<StridedLoop>,
        when: bool,
        len: usize,
    },
    /// Reads: the operand that is laid out like the output, then the other.
    Combine {
        walk: Arc<StridedLoop>,
        function: (BinaryOp, Activation),
        len: usize,
        /// If both operands are this one in blocks.
        image: Option<ImageShape>,
    },
    Copy {
        walk: Arc<StridedLoop>,
        element: usize,
    },
    ToBlocked(ImageShape),
    ToPlain(ImageShape),
    /// A primitive that has no kernel.
    Evaluate(Arc<Evaluate>),
}

#[derive(Clone)]
pub(crate) struct Lookup {
    pub section: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub indices: Signature,
}

#[derive(Clone)]
pub(crate) struct Product {
    pub layer: Convolution,
    pub activation: Activation,
    pub weights: Weights,
    pub dtype: DType,
    pub is_integer: bool,
    /// The weights' input channels. If the layer works on pairs, it has half as many.
    pub depth: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Weights {
    /// Panels in the sealed file.
    Stored { section: usize },
    /// A stack of plain matrices, each for one run of the layer on the next input.
    Computed { matrix: WeightMatrix, stack: usize },
}

#[derive(Clone)]
pub(crate) struct Evaluate {
    pub op: Op,
    pub operands: Vec<Signature>,
    pub result: Signature,
}

impl Program {
    pub fn slot(&mut self, slot: Slot) -> SlotId {
        self.slots.push(slot);
        SlotId(self.slots.len() - 1)
    }

    /// Its bytes in the pool.
    pub fn len(&self, slot: SlotId) -> usize {
        match self.slots[slot.0] {
            Slot::Input(_) => 0,
            Slot::Pool(len) | Slot::Within { len, .. } => len,
        }
    }

    /// The outermost slot that `slot` lies in, and where.
    pub fn locate(&self, mut slot: SlotId) -> (SlotId, usize) {
        let mut offset = 0;
        while let Slot::Within { parent, start, .. } = self.slots[slot.0] {
            (slot, offset) = (parent, offset + start);
        }
        (slot, offset)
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

impl Product {
    /// Multiplications and additions, as the direct algorithm has them.
    pub fn operations(&self) -> f64 {
        let (Convolution { output, window, .. }, depth) = (self.layer, self.depth);
        let stack = if let Weights::Computed { stack, .. } = self.weights { stack } else { 1 };
        let factors =
            [2, stack, output.batch, output.channels, output.pixels(), depth, window.taps()];
        factors.iter().map(|&factor| factor as f64).product()
    }

    pub fn supports_winograd(&self) -> bool {
        !self.is_integer && Winograd::supports(&self.layer)
    }

    /// The weights' input channels that lie before the layer's `channel`.
    pub fn channels_before(&self, channel: usize) -> usize {
        self.depth.min(channel << u8::from(self.is_integer))
    }
}

impl Task {
    pub fn copy_bytes(start: usize, len: usize) -> Self {
        Self::Copy {
            walk: Arc::new(StridedLoop::new(&[len], (start, &[1]), (0, &[1]))),
            element: 1,
        }
    }

    /// Zero unless it is a product.
    pub fn operations(&self) -> f64 {
        match self {
            Self::Product(product) => product.operations(),
            Self::Attend { attention: a, heads } => {
                [2, *heads, a.query_len, a.key_len, a.head_dim + a.value_dim]
                    .iter()
                    .map(|&x| x as f64)
                    .product()
            }
            _ => 0.0,
        }
    }

    /// Whether the output may take the place of the first read.
    pub fn works_in_place(&self) -> bool {
        match self {
            Self::Product(_) | Self::Activate { .. } | Self::Softmax { .. } => true,
            Self::Combine { .. } | Self::Replace { .. } | Self::Rescale(..) => true,
            Self::Affine(_) | Self::Normalize { .. } => true,
            Self::ToPlain(image) => image.pixels() == 1,
            _ => false,
        }
    }
}
