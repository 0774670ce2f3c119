//! Graph + budget → plan; plan + pool → outputs.
//!
//! - `lower` fuses a graph's primitives into steps that kernels can run, and picks layouts.
//! - `plan` orders the steps, splits them into bands and sub-layers, gives each tensor an offset in
//!   one pool, and spends what is left of the budget on faster algorithms and resident weights.
//! - `run` walks the steps, decrypting weights just before their use. It allocates nothing.
//!
//! A language model also has a [`TokenPlan`], whose passes keep their state in a [`KvCache`].

#![warn(missing_docs)]

mod elementwise;
mod error;
mod lower;
mod model;
mod pixel_shuffle;
mod plan;
mod resampling;
mod run;
mod step;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

use cloister_graph::Bytes;
pub use cloister_kernels::Isa;
pub use error::Error;
pub use model::Model;
pub use plan::{Buffer, Layer, MinimumBudget, Plan, Planner, Residency, Span, TokenPlan, pack};
pub use run::pool::{Pool, trim_heap};
pub use run::weights::load as load_resident_weights;
pub use run::{
    BatchRequest, KvCache, MAX_BATCH, Mapping, Memory, Outputs, PLAN_CACHE_BYTES, Runner, Sequence,
    Timing, TokenBatch, isa_from_env, keep_heap_small, run_batch, run_tokens, usable_threads,
};
pub use step::TensorType;

/// Every buffer starts on a cache line and fills whole lines.
pub const ALIGN: usize = 64;
