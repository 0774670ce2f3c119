//! What both ends of each connection agree on, so that no client depends on a server.
//!
//! The top level is the key service's protocol, which `docs/security.md` describes.
//!
//! ```text
//! owner ── attest, deploy ──▶ key service ◀── attest, release, watch ── model server
//!                              ▲   ▲   └──▶ storage
//! client ── attest, describe ──┘   └─────── attest, join ────────────── another replica
//! ```

#![warn(missing_docs)]

#[cfg(feature = "audit")]
pub mod audit;
mod callers;
pub mod certificates;
mod client;
mod deployment;
#[cfg(feature = "envelope")]
pub mod envelope;
mod error;
mod identity;
#[cfg(feature = "inference")]
pub mod inference;
#[cfg(feature = "make-certificates")]
mod issuing;
#[cfg(feature = "job")]
pub mod job;
mod join_policy;
#[cfg(feature = "envelope")]
mod lease;
mod log_store;
pub mod messages;
mod prover;
mod quoting;
pub mod reports;
#[cfg(feature = "signer")]
mod signer;

pub use callers::{CallerId, Callers, Credential, InvitedClient};
pub use client::{
    AttestedKeyService, Change, ExpectedKeyService, IdentityChange, MAX_MOVES, ServiceDescription,
};
pub use deployment::{Backup, DeployedModel, Deployment, End, SignedDeployment};
pub use error::Error;
pub use identity::{Owner, OwnerKey, ServiceId, check_name};
#[cfg(feature = "make-certificates")]
pub use issuing::certify;
pub use join_policy::{JoinPolicy, KeyServiceId};
#[cfg(feature = "envelope")]
pub use lease::{Grant, Lease, Reporter, Update};
pub use log_store::{LogPiece, LogStore};
pub use messages::{decode, encode};
pub use prover::{AttestationContext, COLLATERAL_PATH, Prover, blocking};
#[cfg(feature = "signer")]
pub use signer::{AttestedSigner, Signer, VerifiedSigner};
