//! What both ends of each connection agree on, so that no client depends on a server.
//!
//! The top level is the key service's protocol, which `docs/security.md` describes.
//!
//! ```text
//! owner ── attest, deploy ──▶ key service ◀── attest, release, watch ── model server
//!                              ▲   ▲   └──▶ storage
//! client ── attest, describe ──┘   └─────── attest, join ────────────── another replica
//! ```

mod callers;
pub mod certificates;
mod client;
mod deployment;
pub mod envelope;
mod error;
mod identity;
#[cfg(feature = "inference")]
pub mod inference;
#[cfg(feature = "job")]
pub mod job;
mod join_policy;
mod lease;
pub mod messages;
mod prover;

pub use callers::{Callers, Client, Credential};
pub use client::{
    AttestedKeyService, Change, Description, ExpectedKeyService, Identity, MAX_MOVES, certify,
};
pub use deployment::{Backup, DeployedModel, Deployment, End, Signed};
pub use error::Error;
pub use identity::{Owner, OwnerKey, ServiceId, check_name};
pub use join_policy::{JoinPolicy, KeyServiceId};
pub use lease::{Grant, Lease, Update};
pub use messages::{decode, encode};
pub use prover::{AttestationContext, COLLATERAL_PATH, Prover, blocking};
