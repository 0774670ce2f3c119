//! The crate's error type.

/// Why a connection, a request or a certificate failed. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The peer cannot be reached, or the connection broke.
    #[error("{0}")]
    Network(String),
    /// The server's certificate is not the pinned one.
    #[error("{0}")]
    Untrusted(String),
    /// An address, a URL or a certificate is malformed.
    #[error("{0}")]
    Invalid(String),
}
