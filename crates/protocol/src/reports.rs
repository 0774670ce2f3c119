//! The messages by which owners learn about their servers and their past changes, through the key
//! service.
//!
//! ```text
//! owner ── Stage ──▶ key service ── staged files ──▶ servers, which try to open them
//! owner ◀── ListServers, ListLogs ── key service ◀── Report ── servers
//! ```

use std::fmt;

use cloister_attest::{Policy, Time};
use cloister_net::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::messages::{ModelKeys, Secret};
use crate::{DeployedModel, ServiceId, SignedDeployment};

/// One server process, from its start to its end: the first bytes of its signing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ServerId(#[serde(with = "serde_bytes")] pub [u8; 12]);

/// An owner's command to have the running servers try a change before it is made.
#[derive(Serialize, Deserialize)]
pub struct Stage {
    /// The service to change.
    pub service: ServiceId,
    /// A random number other than 0.
    pub id: u64,
    /// What to try. `None` withdraws the change with this `id`.
    pub change: Option<StagedChange>,
}

/// The parts of a coming deployment that a server could lack.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StagedChange {
    /// The versions of models that the current deployment does not have.
    pub models: Vec<DeployedModel>,
    /// Their keys, unless the key service has kept them.
    pub keys: ModelKeys,
    /// Whether the change turns the audit log on.
    pub audit: bool,
    /// The code that will serve. No other gets the keys.
    pub servers: Policy,
}

/// A staged change, as a server gets it. A server only opens these files, and never serves them.
#[derive(Serialize, Deserialize)]
pub struct StagedFiles {
    /// [`Stage::id`].
    pub id: u64,
    /// `None` for a server whose code the change drops.
    pub change: Option<StagedChange>,
}

/// What a server tells the key service, on the connection on which it was attested.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The ID of the staged change, and whether the server could follow it.
    pub staged: Option<(u64, Readiness)>,
    /// How far its audit log has got, if it has one.
    pub log: Option<LogPosition>,
}

/// Whether a server could follow a staged change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    /// It is still reading the files.
    Opening,
    /// It has all that it needs.
    Ready,
    /// It lacks these: each is a model's name, or nothing for the audit log, and the cause.
    Lacking(Vec<(Option<String>, String)>),
    /// The change drops its code.
    Dropped,
}

/// The end of a server's audit log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    /// How many records are stored.
    pub records: u64,
    /// Whether the server has stopped, so that no more will follow.
    pub is_closed: bool,
}

/// An owner's request for the servers that are connected to any replica.
#[derive(Serialize, Deserialize)]
pub struct ListServers(pub ServiceId);

/// The answer to [`ListServers`]. It decides only how long an owner waits, so it need not be fresh.
#[derive(Serialize, Deserialize)]
pub struct ServerList {
    /// The ID of the change that is staged now.
    pub staged: Option<u64>,
    /// Each server, with what it has said about that change.
    pub servers: Vec<(ServerId, Option<Readiness>)>,
    /// Whether some replica's list could not be read, as just after a change of the storage key.
    pub is_partial: bool,
}

/// An owner's request for a service's [`LogRegistry`].
#[derive(Serialize, Deserialize)]
pub struct ListLogs(pub ServiceId);

/// The audit logs that a service's servers have begun. They are numbered, so that an owner notices
/// if one is missing.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogRegistry {
    /// The number of the newest.
    pub last: Option<LogNumber>,
    /// The most recent logs, the oldest first.
    pub logs: Vec<RegisteredLog>,
}

/// A log's place in a [`LogRegistry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogNumber {
    /// A random number for each registry. The count starts anew if a key service loses its state.
    pub series: u64,
    /// Counted from 1.
    pub number: u64,
}

/// What a server has last reported of its log.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegisteredLog {
    /// Its number in the registry's series.
    pub number: u64,
    /// The server that writes it.
    pub server: ServerId,
    /// How far it had got.
    pub position: LogPosition,
    /// When that was, by the key service's clock.
    pub time: Time,
}

/// An owner's request for a service's past deployments, the newest first.
#[derive(Serialize, Deserialize)]
pub struct History {
    /// The service to list.
    pub service: ServiceId,
    /// The last page's [`HistoryPage::rest`].
    pub from: Option<HistoryLink>,
}

/// The answer to [`History`].
#[derive(Serialize, Deserialize)]
pub struct HistoryPage {
    /// The newest first.
    pub changes: Vec<PastChange>,
    /// Where the next page begins, if there is one.
    pub rest: Option<HistoryLink>,
}

/// One version of a service.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PastChange {
    /// The deployment, as an owner signed it.
    pub deployment: SignedDeployment,
    /// When the key service stored it, by that service's clock.
    pub time: Option<Time>,
}

/// The digest and the key of a stored [`PastChange`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryLink {
    /// The object's SHA-256, which is also its name.
    pub digest: Fingerprint,
    /// The key that opens this object alone.
    pub key: Secret,
}

impl fmt::Display for ServerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
