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
use tokio::sync::Notify;
use tokio_io_timeout::TimeoutWriter;

const BUFFER_BYTES: usize = 32 << 10;
const MAX_STREAMS: u32 = 100;
/// For a request's head, a connection on which no request begins, and one that takes no byte.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// When the server stops, for the first request of a client that has just connected.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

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
    let has_begun = Notify::new();
    let service = service_fn(|request| {
        has_begun.notify_one();
        is_used.store(true, Ordering::Relaxed);
        service.call(request)
    });
    let stopped = async {
        stopped.await;
        let _ = tokio::time::timeout(FIRST_REQUEST_GRACE, has_begun.notified()).await;
    };
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(IDLE_LIMIT));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = stopped => {}
        () = idle => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}
