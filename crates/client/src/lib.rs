//! The client: it attests a service or a job's instance, and then calls it. The `cloister` command
//! and the Python package are both built on it.
//!
//! Start at [`Trust`], the trust file, and [`Service`], which calls a model. This crate depends on
//! no server's code.

#![warn(missing_docs)]

pub mod boxes;
pub mod classes;
mod connector;
mod error;
pub mod inputs;
pub mod jobs;
pub mod load;
mod lookup;
mod pool;
pub mod proxy;
pub mod receipts;
mod record;
pub mod rows;
mod seen;
mod service;
pub mod tail;
#[cfg(test)]
mod tests;
pub mod text;
mod trust;
mod verdict;

pub use connector::{Caller, Connector};
pub use error::{Error, ErrorKind};
pub use lookup::Lookup;
pub use record::CallRecord;
pub use seen::SeenDeployment;
pub use service::{InferOutcome, Service};
pub use trust::{TOKEN_FILE, Trust};
pub use verdict::Verdict;

/// The warning that every command prints when it uses the simulated platform.
pub const SIMULATION_WARNING: &str =
    "the simulated platform protects nothing: the host can read every key, model and input";
