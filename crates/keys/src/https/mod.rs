//! HTTP over TLS 1.3, where trust comes from attestation and not from certificate authorities; and
//! plain HTTP, for what is the host's own.

mod certificates;
mod client;
mod endpoint;
mod possession;
mod server;
mod web;

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "service")]
pub(crate) use certificates::Authority;
pub(crate) use certificates::check_host;
pub use certificates::{
    TlsIdentity, check_server, claimed_service, from_pem, has_usable_key, owner_key, to_pem,
};
pub use client::{Connection, Line, Outgoing};
pub use endpoint::Endpoint;
pub use server::{Acceptor, accept, answer, listen};
pub use web::{Web, address, web_url};

pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Between half of `pause` and all of it, so that those who failed together do not return together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + f64::from(cloister_vault::random::<1>()[0]) / 510.0)
}

// rustls deprecates `ring` for having no post-quantum key exchange. docs/security.md says so.
#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let done = tokio::time::timeout(limit, work).await;
    let done = done.unwrap_or_else(|_| Err(format!("no answer within {limit:?}").into()));
    done.map_err(|cause| match cause.to_string().contains("InvalidContentType") {
        true => "that port does not speak TLS".into(),
        false => cause,
    })
}
