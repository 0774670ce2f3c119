//! Vector kernels: slices in, slices out, and no allocation.
//!
//! Each kernel is written once over a vector token and runs on the [`Isa`] that it is given.
//! Images are stored in blocks of [`LANES`] channels (see [`Image`]) and weights in panels of
//! [`LANES`] outputs (see [`Panels`]), on every instruction set.
//!
//! Kernels check the sizes of their slices on entry and panic if one is short. That is a fault
//! of the caller, which has validated the graph, never of a user's input.

mod activation;
mod image;
mod integer;
mod lines;
mod product;
mod simd;
mod strided;
mod window;

pub use activation::{Activation, activate};
pub use image::{Image, Layout, to_blocked, to_plain};
pub use integer::{Levels, Pairing, Rescale};
pub use lines::{Fold, Lines};
pub use product::{Convolution, Epilogue, Matrix, Panels, Residual};
pub use simd::Isa;
pub use strided::{Arithmetic, MAX_AXES, Walk};
pub use window::{Axis, Pooling, Reduction, Window};

/// Channels in a block, and outputs in a panel: one AVX-512 vector and one cache line.
pub const LANES: usize = 16;
