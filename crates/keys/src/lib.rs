//! The key service, its protocol and its client. `docs/security.md` describes the protocol.
//!
//! ```text
//! owner ── attest, deploy ──▶ key service ◀── attest, release ── model server
//!                                  ▲
//! client ── attest, describe ──────┘
//! ```

mod client;
mod deployment;
mod error;
mod grant;
pub mod https;
mod identity;
mod protocol;
mod service;

pub use client::{Attested, Description, join};
pub use deployment::{Callers, DeployedModel, Deployment};
pub use error::Error;
pub use grant::Grant;
pub use identity::{Owner, ServiceId};
pub use service::KeyService;
