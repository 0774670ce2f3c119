//! Vector kernels: slices in, slices out, and no allocation.
//!
//! Each kernel is written once over a vector token and runs on the [`Isa`] that it is given.
//! Images are stored in blocks of [`LANES`] channels (see [`Image`]) and weights in panels of
//! [`LANES`] outputs (see [`Panels`]), on every instruction set.
//!
//! Kernels check the sizes of their slices on entry and panic if one is short. That is a fault
//! of the caller, which has validated the graph, never of a user's input.

mod activation;
mod affine;
mod attention;
mod crew;
mod dense;
mod image;
mod integer;
mod lines;
mod product;
mod region;
mod simd;
mod strided;
pub mod training;
mod window;
mod winograd;

pub use activation::{Activation, activate};
pub use affine::Affine;
pub use attention::{Attention, Heads, Stack};
pub use crew::Crew;
pub use image::{Image, Layout, to_blocked, to_plain};
pub use integer::{Levels, Pairing, Rescale};
pub use lines::{Fold, Lines, Normalization};
pub use product::{Convolution, Epilogue, Matrix, Panels, Residual};
pub use region::Region;
pub use simd::Isa;
pub use strided::{Arithmetic, MAX_AXES, Walk};
pub use window::{Axis, Pooling, Reduction, Window};
pub use winograd::{Pass, Winograd};

/// Channels in a block, and outputs in a panel: one AVX-512 vector and one cache line.
pub const LANES: usize = 16;
