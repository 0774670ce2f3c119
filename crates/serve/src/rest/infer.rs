//! `POST …/infer`, from its body to its answer.

use std::io::{self, Cursor, Read};

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use axum::http::{HeaderMap, Version};
use axum::response::{IntoResponse, Response};
use cloister_engine::Bytes;
use cloister_graph::Model;

use super::elements::STEP;
use super::{request, response};
use crate::caller::{Caller, Target};
use crate::inference::{self, Account, MAX_PLAIN_BYTES, Reply, most_bytes};
use crate::monitoring::Visit;
use crate::protocol::JSON_LENGTH_HEADER;
use crate::refusal::Refusal;
use crate::streams::Intake;

/// An element takes two bytes of JSON or more, and may be held as `f64` before it has its type.
const JSON_GROWTH: usize = 8;
/// JSON up to this size is looked at for a deadline before the request waits for memory.
const EARLY_BYTES: usize = 4 << 10;

pub(super) async fn infer(
    Extension(caller): Extension<Caller>,
    Path(target): Path<Target>,
    version: Version,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut visit, mut body) = (caller.shared.metrics.visit(), Intake::new(body));
    match answer(&caller, &target, (version, &headers, &mut body), &mut visit).await {
        Ok(reply) => response::of(reply, visit).await,
        Err(refusal) => {
            visit.refused(&refusal);
            body.discard();
            refusal.into_response()
        }
    }
}

/// Whether `json` is a valid head of a request for `model`. It lets the parser be fuzzed without a socket.
pub fn accepts(json: &[u8], model: &Model, budget: Bytes) -> bool {
    request::parse(json, model, &mut Account::of(budget)).is_ok()
}

async fn answer(
    caller: &Caller,
    target: &Target,
    (version, headers, body): (Version, &HeaderMap, &mut Intake),
    visit: &mut Visit,
) -> Result<Reply, Refusal> {
    let (shared, admitted) = (&*caller.shared, caller.admit(headers)?);
    visit.model = admitted.find(target)?.deployed.name.clone();
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::compressed());
    }
    let (mut whole, stated) =
        (length(headers, CONTENT_LENGTH.as_str())?, length(headers, JSON_LENGTH_HEADER)?);
    let buffered = match (version, whole) {
        (Version::HTTP_2, _) => whole.unwrap_or(usize::MAX),
        (_, None) => MAX_PLAIN_BYTES,
        _ => 0,
    };
    let (mut ticket, unread) = shared.enter(buffered).ok_or_else(Refusal::overloaded)?;
    let served = admitted.open(target).await?;
    let model = served.model.description();

    body.resume();
    if whole.is_none() {
        // Or each small body without a length would claim the most that the model can take.
        let seen = body.peek(MAX_PLAIN_BYTES).await.map_err(unreadable)?.len();
        whole = Some(seen).filter(|seen| *seen < MAX_PLAIN_BYTES);
    }
    if let Some(len @ ..=EARLY_BYTES) = stated.or(whole) {
        let head = body.peek(len).await.map_err(unreadable)?;
        visit.limit(head.get(..len).and_then(request::timeout));
    }
    let json = stated.or(whole).unwrap_or(usize::MAX);
    let binary =
        stated.map_or(0, |json| whole.map_or(usize::MAX, |whole| whole.saturating_sub(json)));
    // Text that is small beside the budget is collected first, so that a slow client holds no thread.
    let is_collected = json <= MAX_PLAIN_BYTES.max(shared.scheduler.limits().budget.0 / 16);
    let text = if is_collected && json > MAX_PLAIN_BYTES { json } else { 0 };
    let is_uniform = model.inputs.iter().all(|port| port.dtype == model.inputs[0].dtype);
    let tensors = json
        .saturating_mul(JSON_GROWTH)
        .saturating_add(binary)
        .min(most_bytes(model, if is_uniform { 0 } else { 8 }));
    let most = tensors.saturating_add(text + (model.inputs.len() + 1) * STEP * 8);
    let least = whole.map_or(0, |_| binary.min(most_bytes(model, 0)));
    let mut account = visit.in_time(Account::open(shared, &mut ticket, [least, most])).await??;
    body.resume();

    let mut collected = Vec::new();
    if is_collected {
        account.charge(text)?;
        collected = vec![0; json];
        body.fill(&mut collected).await.map_err(unreadable)?;
    }
    let draft = if json <= MAX_PLAIN_BYTES {
        request::parse(Cursor::new(collected), model, &mut account)
    } else {
        let turn = shared.parsers[usize::from(is_collected)].clone().acquire_owned().await;
        let (mut rest, model) =
            (std::mem::replace(body, Intake::new(Body::empty())), served.model.clone());
        // That thread has the ticket for as long as it fills its memory.
        let parsed = tokio::task::spawn_blocking(move || {
            rest.resume();
            let text = Read::take(collected.as_slice().chain(&mut rest), json as u64);
            let draft = request::parse(text, model.description(), &mut account);
            drop(turn);
            (ticket, rest, draft)
        });
        let draft;
        (ticket, *body, draft) = parsed.await.map_err(|_| Refusal::fault())?;
        draft
    };
    let request = draft?.complete(model, body).await?;
    drop(unread);
    inference::run(ticket, served, request, visit).await
}

fn unreadable(error: io::Error) -> Refusal {
    Refusal::invalid(format!("the request is not valid: {error}"))
}

fn length(headers: &HeaderMap, name: &str) -> Result<Option<usize>, Refusal> {
    let read = headers.get(name).map(|value| value.to_str().ok()?.parse().ok());
    read.map(|len| len.ok_or_else(|| Refusal::invalid(format!("{name} is not a number"))))
        .transpose()
}
