//! The description of the low-rank adapter (LoRA) that training has merged into a model.

use serde::{Deserialize, Serialize};

/// What the attachment [`ADAPTER`](crate::Attachment::ADAPTER) holds, as JSON. The attachment
/// [`ADAPTER_WEIGHTS`](crate::Attachment::ADAPTER_WEIGHTS) has each matrix's `A`, `[rank, inputs]`,
/// and then its `B`, `[outputs, rank]`, as row-major `float32`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    /// The version of this format, which is [`Self::VERSION`].
    pub version: u32,
    /// The rank of each update.
    pub rank: usize,
    /// A matrix has grown by `alpha / rank` times `B A`.
    pub alpha: f64,
    /// The adapted matrices, in the order of their weights.
    pub matrices: Vec<AdaptedMatrix>,
    /// The constants that were trained in full beside them, such as a classifier's head.
    pub trained: Vec<String>,
}

/// One matrix of an [`Adapter`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdaptedMatrix {
    /// The name of the model's constant.
    pub constant: String,
    /// The number of values that the layer gives for each token.
    pub outputs: usize,
    /// The number that it takes.
    pub inputs: usize,
}

impl Adapter {
    /// The version that this release writes.
    pub const VERSION: u32 = 1;
}
