//! What owners and clients do outside an enclave. The CLI and the Python package both call this.

pub mod boxes;
pub mod classes;
mod error;
pub mod inputs;
pub mod local;
pub mod owner;
mod service;
mod trust;

pub use error::{Error, Kind};
pub use service::{Service, Verdict};
pub use trust::Trust;

/// Said by everything that touches the simulated platform.
pub const SIMULATION_WARNING: &str =
    "the simulated platform protects nothing: the host can read every key, model and input";
