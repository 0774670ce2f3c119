//! `POST /v1/chat/completions`.

use std::mem::take;

use serde_json::{Value, json};

use super::choices::{FinishReason, Step};
use super::conversation::{Conversation, read_format, read_variables};
use super::error::Result;
use super::fields::Fields;
use super::logprobs::Logprobs;
use super::messages::Message;
use super::options::{Job, Options};
use super::parser::Piece;
use super::reply::{Ending, Events, Heading, Reply, new_id};
use super::tools::{Layout, Tools};
use crate::text::TextModel;

const CHUNK: &str = "chat.completion.chunk";

pub(super) struct ChatReply {
    heading: Heading,
    logprobs: Option<Logprobs>,
    answers: Vec<Answer>,
}

#[derive(Clone, Default)]
struct Answer {
    has_begun: bool,
    content: String,
    reasoning: String,
    calls: Vec<Call>,
    logprobs: Vec<Value>,
    /// How many of `logprobs` are in a chunk.
    sent_logprobs: usize,
    finish: Option<FinishReason>,
}

#[derive(Clone)]
struct Call {
    id: String,
    name: String,
    arguments: String,
}

pub(super) fn read(mut fields: Fields, model: &TextModel) -> Result<(Job, ChatReply)> {
    let limits = ["max_completion_tokens", "max_tokens"];
    let mut options = Options::read(&mut fields, model.language()?, &limits)?;
    let logprobs = Logprobs::new(model, fields.flag("logprobs")?)?;
    options.request.top_logprobs = Logprobs::read_count(&mut fields, "top_logprobs")?.unwrap_or(0);
    if options.request.top_logprobs > 0 && logprobs.is_none() {
        return Err(fields.invalid("top_logprobs", "needs logprobs to be true"));
    }
    let messages = fields.objects("messages")?.into_iter().map(Message::read);
    let mut conversation = Conversation {
        messages: messages.collect::<Result<_>>()?,
        tools: Tools::read(&mut fields, Layout::Nested)?,
        format: read_format(fields.optional_object("response_format")?, Layout::Nested)?,
        variables: read_variables(&mut fields)?,
    };
    conversation.read_effort(&mut fields, "reasoning_effort", model)?;
    fields.lack("functions", &[json!([])], "use tools")?;
    fields.lack("function_call", &["none".into()], "use tool_choice")?;
    fields.lack("modalities", &[json!(["text"])], "the models write only text")?;
    fields.lack("verbosity", &["medium".into()], "ask for a length in the prompt")?;
    // A prediction only makes an answer come sooner.
    fields.ignore(&["prediction"]);
    fields.finish()?;

    let heading = Heading::new("chatcmpl-", model, options.streams_usage);
    let reply = ChatReply { heading, logprobs, answers: vec![Answer::default(); options.n] };
    Ok((conversation.into_job(model, options, "messages")?, reply))
}

impl Reply for ChatReply {
    fn step(&mut self, Step { index, token, pieces, finish, .. }: Step, events: &mut Events) {
        let answer = &mut self.answers[index];
        let mut send = |delta: Value, logprobs: &[Value], finish: Option<FinishReason>| {
            let choice = json!({
                "index": index,
                "delta": delta,
                "logprobs": (!logprobs.is_empty()).then(|| json!({"content": logprobs})),
                "finish_reason": finish.map(FinishReason::name),
            });
            events.data(&self.heading.chunk(CHUNK, choice));
        };
        if !std::mem::replace(&mut answer.has_begun, true) {
            send(json!({"role": "assistant", "content": ""}), &[], None);
        }
        let entry =
            self.logprobs.as_ref().zip(token).map(|(logprobs, token)| logprobs.entry(&token));
        answer.logprobs.extend(entry);
        let deltas = Vec::from_iter(pieces.into_iter().map(|piece| (answer.add(piece), None)));
        for (delta, finish) in deltas.into_iter().chain(finish.map(|_| (json!({}), finish))) {
            send(delta, &answer.logprobs[answer.sent_logprobs..], finish);
            answer.sent_logprobs = answer.logprobs.len();
        }
        answer.finish = finish;
    }

    fn end(&mut self, ending: &Ending, events: &mut Events) -> Value {
        self.heading.end_stream(CHUNK, ending, events);
        let choice = |(index, answer): (usize, Answer)| {
            let logprobs = || json!({"content": answer.logprobs, "refusal": null});
            json!({
                "index": index,
                "message": answer.message(),
                "logprobs": self.logprobs.is_some().then(logprobs),
                "finish_reason": answer.finish.map(FinishReason::name),
            })
        };
        let choices = take(&mut self.answers).into_iter().enumerate().map(choice).collect();
        self.heading.whole("chat.completion", choices, ending)
    }
}

impl Answer {
    /// Returns the delta that tells of `piece`.
    fn add(&mut self, piece: Piece) -> Value {
        match piece {
            Piece::Text(text) => {
                self.content += &text;
                json!({"content": text})
            }
            Piece::Reasoning(text) => {
                self.reasoning += &text;
                json!({"reasoning_content": text})
            }
            Piece::Call(name) => {
                let call = Call { id: new_id("call_"), name, arguments: String::new() };
                let mut delta = call.to_json();
                delta["index"] = self.calls.len().into();
                self.calls.push(call);
                json!({"tool_calls": [delta]})
            }
            Piece::Arguments(text) => {
                let index = self.calls.len() - 1;
                self.calls[index].arguments += &text;
                json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
            }
        }
    }

    fn message(&self) -> Value {
        let content = (self.calls.is_empty() || !self.content.is_empty()).then_some(&self.content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.clone().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(Call::to_json).collect();
        }
        message
    }
}

impl Call {
    fn to_json(&self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        json!({"id": self.id, "type": "function", "function": function})
    }
}
