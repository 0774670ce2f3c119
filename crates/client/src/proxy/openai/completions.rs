//! `POST /v1/completions`, which continues a text with no chat template.

use std::mem::take;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::choices::{FinishReason, Step};
use super::error::{ApiError, Result};
use super::fields::Fields;
use super::logprobs::{Logprobs, finite, spell};
use super::options::{Job, MAX_CHOICES, Options};
use super::parser::Parser;
use super::reply::{Ending, Events, Heading, Reply};
use crate::text::{Prompt, TextModel, Token};

const OBJECT: &str = "text_completion";
/// This route's default in OpenAI's API.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct CompletionReply {
    heading: Heading,
    logprobs: Option<Logprobs>,
    answers: Vec<Answer>,
}

#[derive(Clone, Default)]
struct Answer {
    text: String,
    /// How much of `text` is in a chunk.
    sent: usize,
    /// The characters of the prompt and of `text`.
    offset: usize,
    logprobs: TokenLogprobs,
    finish: Option<FinishReason>,
}

#[derive(Clone, Default, Serialize)]
struct TokenLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    top_logprobs: Vec<Map<String, Value>>,
    text_offset: Vec<usize>,
}

pub(super) fn read(mut fields: Fields, model: &TextModel) -> Result<(Job, CompletionReply)> {
    let language = model.language()?;
    let mut options = Options::read(&mut fields, language, &["max_tokens"])?;
    let alternatives = Logprobs::read_count(&mut fields, "logprobs")?;
    options.request.top_logprobs = alternatives.unwrap_or(0);
    let echoes = fields.flag("echo")?;
    if echoes && alternatives.is_some() {
        let problem = "cannot be combined with logprobs, since a prompt's tokens get none";
        return Err(ApiError::unsupported("echo", problem));
    }
    fields.lack("suffix", &["".into()], "the models only continue a text")?;
    fields.lack("best_of", &[1.into(), options.n.into()], "use n, and choose by logprobs")?;
    let given = read_prompts(&mut fields)?;
    if given.len() * options.n > MAX_CHOICES {
        let problem = format!("and n ask for over {MAX_CHOICES} answers; send several requests");
        return Err(fields.invalid("prompt", problem));
    }
    fields.finish()?;

    let (mut prompts, mut answers) = (Vec::new(), Vec::new());
    for prompt in given {
        let tokens =
            model.encode(&prompt).map_err(|error| ApiError::from(error).about("prompt"))?;
        let text = match prompt {
            Prompt::Raw(text) => text,
            _ => spell(model.vocabulary()?, &tokens),
        };
        let (offset, text) = (text.chars().count(), if echoes { text } else { String::new() });
        answers.extend(vec![Answer { text, offset, ..Answer::default() }; options.n]);
        prompts.push(tokens);
    }
    let room = language.context.saturating_sub(prompts.iter().map(Vec::len).max().unwrap_or(0));
    options.request.max_tokens.get_or_insert(room.clamp(1, DEFAULT_MAX_TOKENS));
    let heading = Heading::new("cmpl-", model, options.streams_usage);
    let logprobs = Logprobs::new(model, alternatives.is_some())?;
    let job = Job { prompts, continues: true, parser: Parser::default(), options };
    Ok((job.checked(language, "prompt")?, CompletionReply { heading, logprobs, answers }))
}

fn read_prompts(fields: &mut Fields) -> Result<Vec<Prompt>> {
    let one = |value: Value| match value {
        Value::String(text) => Some(Prompt::Raw(text)),
        other => serde_json::from_value(other).ok().map(Prompt::Tokens),
    };
    match fields.required("prompt")? {
        Value::Array(values) if values.first().is_some_and(|first| !first.is_number()) => {
            values.into_iter().map(one).collect()
        }
        value => one(value).map(|prompt| vec![prompt]),
    }
    .ok_or_else(|| {
        fields.invalid("prompt", "must be a string, a list of token numbers, or a list of those")
    })
}

impl Reply for CompletionReply {
    fn step(&mut self, step: Step, events: &mut Events) {
        let (answer, mut new) = (&mut self.answers[step.index], TokenLogprobs::default());
        if let (Some(logprobs), Some(token)) = (&self.logprobs, &step.token) {
            new.add(logprobs, token, answer.offset);
            answer.logprobs.add(logprobs, token, answer.offset);
        }
        for piece in &step.pieces {
            answer.text += piece.text();
            answer.offset += piece.text().chars().count();
        }
        answer.finish = step.finish;
        let (text, new) = (&answer.text[answer.sent..], (!new.tokens.is_empty()).then_some(&new));
        if !text.is_empty() || new.is_some() || step.finish.is_some() {
            events.data(&self.heading.chunk(OBJECT, choice(step.index, text, new, step.finish)));
        }
        answer.sent = answer.text.len();
    }

    fn end(&mut self, ending: &Ending, events: &mut Events) -> Value {
        self.heading.end_stream(OBJECT, ending, events);
        let whole = |(index, answer): (usize, Answer)| {
            let logprobs = self.logprobs.is_some().then_some(&answer.logprobs);
            choice(index, &answer.text, logprobs, answer.finish)
        };
        let choices = take(&mut self.answers).into_iter().enumerate().map(whole).collect();
        self.heading.whole(OBJECT, choices, ending)
    }
}

impl TokenLogprobs {
    fn add(&mut self, logprobs: &Logprobs, token: &Token, offset: usize) {
        self.tokens.push(logprobs.name(token.id));
        self.token_logprobs.push(finite(token.logprob));
        // On this route the token that was drawn is always among the alternatives.
        let top = token.top_logprobs.iter().copied().chain([(token.id, token.logprob)]);
        let top = top.map(|(id, logprob)| (logprobs.name(id), finite(logprob).into()));
        self.top_logprobs.push(top.collect());
        self.text_offset.push(offset);
    }
}

fn choice(
    index: usize,
    text: &str,
    logprobs: Option<&TokenLogprobs>,
    finish: Option<FinishReason>,
) -> Value {
    let finish = finish.map(FinishReason::name);
    json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish})
}
