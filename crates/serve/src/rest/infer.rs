//! `POST …/infer`, from its body to its answer.

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, Version};
use axum::response::Response;
use cloister_graph::{Bytes, Model};
use cloister_protocol::inference::rest::scanner::{Scanner, invalid};
use cloister_protocol::inference::rest::{Input, check_uncompressed, length};
use cloister_protocol::inference::{JSON_LENGTH_HEADER, Refusal};

use super::request::{self, Draft, Lengths};
use super::response;
use crate::caller::{Caller, Target};
use crate::inference::Account;
use crate::monitoring::Visit;
use crate::reply::Reply;
use crate::streams::{Intake, PIECE_BYTES};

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
        Ok(reply) => response::of(reply, visit, version),
        Err(refusal) => {
            visit.refused(&refusal);
            body.discard_until(caller.shared.clone().cutting());
            refusal.into_padded_response(version)
        }
    }
}

/// Whether `json` is a valid head of a request for `model`. It lets the parser be fuzzed without a socket.
pub fn accepts(mut json: &[u8], model: &Model, budget: Bytes) -> bool {
    let (mut scanner, lengths) = (Scanner::default(), Lengths { json: json.len(), binary: 0 });
    let parse = || {
        while let Some(input) = scanner.feed::<Input>(&mut json)? {
            scanner.begin(request::expected(&input, model, scanner.inputs(), lengths)?.0);
        }
        Ok::<_, Refusal>((scanner.tensor_bytes(), Draft::of(scanner, model)?))
    };
    parse().is_ok_and(|(held, draft)| {
        held.saturating_add(draft.bytes_to_come()) <= budget.0 && draft.makes_tensors()
    })
}

async fn answer(
    caller: &Caller,
    target: &Target,
    (version, headers, body): (Version, &HeaderMap, &mut Intake),
    visit: &mut Visit,
) -> Result<Reply, Refusal> {
    let admitted = caller.admit(headers)?;
    visit.model = admitted.find(target)?.deployed.name.clone();
    check_uncompressed(headers)?;
    let (mut whole, stated) =
        (length(headers, CONTENT_LENGTH.as_str())?, length(headers, JSON_LENGTH_HEADER)?);
    let unread = (version == Version::HTTP_2).then_some(whole.unwrap_or(usize::MAX));
    let place = caller.enter(unread).ok_or_else(Refusal::overloaded)?;
    let served = admitted.open(target).await?;
    let (model, mut account) = (served.model.description(), Account::new(place, served.clone()));

    if whole.is_none() {
        // Or each small body without a length would claim the most that the model can take.
        let seen = body.peek(EARLY_BYTES).await.map_err(invalid)?.len();
        whole = Some(seen).filter(|seen| *seen < EARLY_BYTES);
    }
    if let Some(len @ ..=EARLY_BYTES) = stated.or(whole) {
        let head = body.peek(len).await.map_err(invalid)?;
        visit.limit(head.get(..len).and_then(request::timeout));
    }
    let lengths = Lengths {
        json: stated.or(whole).unwrap_or(usize::MAX),
        binary: stated.map_or(0, |json| whole.map_or(usize::MAX, |all| all.saturating_sub(json))),
    };

    let (mut scanner, mut left) = (Scanner::default(), lengths.json);
    while left > 0 {
        let piece = body.take(left.min(PIECE_BYTES)).await.map_err(invalid)?;
        let (mut text, before) = (&piece[..], scanner.tensor_bytes());
        left = if text.is_empty() { 0 } else { left - text.len() };
        while let Some(input) = scanner.feed::<Input>(&mut text)? {
            let (expected, bounds) = request::expected(&input, model, scanner.inputs(), lengths)?;
            account.hold_plain(scanner.plain_bytes())?;
            visit.in_time(account.open(bounds)).await??;
            scanner.begin(expected);
        }
        account.hold_plain(scanner.plain_bytes())?;
        visit.in_time(account.charge(scanner.tensor_bytes() - before)).await??;
        if left > 0 {
            // Other connections get a turn between the pieces of a long text.
            tokio::task::yield_now().await;
        }
    }
    let draft = Draft::of(scanner, model)?;
    visit.limit(draft.request.timeout);
    let more = draft.bytes_to_come();
    visit.in_time(account.open([more; 2])).await??;
    visit.in_time(account.charge(more)).await??;
    let request = draft.complete(model, body, &mut account).await?;
    account.run(request, visit).await
}
