//! What owners and clients do outside an enclave. The CLI and the Python package both call this.

pub mod boxes;
pub mod classes;
pub mod data;
mod error;
pub mod inputs;
pub mod jobs;
mod link;
pub mod load;
pub mod local;
mod lookup;
pub mod owner;
pub mod proxy;
mod seen;
mod service;
pub mod training;
mod trust;
mod verdict;

pub use error::{Error, Kind};
pub use link::{Caller, Link};
pub use service::Service;
pub use trust::{TOKEN_FILE, Trust};
pub use verdict::Verdict;

/// Said by everything that touches the simulated platform.
pub const SIMULATION_WARNING: &str =
    "the simulated platform protects nothing: the host can read every key, model and input";
