//! Vector kernels: slices in, slices out, and no allocation.
//!
//! Each kernel is written once over a vector token and runs on the [`Isa`] that it is given.
//! Images are stored in blocks of [`LANES`] channels (see [`ImageShape`]) and weights in panels of
//! [`LANES`] outputs (see [`Panels`]), on every instruction set.
//!
//! Kernels check the sizes of their slices on entry and panic if one is short. That is a fault
//! of the caller, which has validated the graph, never of a user's input.

mod activation;
mod affine;
mod attention;
mod dense;
mod gemm;
mod image;
mod integer;
mod reduce;
mod region;
mod simd;
mod strided;
mod thread_pool;
pub mod training;
mod window;
mod winograd;

pub use activation::{Activation, activate};
pub use affine::Affine;
pub use attention::{Attention, AttentionInputs, StridedBatch};
pub use gemm::{Convolution, Epilogue, Panels, Residual, WeightMatrix};
pub use image::{ImageLayout, ImageShape, to_blocked, to_plain};
pub use integer::{ChannelPairing, QuantizedWeights, Rescale};
pub use reduce::{LayerNorm, ReduceAxis, ReduceOp};
pub use region::OutputRegion;
pub use simd::Isa;
pub use strided::{BinaryOp, MAX_AXES, StridedLoop};
pub use thread_pool::ThreadPool;
pub use window::{Pooling, PoolingMode, Window, WindowAxis};
pub use winograd::{Winograd, WinogradPass};

/// Channels in a block, and outputs in a panel: one AVX-512 vector and one cache line.
pub const LANES: usize = 16;
