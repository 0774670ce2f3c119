//! The function service's routes, all in JSON. A caller is the key of its TLS client certificate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::UsersPart;
use crate::job::policy::JobPath;

/// A GET lists and a POST adds. `/NAME` is one of them, and a POST to `/NAME/remove` takes it away.
pub const FUNCTIONS: &str = "/v1/functions";
/// The same, with `/ID/stop`.
pub const INSTANCES: &str = "/v1/instances";
pub const MAX_MESSAGE_BYTES: usize = super::MAX_BUNDLE.0 / 3 * 4 + (1 << 20);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    pub text: String,
    /// In Base64.
    pub files: BTreeMap<JobPath, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    /// `NAME@DIGEST`.
    pub function: String,
    pub roles: Vec<String>,
    pub publisher: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    pub function: String,
    pub user: UsersPart,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Running {
    pub id: String,
    pub function: String,
    pub url: String,
    pub memory_bytes: usize,
    pub seconds_left: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
}
