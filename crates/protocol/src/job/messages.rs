//! An instance's routes. `docs/jobs.md` lists them for stock clients.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use cloister_attest::{Evidence, Nonce};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::job::Error;
use crate::job::policy::{JobPath, Sha256};

pub const ATTEST: &str = "/v1/attest";
pub const STATUS: &str = "/v1/status";
/// The status, as soon as nothing runs and something has; or after some seconds.
pub const WAIT: &str = "/v1/wait";
pub const FILES: &str = "/v1/files";
/// Each of these three is followed by a folder's path.
pub const UPLOADED: &str = "/v1/uploaded";
pub const BEGIN: &str = "/v1/begin";
pub const COMPLETE: &str = "/v1/complete";
pub const RUNS: &str = "/v1/runs";
pub const STOP: &str = "/v1/stop";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// This and its answer are in CBOR, and all else is in JSON.
#[derive(Serialize, Deserialize)]
pub struct Attest {
    pub nonce: Nonce,
}

/// The evidence is bound to the connection's certificate and to the policy.
#[derive(Serialize, Deserialize)]
pub struct Attestation {
    pub evidence: Evidence,
    pub policy: Sha256,
}

/// What every party may know. It depends on no file's content.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub job: String,
    /// The caller's name.
    pub party: String,
    pub running: bool,
    pub runs_done: u32,
    pub runs_left: u32,
    /// Files that the policy names and that are not there yet, and folders that are not complete.
    pub missing: Vec<JobPath>,
    pub seconds_left: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub bytes: u64,
}

/// A file that the caller has put in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Uploaded {
    #[serde(flatten)]
    pub entry: Entry,
    pub sha256: Sha256,
}

#[derive(Serialize, Deserialize)]
struct Refusal {
    error: String,
}

pub fn route(start: &str, rest: &str) -> String {
    format!("{start}{}", utf8_percent_encode(rest, ESCAPED))
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Denied(_) | Self::Refused(_) => StatusCode::FORBIDDEN,
            Self::Absent(_) => StatusCode::NOT_FOUND,
            Self::Untimely(_) => StatusCode::CONFLICT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Mismatch(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Busy(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::System(_) | Self::Keys(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, axum::Json(Refusal { error: self.to_string() })).into_response()
    }
}

impl Error {
    /// The other way round. `None` if the answer is not one of Cloister's refusals.
    pub fn of_response(status: StatusCode, body: &[u8]) -> Option<Self> {
        let kind = match status {
            StatusCode::BAD_REQUEST => Self::Invalid,
            StatusCode::FORBIDDEN => Self::Denied,
            StatusCode::NOT_FOUND => Self::Absent,
            StatusCode::CONFLICT => Self::Untimely,
            StatusCode::PAYLOAD_TOO_LARGE => Self::TooLarge,
            StatusCode::UNPROCESSABLE_ENTITY => Self::Mismatch,
            StatusCode::SERVICE_UNAVAILABLE => Self::Busy,
            _ => Self::System,
        };
        Some(kind(serde_json::from_slice::<Refusal>(body).ok()?.error.chars().take(4000).collect()))
    }
}
