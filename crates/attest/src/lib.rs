//! Checks evidence against a trust policy. It does no I/O and reads no clock.
//!
//! ```text
//! evidence ── its platform's module ──▶ claims ── policy ──▶ ── binding ──▶ Verified
//!             root, dates, revocation,            measurement,   role, key,
//!             signatures                          debug, TCB     nonce
//! ```
//!
//! Each step adds [`Check`]s, which say what was expected and what was found. All that is
//! particular to a TEE is in its module under `platforms/`.

#![warn(missing_docs)]

mod binding;
mod check;
mod claims;
mod event_log;
mod evidence;
mod floor;
mod measurement;
mod platforms;
mod policy;
mod roots;
mod tee;
mod time;
pub mod tpm;
mod verifier;
mod x509;

pub use binding::{Binding, Nonce, ReportData, Role, batch_data, transcript};
pub use check::{Check, Checks, Outcome, Refusal};
pub use claims::{Claims, Tcb};
pub use evidence::{CollateralId, Evidence};
pub use floor::Floor;
pub use measurement::{ImageRole, Measurement};
#[cfg(feature = "simulated")]
pub use platforms::simulated;
pub use platforms::{Platform, azure, cca, intel, nitro, snp};
pub use policy::Policy;
pub use roots::{Root, Roots};
pub use time::{Day, Time};
pub use verifier::{Appraisal, Verified, Verifier};
pub use x509::issuer_urls;
