//! The function service's routes and messages, all in JSON. A caller is identified by the key of
//! its TLS client certificate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::UsersPart;
use crate::job::policy::JobPath;

/// GET lists the functions, and POST registers one. GET `/NAME` describes one, and POST
/// `/NAME/remove` removes it.
pub const FUNCTIONS: &str = "/v1/functions";
/// GET lists the instances, and POST starts one. POST `/ID/stop` stops one.
pub const INSTANCES: &str = "/v1/instances";
/// The largest message: a whole bundle in Base64, with room for the rest.
pub const MAX_MESSAGE_BYTES: usize = super::MAX_BUNDLE.0 / 3 * 4 + (1 << 20);

/// A request to register a function.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    /// The function's policy, in TOML.
    pub text: String,
    /// The content of each bundled file, in Base64.
    pub files: BTreeMap<JobPath, String>,
}

/// A registered function.
#[derive(Clone, Serialize, Deserialize)]
pub struct FunctionInfo {
    /// The function's ID, `NAME@DIGEST`.
    pub function: String,
    /// The parties for which whoever starts the function must supply keys.
    pub roles: Vec<String>,
    /// Who registered the function.
    pub publisher: String,
    /// The function's policy, in TOML. Listings leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

/// A request to start an instance of a function.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// The function to start.
    pub function: String,
    /// The user's part of the instance's policy.
    pub user: UsersPart,
}

/// A running instance of a function.
#[derive(Clone, Serialize, Deserialize)]
pub struct InstanceInfo {
    /// The service's ID for the instance.
    pub id: String,
    /// The ID of the function that it runs.
    pub function: String,
    /// Where parties connect to it.
    pub url: String,
    /// The memory that the service has reserved for it.
    pub memory_bytes: usize,
    /// The time until its lifetime ends.
    pub seconds_left: u64,
    /// Its complete policy, in TOML. Listings leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
}
