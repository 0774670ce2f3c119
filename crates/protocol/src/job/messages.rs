//! A job instance's routes and messages. `docs/jobs.md` lists them for stock clients.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use cloister_attest::{Evidence, Nonce};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::Error;
use super::policy::{JobPath, Sha256};

/// POST an [`AttestRequest`] to get an [`AttestResponse`]. This route needs no client certificate.
pub const ATTEST: &str = "/v1/attest";
/// GET the [`Status`].
pub const STATUS: &str = "/v1/status";
/// GET the [`Status`] as a long poll. It answers once a run has finished and none is in progress,
/// or after some seconds.
pub const WAIT: &str = "/v1/wait";
/// Followed by a path: GET a file or a folder's listing, or PUT or POST a file.
pub const FILES: &str = "/v1/files";
/// Followed by a folder's path: GET the files that the caller has [`Uploaded`] there.
pub const UPLOADED: &str = "/v1/uploaded";
/// Followed by a folder's path: POST to block runs that read the folder until it is complete.
pub const BEGIN: &str = "/v1/begin";
/// Followed by a folder's path: POST to declare that the caller's uploads there are complete.
pub const COMPLETE: &str = "/v1/complete";
/// Followed by `/NAME`: POST to start that program or pipeline.
pub const RUNS: &str = "/v1/runs";
/// POST to shut the instance down.
pub const STOP: &str = "/v1/stop";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// A request for evidence. It and its response are in CBOR; all other messages are in JSON.
#[derive(Serialize, Deserialize)]
pub struct AttestRequest {
    /// The client's fresh challenge.
    pub nonce: Nonce,
}

/// The response to an [`AttestRequest`].
#[derive(Serialize, Deserialize)]
pub struct AttestResponse {
    /// Evidence that is bound to the connection's certificate, the policy's digest and the nonce.
    pub evidence: Evidence,
    /// The digest of the policy that the instance enforces.
    pub policy: Sha256,
}

/// The state of a job, which every party may see. It does not depend on any file's content.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The job's name in the policy.
    pub job: String,
    /// The caller's name in the policy.
    pub party: String,
    /// Whether a run is in progress.
    pub running: bool,
    /// The number of runs that have finished.
    pub runs_done: u32,
    /// The number of runs that may still be started.
    pub runs_left: u32,
    /// Files that the policy names but nobody has uploaded yet, and folders that are not complete.
    pub missing: Vec<JobPath>,
    /// The time until the instance's lifetime ends.
    pub seconds_left: u64,
}

/// A file in a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The absolute path in the job's file system.
    pub path: String,
    /// The file's size.
    pub bytes: u64,
}

/// A file that the caller has uploaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Uploaded {
    /// The file's path and size.
    #[serde(flatten)]
    pub entry: Entry,
    /// The digest of its content, by which a client can skip files when it resumes an upload.
    pub sha256: Sha256,
}

#[derive(Serialize, Deserialize)]
struct ErrorBody {
    error: String,
}

/// Appends `rest` to the route `start`, with percent-encoding.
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
        (status, axum::Json(ErrorBody { error: self.to_string() })).into_response()
    }
}

impl Error {
    /// Rebuilds the error that a server sent. Returns `None` if the body is not one of Cloister's
    /// error messages.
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
        Some(kind(
            serde_json::from_slice::<ErrorBody>(body).ok()?.error.chars().take(4000).collect(),
        ))
    }
}
