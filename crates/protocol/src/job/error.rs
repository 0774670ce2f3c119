//! The errors of jobs and functions.

use cloister_attest::Refusal;

/// Why a call to a job instance or to the function service failed. Each variant maps to an HTTP
/// status.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is malformed.
    #[error("{0}")]
    Invalid(String),
    /// The file, function or instance does not exist.
    #[error("{0}")]
    Absent(String),
    /// The policy does not allow the request.
    #[error("{0}")]
    Denied(String),
    /// The request conflicts with the job's state: it is allowed only once, or only after something
    /// else.
    #[error("{0}")]
    Untimely(String),
    /// A file's digest differs from the one that the policy pins.
    #[error("{0}")]
    Mismatch(String),
    /// A quota or a size limit would be exceeded.
    #[error("{0}")]
    TooLarge(String),
    /// The server is busy. A retry may succeed.
    #[error("{0}")]
    Busy(String),
    /// The server failed, or its response could not be understood.
    #[error("{0}")]
    System(String),
    /// The instance failed attestation.
    #[error("the instance failed attestation: {0}")]
    Refused(Refusal),
    /// The network, TLS or a call to the key service failed.
    #[error(transparent)]
    Keys(#[from] crate::Error),
}

impl From<cloister_net::Error> for Error {
    fn from(error: cloister_net::Error) -> Self {
        Self::Keys(error.into())
    }
}
