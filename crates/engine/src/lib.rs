//! Graph + budget → plan; plan + pool → outputs.
//!
//! - `lower` fuses a graph's primitives into steps that kernels can run, and picks layouts.
//! - `plan` gives each tensor a lifetime and an offset in one pool, cuts large layers into
//!   sub-layers, and spends what is left of the budget on resident weights.
//! - `run` walks the steps, decrypting weights just before their use. It allocates nothing.

mod bytes;
mod error;
mod lower;
mod model;
mod plan;
mod run;
mod step;
#[cfg(test)]
mod tests;

pub use bytes::Bytes;
pub use cloister_kernels::Isa;
pub use error::Error;
pub use model::Model;
pub use plan::{Layer, Outline, Plan};
pub use run::{Outputs, Runner, isa_from_env};

/// Every buffer starts on a cache line and fills whole lines.
const ALIGN: usize = 64;
