//! `ModelInfer`, and Triton's `ModelStreamInfer`, whose requests are answered one after another.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::messages::{InferResponse, StreamFailure, Tensor};
use super::request::Incoming;
use super::{framed, malformed, prefix, refuse, respond, status};
use crate::Place;
use crate::caller::Caller;
use crate::inference::{self, Reply};
use crate::monitoring::Visit;
use crate::refusal::Refusal;
use crate::streams::{Intake, Outlet};

const RAW_OUTPUT: u32 = 6;
const STREAMED_RESPONSE: u32 = 2;

pub(super) async fn unary(
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut visit, mut body) = (caller.shared.metrics.visit(), Intake::new(body));
    let work = async {
        let mut incoming = Incoming::begin(&mut body).await?;
        let place = caller.shared.enter(incoming.left());
        answer(&caller, &headers, (&mut incoming, place), &mut visit).await
    };
    match within(&headers, work).await {
        Ok(reply) => {
            let ((mut outlet, body), timing) = (Outlet::new(), visit.answered(&reply));
            tokio::spawn(async move {
                send(reply, &mut outlet, None).await?;
                outlet.end_with(status(None)).await
            });
            let mut response = respond(body);
            response.headers_mut().insert("server-timing", timing);
            response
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
    if let Err(refusal) = caller.admit(&headers) {
        return refuse(&refusal);
    }
    let (mut outlet, response) = Outlet::new();
    tokio::spawn(async move {
        let ended = tokio::select! {
            () = outlet.closed() => return Ok(()),
            ended = within(&headers, converse(&caller, &headers, Intake::new(body), &mut outlet)) => ended,
        };
        outlet.resume();
        outlet.end_with(status(ended.err().as_ref())).await
    });
    respond(response)
}

async fn converse(
    caller: &Caller,
    headers: &HeaderMap,
    mut body: Intake,
    outlet: &mut Outlet,
) -> Result<(), Refusal> {
    let mut draining = caller.shared.draining.subscribe();
    loop {
        let has_more = tokio::select! {
            biased;
            has_more = body.has_more() => has_more.map_err(|_| malformed())?,
            () = async { drop(draining.wait_for(|is_draining| *is_draining).await) } => return Err(Refusal::unavailable("the server is stopping")),
        };
        if !has_more {
            return Ok(());
        }
        body.resume();
        let (mut visit, mut incoming) =
            (caller.shared.metrics.visit(), Incoming::begin(&mut body).await?);
        // Later messages may fill the stream's window until this one is answered.
        let window = caller.shared.buffer(usize::MAX);
        let place = window.as_ref().and_then(|_| caller.shared.enter(0));
        let answered = answer(caller, headers, (&mut incoming, place), &mut visit).await;
        outlet.resume();
        let sent = match answered {
            Ok(reply) => {
                visit.answered(&reply);
                send(reply, outlet, Some(STREAMED_RESPONSE)).await
            }
            Err(refusal) => {
                visit.refused(&refusal);
                let response = incoming
                    .head()
                    .ok()
                    .map(|head| InferResponse { id: head.id, ..InferResponse::default() });
                incoming.skip().await?;
                outlet
                    .write(&framed(&StreamFailure { error_message: refusal.message, response }))
                    .await
            }
        };
        sent.and(outlet.flush().await).map_err(Refusal::unavailable)?;
    }
}

async fn answer(
    caller: &Caller,
    headers: &HeaderMap,
    (incoming, place): (&mut Incoming<'_>, Option<Place<'_>>),
    visit: &mut Visit,
) -> Result<Reply, Refusal> {
    let (ticket, served, request) =
        incoming.read(&caller.shared, place, &caller.admit(headers)?, visit).await?;
    inference::run(ticket, served, request, visit).await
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

/// As a message of its own, or as the field `within` of one.
async fn send(reply: Reply, outlet: &mut Outlet, within: Option<u32>) -> io::Result<()> {
    let start_of = |number, len: usize| {
        let mut start = Vec::new();
        encode_key(number, WireType::LengthDelimited, &mut start);
        encode_varint(len as u64, &mut start);
        start
    };
    let outputs = reply.outputs();
    let described = outputs.iter().map(|output| Tensor {
        name: output.name.into(),
        datatype: output.datatype.into(),
        shape: output.shape.iter().map(|&len| len as i64).collect(),
        ..Tensor::default()
    });
    let head = InferResponse {
        model_name: reply.served.name.clone(),
        model_version: reply.served.version.to_string(),
        id: reply.id.clone().unwrap_or_default(),
        outputs: described.collect(),
    };
    let raw = Vec::from_iter(
        outputs.iter().map(|output| (start_of(RAW_OUTPUT, output.bytes.len()), output.bytes)),
    );
    let len = head.encoded_len()
        + raw.iter().map(|(start, bytes)| start.len() + bytes.len()).sum::<usize>();
    let wrapper = within.map(|number| start_of(number, len)).unwrap_or_default();
    let whole = u32::try_from(wrapper.len() + len).map_err(io::Error::other)?;
    outlet.write(&[&prefix(whole)[..], &wrapper, &head.encode_to_vec()].concat()).await?;
    for (start, bytes) in raw {
        outlet.write(&start).await?;
        outlet.write(bytes).await?;
    }
    Ok(())
}
