//! Serves HTTP/1.1 or HTTP/2 on one connection, and closes it without losing a request.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::{Service, service_fn};
use hyper::{HeaderMap, Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use crate::Stream;

const BUFFER_BYTES: usize = 16 << 10;
/// How long a client may take to send a request's head, stay without a new request, or accept no
/// byte of an answer.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// How long a closing connection waits for a request that may already be on its way.
pub const GRACE: Duration = Duration::from_secs(1);

/// The limits of one connection.
pub struct ConnectionOptions<'a> {
    /// HTTP/2's flow-control window: how many bytes of a request a client may send before they are
    /// read.
    pub window: usize,
    /// The most requests at once over HTTP/2.
    pub streams: u32,
    /// Called with the HTTP version of each request as it arrives.
    pub on_request: &'a (dyn Fn(Version) + Sync),
}

/// Serves `router`, and adds `extension` to each request. Once `unwanted` completes, the next
/// answer asks the client to reconnect. Once `stopped` completes, no new request is taken, and the
/// connection closes after the last answer.
pub async fn serve(
    stream: Stream,
    (router, extension): (Router, impl Clone + Send + Sync + 'static),
    ConnectionOptions { window, streams, on_request }: ConnectionOptions<'_>,
    unwanted: impl Future<Output = ()>,
    stopped: impl Future<Output = ()>,
) {
    let mut builder = Builder::new(TokioExecutor::new());
    // An enclave has no clock to trust, and a date would make the sizes of heads vary.
    builder
        .http1()
        .auto_date_header(false)
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(BUFFER_BYTES);
    builder
        .http2()
        .auto_date_header(false)
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_LIMIT)
        .max_concurrent_streams(streams)
        .max_send_buf_size(BUFFER_BYTES)
        .initial_stream_window_size(window as u32)
        // Requests that wait must never use up the window of the one that is being read.
        .initial_connection_window_size(window as u32 * streams * 2);

    let (service, requests) = (TowerToHyperService::new(router), watch::Sender::new(0_u64));
    let is_ending = Arc::new(AtomicBool::new(false));
    // Each HTTP/1 request body holds a receiver, so the channel closes when no upload is in
    // progress.
    let uploads = watch::Sender::new(());
    let service = service_fn(|mut request: Request<Incoming>| {
        requests.send_modify(|count| *count += 1);
        on_request(request.version());
        request.extensions_mut().insert(extension.clone());
        let (is_http_1, is_ending) = (request.version() < Version::HTTP_2, is_ending.clone());
        let upload = is_http_1.then(|| uploads.subscribe());
        let holding = move |error| {
            let _held = &upload;
            error
        };
        let answer = service.call(request.map(|body| body.map_err(holding)));
        async move {
            let Ok(mut answer) = answer.await;
            if is_http_1 && is_ending.load(Relaxed) {
                answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            keep_literal(answer.headers_mut());
            Ok::<_, Infallible>(answer)
        }
    });
    let idle = async {
        while let Ok(Ok(())) = timeout(IDLE_LIMIT, requests.subscribe().changed()).await {}
    };
    let is_used =
        async || timeout(GRACE, requests.subscribe().wait_for(|count| *count > 0)).await.is_ok();
    // Closing the connection along with an answer warns the client, which could otherwise be
    // sending its next request.
    let unwanted = async {
        unwanted.await;
        is_ending.store(true, Relaxed);
        let mut counts = requests.subscribe();
        let wait = if *counts.borrow() == 0 { 2 * GRACE } else { GRACE };
        let _ = timeout(wait, counts.changed()).await;
    };
    let stopped = async {
        stopped.await;
        is_ending.store(true, Relaxed);
        is_used().await;
    };
    let ending = async {
        tokio::select! {
            () = stopped => {}
            () = idle => {}
            () = unwanted => {}
        }
        is_ending.store(true, Relaxed);
        // Once it has written a last answer, hyper would close on a client that is still sending.
        uploads.closed().await;
    };
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(IDLE_LIMIT));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = ending => {}
    }
    connection.as_mut().graceful_shutdown();
    // hyper now waits for the rest of a preface or a head, and for HTTP/2's last ping to come back.
    // The ping proves that the answers have arrived, so only a connection without any is cut short.
    tokio::select! {
        biased;
        _ = connection => {}
        false = is_used() => {}
    }
}

/// Keeps these values out of HPACK's dynamic table. A repeated value would otherwise shrink to one
/// byte, and the length would show the host that it was repeated.
pub fn keep_literal(headers: &mut HeaderMap) {
    headers.values_mut().for_each(|value| value.set_sensitive(true));
}
