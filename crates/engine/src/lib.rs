//! Graph + budget → plan; plan + pool → outputs.
//!
//! - `lower` fuses a graph's primitives into steps that kernels can run, and picks layouts.
//! - `plan` orders the steps, cuts them into bands and sub-layers, gives each tensor an offset in
//!   one pool, and spends what is left of the budget on faster algorithms and resident weights.
//! - `run` walks the steps, decrypting weights just before their use. It allocates nothing.
//! - `schedule` lets the requests of many models share one budget and some cores.

mod bytes;
mod error;
mod lower;
mod model;
mod plan;
mod run;
mod schedule;
mod step;
#[cfg(test)]
mod tests;

pub use bytes::Bytes;
pub use cloister_kernels::Isa;
pub use error::Error;
pub use model::Model;
pub use plan::{Buffer, Layer, Minimum, Outline, Plan, Span, pack};
pub use run::pool::{Pool, trim_heap};
pub use run::{
    Mapping, Memory, Outputs, Runner, Timing, isa_from_env, keep_heap_small, usable_threads,
};
pub use schedule::{Answer, Failure, Limits, Priority, Reservation, Scheduler, Ticket, Usage};

/// Every buffer starts on a cache line and fills whole lines.
const ALIGN: usize = 64;
