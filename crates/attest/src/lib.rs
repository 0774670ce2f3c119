//! Checks evidence against a trust policy. It does no I/O and reads no clock.
//!
//! ```text
//! evidence ── its platform's module ──▶ claims ── policy ──▶ ── binding ──▶ Verified
//!             root, dates, revocation,            measurement,   role, key,
//!             signatures                          debug, TCB     nonce
//! ```
//!
//! Each step adds [`Check`]s, which say what was expected and what was found.

mod binding;
mod check;
mod claims;
mod floor;
pub mod intel;
mod measurement;
mod nitro;
mod policy;
mod roots;
#[cfg(feature = "simulated")]
pub mod simulated;
pub mod snp;
mod time;
mod verifier;
mod x509;

pub use binding::{Binding, Nonce, ReportData, Role, transcript};
pub use check::{Check, Checks, Outcome, Refusal};
pub use claims::{Claims, Evidence, Need, Tcb};
pub use floor::Floor;
pub use measurement::{ImageRole, Measurement, Platform};
pub use policy::Policy;
pub use roots::Roots;
pub use time::{Day, Time};
pub use verifier::{Appraisal, Verified, Verifier};
