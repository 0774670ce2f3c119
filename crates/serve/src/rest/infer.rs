//! `POST …/infer`, from its body to its answer.

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, Version};
use axum::response::Response;
use cloister_graph::{Bytes, Model};
use cloister_protocol::inference::rest::scanner::{Scanner, invalid};
use cloister_protocol::inference::rest::{JsonInput, check_uncompressed, length_header};
use cloister_protocol::inference::{JSON_LENGTH_HEADER, Refusal};

use super::request::{self, BodyLengths, ParsedRequest};
use super::response;
use crate::body::{BodyReader, PIECE_BYTES};
use crate::caller::{Caller, ModelRef};
use crate::inference::InputMemory;
use crate::monitoring::RequestTracker;
use crate::reply::Reply;

/// JSON up to this size is searched for a deadline before the request waits for memory.
const EARLY_BYTES: usize = 4 << 10;

pub(super) async fn infer(
    Extension(caller): Extension<Caller>,
    Path(target): Path<ModelRef>,
    version: Version,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut tracker, mut body) = (caller.shared.metrics.track(), BodyReader::new(body));
    match answer(&caller, &target, (version, &headers, &mut body), &mut tracker).await {
        Ok(reply) => response::of(reply, tracker, version),
        Err(refusal) => refuse(&caller, (version, body), tracker, refusal),
    }
}

/// Counts a refusal and answers with it, while the rest of the request's body is discarded.
pub(super) fn refuse(
    caller: &Caller,
    (version, body): (Version, BodyReader),
    mut tracker: RequestTracker,
    refusal: Refusal,
) -> Response {
    tracker.refused(&refusal);
    body.discard_until(caller.shared.clone().cutting());
    refusal.into_padded_response(version)
}

/// Whether `json` is the valid JSON part of a request for `model` that fits `budget`. This lets the
/// parser be fuzzed without a socket.
pub fn accepts(mut json: &[u8], model: &Model, budget: Bytes) -> bool {
    let (mut scanner, lengths) = (Scanner::default(), BodyLengths { json: json.len(), binary: 0 });
    let parse = || {
        while let Some(input) = scanner.feed::<JsonInput>(&mut json)? {
            scanner.begin(request::expected(&input, model, scanner.inputs(), lengths)?.0);
        }
        Ok::<_, Refusal>((scanner.tensor_bytes(), ParsedRequest::of(scanner, model)?))
    };
    parse().is_ok_and(|(held, parsed)| {
        held.saturating_add(parsed.bytes_to_come()) <= budget.0 && parsed.makes_tensors()
    })
}

async fn answer(
    caller: &Caller,
    target: &ModelRef,
    (version, headers, body): (Version, &HeaderMap, &mut BodyReader),
    tracker: &mut RequestTracker,
) -> Result<Reply, Refusal> {
    let authorized = tracker.authorize(caller, headers, Some(target))?;
    tracker.set_model(&authorized.find(target)?.deployed);
    check_uncompressed(headers)?;
    let (mut whole, stated) = (
        length_header(headers, CONTENT_LENGTH.as_str())?,
        length_header(headers, JSON_LENGTH_HEADER)?,
    );
    let unread = (version == Version::HTTP_2).then_some(whole.unwrap_or(usize::MAX));
    let admission = caller.enter(unread).ok_or_else(Refusal::overloaded)?;
    let loaded = authorized.open(target).await?;
    let (model, mut memory) =
        (loaded.model.description(), InputMemory::new(admission, loaded.clone()));

    if whole.is_none() {
        // Otherwise each small body without a length would claim the most that the model can take.
        let seen = body.peek(EARLY_BYTES).await.map_err(invalid)?.len();
        whole = Some(seen).filter(|seen| *seen < EARLY_BYTES);
    }
    if let Some(len @ ..=EARLY_BYTES) = stated.or(whole) {
        let head = body.peek(len).await.map_err(invalid)?;
        tracker.set_timeout(head.get(..len).and_then(request::timeout));
    }
    let lengths = BodyLengths {
        json: stated.or(whole).unwrap_or(usize::MAX),
        binary: stated.map_or(0, |json| whole.map_or(usize::MAX, |all| all.saturating_sub(json))),
    };

    let (mut scanner, mut left) = (Scanner::default(), lengths.json);
    while left > 0 {
        let piece = body.take(left.min(PIECE_BYTES)).await.map_err(invalid)?;
        let (mut text, before) = (&piece[..], scanner.tensor_bytes());
        left = if text.is_empty() { 0 } else { left - text.len() };
        while let Some(input) = scanner.feed::<JsonInput>(&mut text)? {
            let (expected, bounds) = request::expected(&input, model, scanner.inputs(), lengths)?;
            memory.reserve_non_tensor(scanner.non_tensor_bytes())?;
            tracker.before_deadline(memory.reserve(bounds)).await??;
            scanner.begin(expected);
        }
        memory.reserve_non_tensor(scanner.non_tensor_bytes())?;
        tracker.before_deadline(memory.charge(scanner.tensor_bytes() - before)).await??;
        if left > 0 {
            // Other connections get a turn between the pieces of a long text.
            tokio::task::yield_now().await;
        }
    }
    let parsed = match stated {
        Some(0) => ParsedRequest::raw(model, whole)?,
        _ => ParsedRequest::of(scanner, model)?,
    };
    tracker.set_timeout(parsed.request.timeout);
    let more = parsed.bytes_to_come();
    tracker.before_deadline(memory.reserve([more; 2])).await??;
    tracker.before_deadline(memory.charge(more)).await??;
    let request = parsed.complete(model, body, &mut memory).await?;
    memory.run(request, tracker).await
}
