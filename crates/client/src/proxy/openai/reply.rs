//! Sends the answers to a request as one JSON body, or as server-sent events.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use serde_json::{Value, json};

use super::choices::Step;
use super::error::{ApiError, Result};
use crate::CallRecord;
use crate::receipts::Transcript;
use crate::text::{TextModel, Usage};

/// The form of one route's answers. Both forms are made from the same steps, so they cannot differ.
pub(super) trait Reply: Send + 'static {
    fn step(&mut self, step: Step, events: &mut Events);

    /// Writes the last events, and returns the body for a request that is not streamed.
    fn end(&mut self, ending: &Ending, events: &mut Events) -> Value;

    /// Ends a stream whose status has been sent. Stock clients raise an event with an `error`.
    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(&json!({"error": error.to_json()}));
    }
}

/// What is known once the last answer has ended.
pub(super) struct Ending {
    pub usage: Usage,
    pub transcript: Option<Transcript>,
}

/// Server-sent events that are ready to go. If the request is not streamed, they are dropped.
pub(super) struct Events(Option<String>);

/// The fields that a completion and each of its chunks start with.
pub(super) struct Heading {
    id: String,
    created: u64,
    model: String,
    version: String,
    streams_usage: bool,
}

struct Progress<R> {
    steps: BoxStream<'static, Result<Step>>,
    record: Arc<CallRecord>,
    reply: R,
    usage: Usage,
}

pub(super) async fn respond(
    (steps, record): (BoxStream<'static, Result<Step>>, Arc<CallRecord>),
    reply: impl Reply,
    is_streamed: bool,
) -> Result<Response> {
    let usage = Usage { prompt_tokens: 0, completion_tokens: 0, cached_tokens: 0 };
    let mut progress = Progress { steps, record, reply, usage };
    if !is_streamed {
        loop {
            if let Some(body) = progress.advance(&mut Events(None)).await? {
                return Ok(Json(body).into_response());
            }
        }
    }
    // The status waits for the first token, so that a refusal is an ordinary error.
    let mut first = Events(Some(String::new()));
    let goes_on = progress.advance(&mut first).await?.is_none();
    let rest = stream::unfold(goes_on.then_some(progress), Progress::next_events);
    let texts = stream::iter([first]).chain(rest).filter_map(|Events(text)| {
        future::ready(text.filter(|text| !text.is_empty()).map(Ok::<_, Infallible>))
    });
    let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-store")];
    Ok((headers, Body::from_stream(texts)).into_response())
}

impl<R: Reply> Progress<R> {
    /// Takes one step. After the last one, it returns the whole body.
    async fn advance(&mut self, events: &mut Events) -> Result<Option<Value>> {
        let Some(step) = self.steps.next().await.transpose()? else {
            let ending = Ending { usage: self.usage, transcript: self.record.transcript() };
            return Ok(Some(self.reply.end(&ending, events)));
        };
        self.usage.prompt_tokens += step.usage.prompt_tokens;
        self.usage.cached_tokens += step.usage.cached_tokens;
        self.usage.completion_tokens += step.usage.completion_tokens;
        self.reply.step(step, events);
        Ok(None)
    }

    async fn next_events(progress: Option<Self>) -> Option<(Events, Option<Self>)> {
        let (mut progress, mut events) = (progress?, Events(Some(String::new())));
        let outcome = progress.advance(&mut events).await;
        if let Err(error) = &outcome {
            progress.reply.fail(error, &mut events);
        }
        Some((events, matches!(outcome, Ok(None)).then_some(progress)))
    }
}

impl Events {
    pub fn data(&mut self, data: &impl std::fmt::Display) {
        if let Some(text) = &mut self.0 {
            let _ = write!(text, "data: {data}\n\n");
        }
    }

    pub fn named(&mut self, name: &str, data: &Value) {
        if let Some(text) = &mut self.0 {
            let _ = writeln!(text, "event: {name}");
        }
        self.data(data);
    }
}

impl Heading {
    pub fn new(id_prefix: &str, model: &TextModel, streams_usage: bool) -> Self {
        let (model, version) = (model.name.clone(), model.version.clone());
        Self { id: new_id(id_prefix), created: now(), model, version, streams_usage }
    }

    pub fn chunk(&self, object: &str, choice: Value) -> Value {
        self.with(object, vec![choice], None)
    }

    /// Writes the chunks that follow the last choice.
    pub fn end_stream(
        &self,
        object: &str,
        Ending { usage, transcript }: &Ending,
        events: &mut Events,
    ) {
        if events.0.is_some() && (self.streams_usage || transcript.is_some()) {
            let mut last = self.with(object, Vec::new(), self.streams_usage.then_some(*usage));
            add_receipts(&mut last, transcript.as_ref());
            events.data(&last);
        }
        events.data(&"[DONE]");
    }

    /// The body for a request that is not streamed.
    pub fn whole(&self, object: &str, choices: Vec<Value>, ending: &Ending) -> Value {
        let mut body = self.with(object, choices, Some(ending.usage));
        add_receipts(&mut body, ending.transcript.as_ref());
        body
    }

    fn with(&self, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let Self { id, created, model, version, streams_usage } = self;
        let mut body = json!({"id": id, "object": object, "created": created, "model": model});
        body["system_fingerprint"] = format!("{model}@{version}").into();
        body["choices"] = choices.into();
        if let Some(Usage { prompt_tokens, completion_tokens, cached_tokens }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            });
        } else if *streams_usage {
            body["usage"] = Value::Null;
        }
        body
    }
}

pub(super) fn add_receipts(body: &mut Value, transcript: Option<&Transcript>) {
    if let Some(Transcript { receipts }) = transcript {
        body["receipts"] = json!(receipts);
    }
}

pub(super) fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(cloister_vault::random::<12>()))
}

/// The time in seconds since 1970.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
