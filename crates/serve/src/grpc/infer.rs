//! `ModelInfer`, and Triton's `ModelStreamInfer`, whose requests are answered one after another.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, Version};
use axum::response::Response;
use cloister_protocol::inference::Refusal;
use cloister_protocol::inference::grpc::{PREFIX_BYTES, malformed, refuse, respond, status};
use cloister_protocol::inference::padding::pad_head;

use super::request::Incoming;
use super::response;
use crate::caller::Caller;
use crate::listening::{OpenStream, until};
use crate::monitoring::Visit;
use crate::reply::Reply;
use crate::streams::{Intake, Outlet, PIECE_BYTES};

pub(super) async fn unary(
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut visit, mut body) = (caller.shared.metrics.visit(), Intake::new(body));
    let work = async {
        answer(&caller, &headers, &mut Incoming::begin(&mut body).await?, &mut visit).await
    };
    match within(&headers, work).await {
        Ok(reply) => {
            let (outlet, body) = Outlet::new();
            let mut answer = respond(body);
            answer.headers_mut().insert("server-timing", visit.answered(&reply));
            pad_head(answer.headers_mut(), None, Version::HTTP_2);
            tokio::spawn(response::send_alone(reply, outlet));
            answer
        }
        Err(refusal) => {
            visit.refused(&refusal);
            refuse(&refusal)
        }
    }
}

pub(super) async fn stream(
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let open = match caller.admit(&headers).and_then(|_| OpenStream::new(caller.clone())) {
        Ok(open) => open,
        Err(refusal) => return refuse(&refusal),
    };
    let (mut outlet, response) = Outlet::new();
    tokio::spawn(async move {
        let closed = outlet.closed();
        let work = converse(&caller, &headers, (Intake::new(body), open), &mut outlet);
        let ended = tokio::select! {
            () = closed => return Ok(()),
            ended = within(&headers, work) => ended,
        };
        outlet.resume();
        outlet.end_with(status(ended.err().as_ref())).await
    });
    respond(response)
}

async fn converse(
    caller: &Caller,
    headers: &HeaderMap,
    (mut body, open): (Intake, OpenStream),
    outlet: &mut Outlet,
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
        body.resume();
        // In a box, so that an idle stream does not keep the memory for it.
        Box::pin(next_message(caller, headers, &mut body, outlet)).await?;
    }
}

/// Later messages may fill the stream's window until this one is answered. Most clients send none,
/// so a short message is set aside, and takes room for that window only if another follows it.
async fn next_message(
    caller: &Caller,
    headers: &HeaderMap,
    body: &mut Intake,
    outlet: &mut Outlet,
) -> Result<(), Refusal> {
    let with_window = async || match caller.buffer(usize::MAX) {
        Some(_window) => pending().await,
        None => Refusal::overloaded(),
    };
    let prefix = body.peek(PREFIX_BYTES).await.map_err(|_| malformed())?;
    let len = cloister_protocol::inference::grpc::message_len(prefix).ok_or_else(malformed)?;
    if len > PIECE_BYTES {
        return exchange(caller, headers, body, with_window(), outlet).await;
    }
    let mut message = vec![0; len];
    body.fill(&mut message).await.map_err(|_| malformed())?;
    let ahead = async {
        let Ok(true) = body.has_more().await else { return pending().await };
        with_window().await
    };
    exchange(caller, headers, &mut Intake::new(message.into()), ahead, outlet).await
}

/// Answers the message at the start of `body`, or refuses it if `refused` ends first.
async fn exchange(
    caller: &Caller,
    headers: &HeaderMap,
    body: &mut Intake,
    refused: impl Future<Output = Refusal>,
    outlet: &mut Outlet,
) -> Result<(), Refusal> {
    let (mut visit, mut refused) = (caller.shared.metrics.visit(), pin!(refused));
    let mut incoming = Incoming::begin(body).await?;
    let answered = tokio::select! {
        biased;
        answered = answer(caller, headers, &mut incoming, &mut visit) => answered,
        refusal = &mut refused => Err(refusal),
    };
    outlet.resume();
    let sent = match answered {
        Ok(reply) => {
            visit.answered(&reply);
            response::send_in_stream(reply, outlet).await
        }
        Err(refusal) => {
            visit.refused(&refusal);
            let id = incoming.skip().await?;
            outlet
                .write(&cloister_protocol::inference::grpc::stream_failure(id, refusal.message))
                .await
        }
    };
    sent.and(outlet.flush().await).map_err(Refusal::unavailable)
}

async fn answer(
    caller: &Caller,
    headers: &HeaderMap,
    incoming: &mut Incoming<'_>,
    visit: &mut Visit,
) -> Result<Reply, Refusal> {
    let (admitted, place) = (caller.admit(headers)?, caller.enter(Some(incoming.left())));
    let (account, request) = incoming.read(place, &admitted, visit).await?;
    account.run(request, visit).await
}

/// Gives up at the call's deadline, if it has one.
async fn within<T>(
    headers: &HeaderMap,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let limit = headers.get("grpc-timeout").and_then(|value| {
        let (count, unit) = value.to_str().ok()?.split_at_checked(value.len().checked_sub(1)?)?;
        let units = [
            ("H", 3_600_000_000_000),
            ("M", 60_000_000_000),
            ("S", 1_000_000_000),
            ("m", 1_000_000),
            ("u", 1000),
            ("n", 1),
        ];
        Duration::from_nanos(units.iter().find(|(name, _)| *name == unit)?.1)
            .checked_mul(count.parse().ok()?)
    });
    tokio::time::timeout(limit.unwrap_or(Duration::MAX), work)
        .await
        .unwrap_or_else(|_| Err(Refusal::late()))
}
