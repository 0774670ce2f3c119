//! Checks evidence against a trust policy. It does no I/O and reads no clock.
//!
//! The only platform so far is `simulated`, which protects nothing.

mod binding;
mod measurement;
mod policy;
pub mod simulated;

pub use binding::{Binding, Nonce, ReportData, Role, transcript};
pub use measurement::{Measurement, Platform};
pub use policy::{Evidence, Policy, Refusal, Verified};
