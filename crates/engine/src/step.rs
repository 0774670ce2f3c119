//! The steps that a graph is lowered to. They name tensors, not yet addresses.

use std::sync::Arc;

use cloister_graph::{DType, Op, Tensor};
use cloister_kernels::{
    Activation, Arithmetic, Convolution, Fold, Image, Lines, Matrix, Pairing, Pooling, Rescale,
    Walk,
};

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
}

pub(crate) type Signature = (DType, Vec<usize>);

/// A slot may be written by several steps, each filling a part of it.
pub(crate) struct Step {
    pub task: Task,
    /// The model's node that it belongs to.
    pub node: Option<usize>,
    pub reads: Vec<Option<SlotId>>,
    pub write: SlotId,
}

pub(crate) enum Task {
    Literal(Arc<Tensor>),
    Load {
        section: usize,
    },
    /// Rows of a stored table. Reads: the indices.
    Lookup(Lookup),
    /// Reads: a residual, the input, a bias, computed weights, the zeros of 8-bit weights.
    Product(Box<Product>),
    /// Reads: the levels, their zero.
    Pair(Pairing),
    /// Reads: the sums, the multipliers, the shifts.
    Rescale(Rescale),
    Pool(Box<Pooling>),
    Activate {
        activation: Activation,
        len: usize,
    },
    Softmax {
        lines: Lines,
        logarithm: bool,
        len: usize,
    },
    Reduce {
        lines: Lines,
        fold: Fold,
        len: usize,
    },
    /// Reads: what the output starts as, a mask, the value that replaces it where that is `when`.
    Replace {
        walk: Box<Walk>,
        when: bool,
        len: usize,
    },
    /// Reads: the operand that is laid out like the output, then the other.
    Combine {
        walk: Box<Walk>,
        function: (Arithmetic, Activation),
        len: usize,
    },
    Copy {
        walk: Box<Walk>,
        element: usize,
    },
    ToBlocked(Image),
    ToPlain(Image),
    /// A primitive that has no kernel.
    Evaluate(Box<Evaluate>),
}

pub(crate) struct Lookup {
    pub section: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub indices: Signature,
}

pub(crate) struct Product {
    pub layer: Convolution,
    pub activation: Activation,
    pub weights: Weights,
    pub dtype: DType,
    /// The weights' input channels. If the layer works on pairs, it has half as many.
    pub depth: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Weights {
    /// Panels in the sealed file.
    Stored { section: usize },
    /// A stack of plain matrices, each for one run of the layer on the next input.
    Computed { matrix: Matrix, stack: usize },
}

pub(crate) struct Evaluate {
    pub op: Op,
    pub operands: Vec<Signature>,
    pub result: Signature,
}

impl Product {
    /// The weights' input channels that lie before the layer's `channel`.
    pub fn channels_before(&self, channel: usize) -> usize {
        self.depth.min(channel << u8::from(self.layer.pairs))
    }
}

impl Task {
    /// Whether the output may take the place of the first read.
    pub fn works_in_place(&self) -> bool {
        match self {
            Self::Product(_) | Self::Activate { .. } | Self::Softmax { .. } => true,
            Self::Combine { .. } | Self::Replace { .. } | Self::Rescale(_) => true,
            Self::ToPlain(image) => image.pixels() == 1,
            _ => false,
        }
    }
}
