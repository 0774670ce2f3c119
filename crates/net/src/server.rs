//! Accepting TLS connections, and serving HTTP/1.1 on them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::possession::KeyPossessionVerifier;
use crate::{Error, Fingerprint, Listener, Stream, TlsIdentity};

/// The size of a connection's buffers. With the limit on connections, it bounds their memory
/// outside the budget.
const BUFFER_BYTES: usize = 32 << 10;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The time allowed for a request's head, and so also for an idle connection.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

/// The server's side of TLS 1.3 handshakes.
#[derive(Clone)]
pub struct Acceptor(TlsAcceptor);

impl Acceptor {
    /// Makes an acceptor that presents `identity` and offers the ALPN names `protocols`. A client
    /// that is asked for a certificate may still connect without one.
    pub fn new(
        identity: &TlsIdentity,
        asks_for_certificate: bool,
        protocols: &[&[u8]],
    ) -> Result<Self, Error> {
        let configure = || {
            let builder = ServerConfig::builder_with_provider(crate::provider())
                .with_protocol_versions(&[&rustls::version::TLS13])?;
            let builder = match asks_for_certificate {
                true => builder.with_client_cert_verifier(KeyPossessionVerifier::new(None)),
                false => builder.with_no_client_auth(),
            };
            builder.with_single_cert(
                vec![identity.certificate().to_vec().into()],
                identity.private_key(),
            )
        };
        let mut config = configure()
            .map_err(|error| Error::Invalid(format!("the TLS identity is unusable: {error}")))?;
        config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        config.send_tls13_tickets = 0;
        Ok(Self(TlsAcceptor::from(Arc::new(config))))
    }

    /// Completes a handshake, and also returns the fingerprint of the client's certificate. A
    /// failure concerns only that client, so it gives `None` and no error.
    pub async fn open(&self, socket: Stream) -> Option<(Stream, Option<Fingerprint>)> {
        self.open_with(socket, |certificate| Some(Fingerprint::of(certificate))).await
    }

    /// Like [`Self::open`], but returns what `read` extracts from the client's certificate.
    pub async fn open_with<T>(
        &self,
        socket: Stream,
        read: fn(&[u8]) -> Option<T>,
    ) -> Option<(Stream, Option<T>)> {
        let mut stream =
            timeout(HANDSHAKE_LIMIT, Box::pin(self.0.accept(socket))).await.ok()?.ok()?;
        stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
        let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let shown = shown.and_then(|certificate| read(certificate));
        Some((Box::new(stream), shown))
    }
}

/// Runs `serve` for up to `most` connections at once, until the future is dropped. Further ones
/// wait in the kernel's queue.
pub async fn accept<F>(listener: Listener, most: usize, serve: impl Fn(Stream) -> F) -> Infallible
where
    F: Future<Output = ()> + Send + 'static,
{
    let (permits, mut connections) = (Arc::new(Semaphore::new(most)), JoinSet::new());
    loop {
        let permit = permits.clone().acquire_owned().await;
        let served = serve(listener.next().await.0);
        connections.spawn(async move {
            served.await;
            drop(permit);
        });
        while connections.try_join_next().is_some() {}
    }
}

/// Speaks HTTP on one connection until it ends.
pub async fn answer(stream: Stream, router: Router) {
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await;
}
