//! The key service, its protocol and its client. `docs/security.md` describes the protocol.
//!
//! ```text
//! owner ── attest, deploy ──▶ key service ◀── attest, release, watch ── model server
//!                              ▲   ▲   └──▶ storage
//! client ── attest, describe ──┘   └─────── attest, join ────────────── another replica
//! ```

// Half of the protocol is the key service's alone.
#![cfg_attr(not(feature = "service"), allow(dead_code))]

mod callers;
mod charter;
mod client;
mod deployment;
mod envelope;
mod error;
pub mod https;
mod identity;
mod lease;
mod protocol;
mod prover;
#[cfg(feature = "service")]
mod service;
#[cfg(feature = "service")]
pub mod storage;

pub use callers::{Callers, Client, Credential, Fingerprint};
pub use charter::KeyServiceId;
pub use client::{Attested, Change, Description, Expectation, Identity, MAX_MOVES, certify};
pub use deployment::{Backup, DeployedModel, Deployment, End, Signed};
pub use error::Error;
pub use identity::{Owner, OwnerKey, ServiceId, check_name};
pub use lease::{Grant, Lease, Update};
pub use protocol::{decode, encode};
pub use prover::{COLLATERAL_PATH, Prover, Surroundings};
#[cfg(feature = "service")]
pub use service::{KeyService, Replica};
