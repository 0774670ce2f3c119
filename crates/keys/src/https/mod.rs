//! HTTP over TLS 1.3, where trust comes from attestation and not from certificate authorities.

mod client;
mod endpoint;
mod identity;
mod server;

use std::sync::Arc;

pub use client::{Connection, Outgoing};
pub use endpoint::Endpoint;
pub(crate) use identity::check_host;
pub use identity::{TlsIdentity, claimed_service, to_pem};
pub use server::serve;

const ALPN: &[u8] = b"http/1.1";

// rustls deprecates `ring` for having no post-quantum key exchange. docs/security.md says so.
#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
