//! `POST …/generate_tokens`, from its body to its last record.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use axum::response::Response;
use cloister_generate::Event;
use cloister_graph::Bytes;
use cloister_protocol::audit::Outcome;
use cloister_protocol::inference::generation::{self, Record};
use cloister_protocol::inference::padding::pad_head;
use cloister_protocol::inference::rest::{check_uncompressed, length_header};
use cloister_protocol::inference::{Refusal, VERSION_HEADER, receipt};

use super::infer::refuse;
use crate::body::{BodyReader, BodyWriter};
use crate::buffers::RequestBuffers;
use crate::call::Recorded;
use crate::caller::{Caller, ModelRef};
use crate::catalog::LoadedModel;
use crate::monitoring::{RequestTracker, TokenCounts};
use crate::receipt::ReceiptDraft;
use crate::scheduler::{EVENT_BYTES, Progress, RunError, TokenStream};

/// How many times larger than their JSON the settings can be once they are parsed.
const SETTINGS_GROWTH: usize = 20;

/// An answer whose first step is done.
struct Started {
    loaded: Arc<LoadedModel>,
    stream: TokenStream,
    first: Progress,
    top_logprobs: usize,
    padded_prompt: usize,
    /// With the answer so far.
    receipt: Option<(ReceiptDraft, Vec<u32>)>,
    _buffers: RequestBuffers,
    _recorded: Recorded,
}

pub(super) async fn generate(
    Extension(caller): Extension<Caller>,
    Path(target): Path<ModelRef>,
    version: Version,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (mut tracker, mut body) = (caller.shared.metrics.track(), BodyReader::new(body));
    match start(&caller, &target, (version, &headers, &mut body), &mut tracker).await {
        Ok(started) => {
            let credential = headers.get(AUTHORIZATION).map(|it| (AUTHORIZATION, it.clone()));
            let credential = HeaderMap::from_iter(credential);
            // An answer can last for minutes. A new version of its model does not end it.
            let any_version = ModelRef { version: None, ..target };
            let may_go_on = move || caller.authorize(&credential)?.find(&any_version).map(drop);
            let (writer, body) = BodyWriter::new();
            let mut response = Response::new(body);
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
            headers.insert(VERSION_HEADER, started.loaded.version.into());
            pad_head(headers, Some(StatusCode::OK), version);
            tokio::spawn(started.send(writer, tracker, may_go_on));
            response
        }
        Err(refusal) => refuse(&caller, (version, body), tracker, refusal),
    }
}

