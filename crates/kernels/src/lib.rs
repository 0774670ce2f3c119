//! SIMD kernels for inference and training: slices in, slices out, and no allocation.
//!
//! Each kernel is written once and runs on the instruction set ([`Isa`]) that it is given.
//! Convolution and matrix multiplication (GEMM) are both [`Convolution`]. Language models have
//! [`BlockGemm`] and [`CachedAttention`].
//!
//! The data layout is the same on every instruction set:
//!
//! - A *block* is [`LANES`] channels of one pixel, and a *plane* is one block for every pixel of an
//!   image: see [`ImageLayout::Blocked`].
//! - A *panel* holds the weights of one block of output channels: see [`Panels`].
//! - A *tap* is one position in a filter or pooling window. A 3×3 filter has nine.
//!
//! Kernels check the sizes of their slices on entry, and panic if one is too short. The caller has
//! validated the graph, so such a panic is a bug and is never caused by a user's input.

#![warn(missing_docs)]

mod activation;
mod affine;
mod attention;
mod block_gemm;
mod cached_attention;
mod channels;
mod col2im;
mod element;
mod exponential;
mod gemm;
mod image;
mod layer_norm;
mod matrix;
mod pooling;
mod quantized;
mod recurrent;
mod reduce;
mod region;
mod simd;
mod sliding;
mod strided;
mod tail;
mod thread_pool;
pub mod training;
mod trees;
mod upsampling;
mod window;
mod winograd;

pub use activation::{Activation, activate};
pub use affine::Affine;
pub use attention::{Attention, AttentionInputs, AttentionMask, StridedBatch};
pub use block_gemm::{BlockGemm, BlockWeights};
pub use cached_attention::{CachedAttention, QueryRows};
pub use channels::ChannelCopy;
pub use col2im::Col2Im;
pub use gemm::{BytePanels, Convolution, Epilogue, Panels, Residual, WeightMatrix};
pub use image::{ImageLayout, ImageShape, to_blocked, to_plain};
pub use layer_norm::LayerNorm;
pub use matrix::{MatrixMut, MatrixRef};
pub use pooling::{Pooling, PoolingMode};
pub use quantized::{ChannelPairing, QuantizedWeights, Rescale};
pub use recurrent::{Recurrence, RecurrentCell, TimeStep};
pub use reduce::{ReduceAxis, ReduceOp};
pub use region::OutputRegion;
pub use simd::{I16Pair, Isa, WeightRange};
pub use strided::{BinaryOp, MAX_AXES, StridedLoop};
pub use tail::{Tail, tail_of};
pub use thread_pool::ThreadPool;
pub use trees::{TreeWord, Trees};
pub use upsampling::Upsampling;
pub use window::{VolumeAxis, Window, WindowAxis};
pub use winograd::{Winograd, WinogradPass};

/// Channels in a block, and outputs in a panel: one AVX-512 vector and one cache line.
pub const LANES: usize = 16;
