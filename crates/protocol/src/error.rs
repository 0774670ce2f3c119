//! The errors of the key service's protocol.

use cloister_attest::Refusal;

use crate::ServiceId;

/// Why an exchange with a key service failed. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A peer or the store cannot be reached, or failed. Trying again may succeed.
    #[error("{0}")]
    Network(String),
    /// The key service's evidence does not meet the policy.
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
    /// The key service has no such service.
    UnknownService(ServiceId),
    /// The key service does not know this request.
    #[error("{0}")]
    Unsupported(String),
    /// A request, a message or a setting is malformed.
    #[error("{0}")]
    Invalid(String),
    /// This enclave's TEE could not give evidence or a key.
    #[error(transparent)]
    Platform(#[from] cloister_platform::Error),
    /// A sealed file or a local file could not be read or written.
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
