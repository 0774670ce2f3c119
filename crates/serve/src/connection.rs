//! HTTP/1.1 or HTTP/2 on one connection.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use cloister_platform::Stream;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;

const BUFFER_BYTES: usize = 32 << 10;
const MAX_STREAMS: u32 = 100;
/// For a request's head, and for a connection on which no request begins.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// After `stopped`, it takes no new request and ends with the last. `window` is what a client of
/// HTTP/2 may send of a request that is not read yet.
pub async fn speak(
    stream: Stream,
    router: Router,
    window: usize,
    stopped: impl Future<Output = ()>,
) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(BUFFER_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_LIMIT)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(BUFFER_BYTES)
        .initial_stream_window_size(window as u32)
        // Requests that wait must never use up the window of the one that is being read.
        .initial_connection_window_size(window as u32 * MAX_STREAMS * 2);

    let (service, is_used) = (TowerToHyperService::new(router), Arc::new(AtomicBool::new(true)));
    let idle = async {
        while is_used.swap(false, Ordering::Relaxed) {
            tokio::time::sleep(IDLE_LIMIT).await;
        }
    };
    let service = service_fn(|request| {
        is_used.store(true, Ordering::Relaxed);
        service.call(request)
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = stopped => {}
        () = idle => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}
