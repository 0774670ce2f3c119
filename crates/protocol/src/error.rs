use cloister_attest::Refusal;

use crate::ServiceId;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Network(String),
    #[error("the key service failed attestation: {0}")]
    KeyServiceRefused(Refusal),
    /// A signature, a certificate or a peer's verdict says not to go on.
    #[error("{0}")]
    Untrusted(String),
    /// Another change came first. Reading again and repeating the change may succeed.
    #[error("{0}")]
    Conflict(String),
    #[error(
        "the key service has no service {0}: it is not deployed yet, was deleted, or was lost with the key service's state; deploy it, or check the ID"
    )]
    UnknownService(ServiceId),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Platform(#[from] cloister_platform::Error),
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
}

impl From<cloister_net::Error> for Error {
    fn from(error: cloister_net::Error) -> Self {
        match error {
            cloister_net::Error::Network(message) => Self::Network(message),
            cloister_net::Error::Untrusted(message) => Self::Untrusted(message),
            cloister_net::Error::Invalid(message) => Self::Invalid(message),
        }
    }
}
