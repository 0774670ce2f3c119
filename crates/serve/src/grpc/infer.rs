//! `ModelInfer`, and Triton's `ModelStreamInfer`, whose requests are answered one after another.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, Version};
use axum::response::Response;
use cloister_protocol::inference::Refusal;
use cloister_protocol::inference::grpc::{
    MessageReader, PREFIX_BYTES, malformed, message_len, refuse, respond, status, stream_failure,
    timeout,
};
use cloister_protocol::inference::padding::pad_head;

use super::{request, response};
use crate::body::{BodyReader, BodyWriter, PIECE_BYTES};
use crate::caller::Caller;
use crate::listening::{OpenStream, until};
use crate::monitoring::RequestTracker;
use crate::reply::Reply;

pub(super) async fn unary(
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut tracker, mut body) = (caller.shared.metrics.track(), BodyReader::new(body));
    let work = async {
        answer(&caller, &headers, &mut MessageReader::begin(&mut body).await?, &mut tracker).await
    };
    match within_call_deadline(&headers, work).await {
        Ok(reply) => {
            let (writer, body) = BodyWriter::new();
            let mut answer = respond(body);
            answer.headers_mut().insert("server-timing", tracker.answered(&reply));
            pad_head(answer.headers_mut(), None, Version::HTTP_2);
            tokio::spawn(response::send_unary(reply, writer));
            answer
        }
        Err(refusal) => {
            tracker.refused(&refusal);
            refuse(&refusal)
        }
    }
}

pub(super) async fn stream(
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let open = match caller.authorize(&headers).and_then(|_| OpenStream::new(caller.clone())) {
        Ok(open) => open,
        Err(refusal) => return refuse(&refusal),
    };
    let (mut writer, response) = BodyWriter::new();
    tokio::spawn(async move {
        let closed = writer.closed();
        let work = serve_stream(&caller, &headers, (BodyReader::new(body), open), &mut writer);
        let ended = tokio::select! {
            () = closed => return Ok(()),
            ended = within_call_deadline(&headers, work) => ended,
        };
        writer.restart_deadline();
        writer.end_with(status(ended.err().as_ref())).await
    });
    respond(response)
}

async fn serve_stream(
    caller: &Caller,
    headers: &HeaderMap,
    (mut body, open): (BodyReader, OpenStream),
    writer: &mut BodyWriter,
) -> Result<(), Refusal> {
    let mut draining = caller.shared.draining.subscribe();
    loop {
        let has_more = tokio::select! {
            biased;
            reason = open.evicted() => return Err(reason),
            has_more = body.has_more() => has_more.map_err(|_| malformed())?,
            () = until(&mut draining) => return Err(Refusal::unavailable("the server is stopping")),
        };
        if !has_more {
            return Ok(());
        }
        body.restart_deadline();
        // The future is boxed so that an idle stream does not keep its memory.
        Box::pin(next_message(caller, headers, &mut body, writer)).await?;
    }
}

/// Answers the next message of a stream.
///
/// Later messages may fill the stream's flow-control window meanwhile, and that memory must be
/// reserved. Most clients send none. So a short message is copied aside, and the window is reserved
/// only if another message follows it.
async fn next_message(
    caller: &Caller,
    headers: &HeaderMap,
    body: &mut BodyReader,
    writer: &mut BodyWriter,
) -> Result<(), Refusal> {
    let with_window = async || match caller.buffer(usize::MAX) {
        Some(_window) => pending().await,
        None => Refusal::overloaded(),
    };
    let prefix = body.peek(PREFIX_BYTES).await.map_err(|_| malformed())?;
    let len = message_len(prefix).ok_or_else(malformed)?;
    if len > PIECE_BYTES {
        return answer_in_stream(caller, headers, body, with_window(), writer).await;
    }
    let mut message = vec![0; len];
    body.fill(&mut message).await.map_err(|_| malformed())?;
    let ahead = async {
        let Ok(true) = body.has_more().await else { return pending().await };
        with_window().await
    };
    answer_in_stream(caller, headers, &mut BodyReader::new(message.into()), ahead, writer).await
}

/// Answers the message at the start of `body`, or refuses it if `refused` completes first.
async fn answer_in_stream(
    caller: &Caller,
    headers: &HeaderMap,
    body: &mut BodyReader,
    refused: impl Future<Output = Refusal>,
    writer: &mut BodyWriter,
) -> Result<(), Refusal> {
    let (mut tracker, mut refused) = (caller.shared.metrics.track(), pin!(refused));
    let mut message = MessageReader::begin(body).await?;
    let answered = tokio::select! {
        biased;
        answered = answer(caller, headers, &mut message, &mut tracker) => answered,
        refusal = &mut refused => Err(refusal),
    };
    writer.restart_deadline();
    let sent = match answered {
        Ok(reply) => {
            tracker.answered(&reply);
            response::send_in_stream(reply, writer).await
        }
        Err(refusal) => {
            tracker.refused(&refusal);
            let id = message.skip().await?;
            writer.write(&stream_failure(id, refusal.message)).await
        }
    };
    sent.and(writer.flush().await).map_err(Refusal::unavailable)
}

async fn answer(
    caller: &Caller,
    headers: &HeaderMap,
    message: &mut MessageReader<'_, BodyReader>,
    tracker: &mut RequestTracker,
) -> Result<Reply, Refusal> {
    let (authorized, admission) =
        (tracker.authorize(caller, headers, None)?, caller.enter(Some(message.remaining())));
    let (memory, request) = request::read(message, admission, &authorized, tracker).await?;
    memory.run(request, tracker).await
}

/// Gives up at the call's deadline, if it has one.
async fn within_call_deadline<T>(
    headers: &HeaderMap,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    tokio::time::timeout(timeout(headers).unwrap_or(Duration::MAX), work)
        .await
        .unwrap_or_else(|_| Err(Refusal::late()))
}
