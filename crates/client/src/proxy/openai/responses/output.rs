//! A response's output items, and the events that build them.

use std::mem::take;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::proxy::openai::choices::{FinishReason, Step};
use crate::proxy::openai::error::ApiError;
use crate::proxy::openai::logprobs::Logprobs;
use crate::proxy::openai::parser::Piece;
use crate::proxy::openai::reply::{Ending, Events, Reply, add_receipts, new_id, now};

pub(in crate::proxy::openai) struct ResponseReply {
    /// As the first events show it.
    response: Value,
    /// The items that are done.
    output: Vec<Value>,
    open: Option<Item>,
    logprobs: Option<Logprobs>,
    /// Those of the tokens that have not added to an item yet.
    waiting_logprobs: Vec<Value>,
    /// The tokens since the latest piece, and those of the reasoning.
    waiting_tokens: usize,
    reasoning_tokens: usize,
    is_cut_short: bool,
    sequence_number: usize,
}

struct Item {
    kind: Kind,
    id: String,
    /// For a call: its arguments.
    text: String,
    logprobs: Vec<Value>,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { name: String, call_id: String },
}

impl ResponseReply {
    pub fn new(response: Value, logprobs: Option<Logprobs>) -> Self {
        Self {
            response,
            output: Vec::new(),
            open: None,
            logprobs,
            waiting_logprobs: Vec::new(),
            waiting_tokens: 0,
            reasoning_tokens: 0,
            is_cut_short: false,
            sequence_number: 0,
        }
    }

    fn send(&mut self, name: &str, mut event: Value, events: &mut Events) {
        event["type"] = name.into();
        event["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        events.named(name, &event);
    }

    /// Sends an event about the text of `item`, which is the open one.
    fn send_about(&mut self, item: &Item, name: &str, mut event: Value, events: &mut Events) {
        event["item_id"] = item.id.clone().into();
        event["output_index"] = self.output.len().into();
        if item.part().is_some() {
            event["content_index"] = 0.into();
        }
        self.send(name, event, events);
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) -> Item {
        self.close("completed", events);
        let id = new_id(match kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call { .. } => "fc_",
        });
        let item = Item { kind, id, text: String::new(), logprobs: Vec::new() };
        let added = item.to_json("in_progress", None);
        let event = json!({"output_index": self.output.len(), "item": added});
        self.send("response.output_item.added", event, events);
        if let Some(part) = item.part() {
            self.send_about(&item, "response.content_part.added", json!({"part": part}), events);
        }
        item
    }

    fn add(&mut self, piece: Piece, events: &mut Events) {
        let (kind, text) = match piece {
            Piece::Call(name) => {
                let kind = Kind::Call { name, call_id: new_id("call_") };
                self.open = Some(self.begin(kind, events));
                return;
            }
            Piece::Arguments(text) => (None, text),
            Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
            Piece::Text(text) => (Some(Kind::Message), text),
        };
        let mut item = match kind {
            Some(kind) if self.open.as_ref().is_none_or(|open| open.kind != kind) => {
                self.begin(kind, events)
            }
            _ => self.open.take().expect("arguments follow the start of a call"),
        };
        let (logprobs, tokens) = (take(&mut self.waiting_logprobs), take(&mut self.waiting_tokens));
        let mut event = json!({"delta": text});
        match item.kind {
            Kind::Reasoning => self.reasoning_tokens += tokens,
            Kind::Message => {
                event["logprobs"] = logprobs.clone().into();
                item.logprobs.extend(logprobs);
            }
            Kind::Call { .. } => {}
        }
        item.text += &text;
        self.send_about(&item, &format!("{}.delta", item.event_prefix()), event, events);
        self.open = Some(item);
    }

    fn close(&mut self, status: &str, events: &mut Events) {
        let Some(item) = self.open.take() else { return };
        let event = match &item.kind {
            Kind::Reasoning => json!({"text": item.text}),
            Kind::Message => json!({"text": item.text, "logprobs": item.logprobs}),
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
        };
        self.send_about(&item, &format!("{}.done", item.event_prefix()), event, events);
        if let Some(part) = item.part() {
            self.send_about(&item, "response.content_part.done", json!({"part": part}), events);
        }
        let done = item.to_json(status, item.part());
        let event = json!({"output_index": self.output.len(), "item": done});
        self.send("response.output_item.done", event, events);
        self.output.push(done);
    }

    /// Sends the last event, which is named for the `status`.
    fn conclude(&mut self, status: &str, events: &mut Events) {
        self.response["status"] = status.into();
        self.response["output"] = take(&mut self.output).into();
        self.send(&format!("response.{status}"), json!({"response": self.response}), events);
    }
}

impl Reply for ResponseReply {
    fn step(&mut self, step: Step, events: &mut Events) {
        if self.sequence_number == 0 {
            for name in ["response.created", "response.in_progress"] {
                self.send(name, json!({"response": self.response}), events);
            }
        }
        let entry = self.logprobs.as_ref().zip(step.token.as_ref());
        self.waiting_logprobs.extend(entry.map(|(logprobs, token)| logprobs.entry(token)));
        self.waiting_tokens += 1;
        step.pieces.into_iter().for_each(|piece| self.add(piece, events));
        self.is_cut_short = step.finish == Some(FinishReason::Length);
    }

    fn end(&mut self, Ending { usage, transcript }: &Ending, events: &mut Events) -> Value {
        if self.open.is_none() {
            self.open = Some(self.begin(Kind::Message, events));
        }
        let status = if self.is_cut_short { "incomplete" } else { "completed" };
        self.close(status, events);
        match self.is_cut_short {
            true => self.response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => self.response["completed_at"] = now().into(),
        }
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        add_receipts(&mut self.response, transcript.as_ref());
        self.conclude(status, events);
        self.response.take()
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.close("incomplete", events);
        // The API documents the error's fields in the event itself, and its clients raise `error`.
        let mut event = error.to_json();
        event["error"] = error.to_json();
        let code = match error.status() {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        self.response["error"] = json!({"code": code, "message": event["message"]});
        self.send("error", event, events);
        self.conclude("failed", events);
    }
}

impl Item {
    fn event_prefix(&self) -> &'static str {
        match self.kind {
            Kind::Reasoning => "response.reasoning_text",
            Kind::Message => "response.output_text",
            Kind::Call { .. } => "response.function_call_arguments",
        }
    }

    /// The one part of its content. A call has none.
    fn part(&self) -> Option<Value> {
        let Self { text, logprobs, .. } = self;
        Some(match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
            Kind::Message => {
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
            }
            Kind::Call { .. } => return None,
        })
    }

    fn to_json(&self, status: &str, part: Option<Value>) -> Value {
        let content = Vec::from_iter(part);
        let mut item = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { name, call_id } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
            }
        };
        item["id"] = self.id.clone().into();
        item["status"] = status.into();
        item
    }
}
