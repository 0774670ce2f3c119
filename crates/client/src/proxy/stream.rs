//! Forwards `ModelStreamInfer` as one `ModelInfer` call for each message.
//!
//! A server answers a stream's messages one after another, so the client sees no difference. But
//! the stream holds nothing there while it is idle, and outlasts connections, servers and
//! certificates.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use cloister_protocol::inference::{Refusal, grpc};
use futures_util::stream::unfold;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

use super::upstream::Upstream;
use super::{MAX_REQUEST_BYTES, unreadable};

struct InferStream {
    upstream: Arc<Upstream>,
    /// The request head that each call is sent with.
    head: Parts,
    body: Body,
    arrived: BytesMut,
}

/// The work is done as the answer is read, so it ends when the client goes.
pub(super) fn answer(upstream: Arc<Upstream>, mut head: Parts, body: Body) -> Response {
    head.uri = format!("{}ModelInfer", grpc::SERVICE).parse().expect("it is a path");
    // The timeout is for the whole stream, and the client enforces it.
    head.headers.remove("grpc-timeout");
    let stream = InferStream { upstream, head, body, arrived: BytesMut::new() };
    let frames = unfold(Some(stream), async |stream| {
        let mut stream = stream?;
        let (frame, rest) = match stream.next_request().await {
            Ok(Some(request)) => {
                let answer = stream.call(request.clone()).await;
                (Frame::data(grpc::streamed(&request, answer)), Some(stream))
            }
            ended => (Frame::trailers(grpc::status(ended.err().as_ref())), None),
        };
        Some((Ok::<_, Infallible>(frame), rest))
    });
    grpc::respond(Body::new(StreamBody::new(frames)))
}

impl InferStream {
    async fn next_request(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            match grpc::message_len(&self.arrived) {
                Some(len) if len > MAX_REQUEST_BYTES => return Err(unreadable("it is too long")),
                Some(len) if len <= self.arrived.len() => {
                    return Ok(Some(self.arrived.split_to(len).freeze()));
                }
                _ => {}
            }
            match self.body.frame().await.transpose().map_err(unreadable)? {
                Some(frame) => {
                    self.arrived.extend_from_slice(&frame.into_data().unwrap_or_default())
                }
                None if self.arrived.is_empty() => return Ok(None),
                None => return Err(unreadable("the stream ended")),
            }
        }
    }

    /// Returns the answer, or the message of the failure.
    fn call(&self, request: Bytes) -> impl Future<Output = Result<Bytes, String>> + use<> {
        let (upstream, head) = (self.upstream.clone(), self.head.clone());
        async move {
            let request = grpc::with_raw_tensors(request).map_err(|refusal| refusal.message)?;
            let answer = upstream.send(&head, request).await.map_err(|refusal| refusal.message)?;
            let (head, body) = answer.into_parts();
            let whole = body.collect().await;
            let whole = whole.map_err(|cause| format!("the server's answer broke off: {cause}"))?;
            let reason = grpc::reason_in(whole.trailers().unwrap_or(&head.headers));
            reason.map_or_else(|| Ok(whole.to_bytes()), Err)
        }
    }
}
