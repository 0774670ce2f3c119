//! TCP, TLS and HTTP, for servers and clients.
//!
//! Between Cloister's own parts, trust comes from attestation and not from certificate authorities.
//! [`HttpClient`] is an ordinary client, for the host's storage and collateral. Serving, HTTP/2,
//! making certificates and vsock are Cargo features, so that an enclave has only those that it
//! uses.

#![warn(missing_docs)]

mod certificates;
mod client;
#[cfg(feature = "http2")]
pub mod connection;
mod endpoint;
mod error;
mod failure_log;
mod http_client;
#[cfg(feature = "make-certificates")]
mod issuing;
mod key_exchange;
mod link;
mod network;
mod possession;
pub mod relay;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "vsock")]
mod short_writes;
pub mod users;

use std::sync::Arc;
use std::time::Duration;

pub use certificates::{
    Fingerprint, TlsIdentity, check_host, ed25519_pkcs8, from_pem, has_usable_key, public_key,
    to_pem, validity,
};
pub use client::{Connection, IncomingBody, OutgoingRequest, TlsConnection};
pub use endpoint::Endpoint;
pub use error::Error;
pub use failure_log::FailureLog;
pub use http_client::{HttpClient, address, http_url};
#[cfg(feature = "make-certificates")]
pub use issuing::server_params;
pub use link::{Link, LinkAcceptor, LinkConnector, LinkKey};
pub use network::{Listener, Network, Stream, listen};
#[cfg(feature = "server")]
pub use server::{Acceptor, accept, answer};

/// The ALPN name of HTTP/1.1.
pub const HTTP_1: &[u8] = b"http/1.1";
/// The ALPN name of HTTP/2.
pub const HTTP_2: &[u8] = b"h2";

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A random time between half of `pause` and all of it, so that callers that failed together do not
/// retry together.
pub fn jittered(pause: Duration) -> Duration {
    let mut random = [0];
    provider().secure_random.fill(&mut random).expect("the system has random numbers");
    pause.mul_f64(0.5 + f64::from(random[0]) / 510.0)
}

/// The algorithms of every TLS connection: those of `ring`, with X25519MLKEM768 preferred.
#[allow(deprecated, reason = "only for lacking the key exchange that is added here")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.insert(0, &key_exchange::X25519MlKem768);
    Arc::new(provider)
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
