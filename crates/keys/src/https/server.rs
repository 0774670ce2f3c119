use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::TlsIdentity;
use crate::Error;

/// These two bound what connections can take outside the memory budget. Further connections wait
/// in the kernel's queue.
const MAX_CONNECTIONS: usize = 128;
const BUFFER_BYTES: usize = 32 << 10;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// For a request's head, and so also for an idle connection.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

/// Serves each connection with its own `router()`, until the future is dropped. Returns only if
/// it cannot start.
pub async fn serve(
    listener: TcpListener,
    identity: &TlsIdentity,
    router: impl Fn() -> Router,
) -> Error {
    let acceptor = match identity.server_config() {
        Ok(config) => TlsAcceptor::from(Arc::new(config)),
        Err(error) => return Error::Invalid(format!("the TLS identity is unusable: {error}")),
    };
    let (places, mut connections) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), JoinSet::new());
    loop {
        let place = places.clone().acquire_owned().await;
        match listener.accept().await {
            Ok((socket, _)) => {
                let served = connection(acceptor.clone(), socket, router());
                connections.spawn(async move {
                    served.await;
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
}

/// A connection that fails concerns only its client, so errors are dropped.
async fn connection(acceptor: TlsAcceptor, socket: TcpStream, router: Router) {
    let _ = socket.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(HANDSHAKE_LIMIT, acceptor.accept(socket)).await else { return };
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await;
}