async fn start(
    caller: &Caller,
    target: &ModelRef,
    (version, headers, body): (Version, &HeaderMap, &mut BodyReader),
    tracker: &mut RequestTracker,
) -> Result<Started, Refusal> {
    let authorized = tracker.authorize(caller, headers, Some(target))?;
    tracker.set_model(&authorized.find(target)?.deployed);
    check_uncompressed(headers)?;
    let len = length_header(headers, CONTENT_LENGTH.as_str())?
        .ok_or_else(|| Refusal::new(StatusCode::LENGTH_REQUIRED, "send a Content-Length"))?;
    let admission = caller.enter((version == Version::HTTP_2).then_some(len));
    let mut admission = admission.ok_or_else(Refusal::overloaded)?;
    let loaded = authorized.open(target).await?;
    let generator = loaded.generator.clone().ok_or_else(|| {
        Refusal::invalid("the model does not generate text; call it with POST …/infer")
    })?;

    let settings = generation::settings_len(body.peek(4).await.map_err(Refusal::invalid)?)?;
    let (language, tokens) = (generator.language(), len.saturating_sub(4 + settings) / 4);
    if tokens > language.context.next_multiple_of(language.padding) {
        return Err(Refusal::invalid(format!(
            "the prompt has over {} tokens, but the model's context holds {} with the answer; \
             shorten the prompt",
            tokens.saturating_sub(language.padding),
            language.context
        )));
    }
    // Refuse a prompt that can never fit before it takes memory.
    generator.check_fits(tokens, 0, Bytes(0)).map_err(RunError::from)?;
    let kept = SETTINGS_GROWTH * settings + EVENT_BYTES;
    admission.ticket.claim(&loaded.model, Bytes(2 * len + kept)).await?;
    let mut bytes = vec![0; len];
    body.fill(&mut bytes).await.map_err(Refusal::invalid)?;
    let request = generation::decode_request(&bytes)?;

    let (top_logprobs, padded_prompt) =
        (request.top_logprobs, request.prompt.len().next_multiple_of(language.padding));
    let (ticket, mut _buffers) = admission.body_finished();
    let mut receipt = tracker.receipt(&loaded, &mut _buffers).await?.map(|it| (it, Vec::new()));
    if let Some((draft, answer)) = &mut receipt {
        let most = request.max_tokens.unwrap_or(usize::MAX).min(language.context);
        _buffers.reserve(4 * most)?;
        answer.reserve_exact(most);
        let settings = generation::settings_text(&bytes);
        let settings =
            settings.ok_or_else(|| Refusal::invalid("the settings must be an object"))?;
        let digests = receipt::of_prompt(&draft.claims.salt, &request.prompt, &settings);
        (draft.claims.inputs, draft.claims.recipe) = (digests.into(), None);
    }
    drop(bytes);
    let mut stream =
        ticket.generate(generator.clone(), request, authorized.identity(), Bytes(len + kept))?;
    let first = stream.next().await.unwrap_or(Err(RunError::Internal));
    loaded.note_outcome(first.as_ref().err());
    match first? {
        Progress { event: Event::Refusal(problem), .. } => Err(Refusal::invalid(problem)),
        first => {
            let _recorded = tracker.record(Outcome::Answered).await?;
            Ok(Started {
                loaded,
                stream,
                first,
                top_logprobs,
                padded_prompt,
                receipt,
                _buffers,
                _recorded,
            })
        }
    }
}

impl Started {
    /// Sends one record for each step. If the client goes away or loses its access, dropping the
    /// stream ends them.
    async fn send(
        self,
        mut writer: BodyWriter,
        mut tracker: RequestTracker,
        may_go_on: impl Fn() -> Result<(), Refusal>,
    ) {
        let Self {
            loaded,
            mut stream,
            first,
            top_logprobs,
            padded_prompt,
            mut receipt,
            _buffers,
            ..
        } = self;
        let mut counts = TokenCounts::start(padded_prompt, &first);
        let (mut next, mut has_failed) = (Some(Ok(first)), false);
        while let Some(progress) = next {
            let revoked = may_go_on().err();
            let record = match progress.inspect(|progress| counts.add(progress)) {
                Ok(Progress { event: Event::Token(token), .. }) => Record::Token(token),
                Ok(Progress { event: Event::Padding, .. }) => Record::Padding,
                Ok(Progress {
                    event: Event::Failure(problem) | Event::Refusal(problem), ..
                }) => Record::Failure(Refusal::invalid(problem)),
                Err(error) => {
                    loaded.note_outcome(Some(&error));
                    let refusal = Refusal::from(error);
                    tracker.refused(&refusal);
                    Record::Failure(refusal)
                }
            };
            let is_revoked = revoked.is_some();
            let record = revoked.map_or(record, Record::Failure);
            match (&record, &mut receipt) {
                (Record::Token(token), Some((_, answer))) => answer.push(token.id),
                // A failure may depend on values, so the receipt's bytes follow anyway, as zeros.
                (Record::Failure(_), _) => has_failed = true,
                _ => {}
            }
            let sent = async {
                writer.write(&record.encode(top_logprobs)).await?;
                writer.flush().await
            };
            if sent.await.is_err() || is_revoked {
                return tracker.generated(&loaded, counts, false);
            }
            next = stream.next().await;
        }
        drop(stream);
        if let Some((mut draft, answer)) = receipt {
            draft.claims.outputs.push(receipt::of_answer(&draft.claims.salt, &answer));
            let mut signed = draft.sign(true);
            if has_failed {
                signed.fill(0);
            }
            let head = Record::Receipt(signed.len()).encode(top_logprobs);
            let _ = writer.write(&[head, signed].concat()).await.and(writer.flush().await);
        }
        tracker.generated(&loaded, counts, true);
    }
}
