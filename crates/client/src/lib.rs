//! Attesting a service or a job, and calling it. The CLI and the Python package both use this.

pub mod boxes;
pub mod classes;
mod error;
pub mod inputs;
pub mod jobs;
mod link;
pub mod load;
mod lookup;
pub mod proxy;
mod seen;
mod service;
mod trust;
mod verdict;

pub use error::{Error, Kind};
pub use link::{Caller, Link};
pub use lookup::Lookup;
pub use seen::SeenDeployment;
pub use service::{Outcome, Service};
pub use trust::{TOKEN_FILE, Trust};
pub use verdict::Verdict;

/// Said by everything that touches the simulated platform.
pub const SIMULATION_WARNING: &str =
    "the simulated platform protects nothing: the host can read every key, model and input";
