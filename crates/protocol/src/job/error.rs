use cloister_attest::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Absent(String),
    /// The policy does not allow it.
    #[error("{0}")]
    Denied(String),
    /// It was allowed, but only once, or only after something else.
    #[error("{0}")]
    Untimely(String),
    /// It is not what was pinned.
    #[error("{0}")]
    Mismatch(String),
    #[error("{0}")]
    TooLarge(String),
    /// Asking again later may succeed.
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    System(String),
    #[error("the instance failed attestation: {0}")]
    Refused(Refusal),
    #[error(transparent)]
    Keys(#[from] crate::Error),
}

impl From<cloister_net::Error> for Error {
    fn from(error: cloister_net::Error) -> Self {
        Self::Keys(error.into())
    }
}
