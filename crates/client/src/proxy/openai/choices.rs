//! Generates the answers to a request, and reads each token as it comes.

use std::sync::Arc;

use cloister_graph::{Finish, GenerationRequest};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::error::Result;
use super::options::Job;
use super::parser::{Parser, Piece};
use crate::text::{Generation, TextModel, Token, Usage};
use crate::{Error, ErrorKind, Service};

/// How many of a request's answers are generated at once, so that it cannot fill a server's queue.
const PARALLEL_CHOICES: usize = 4;

/// What one token adds to one answer.
pub(super) struct Step {
    /// The answer's number. The answers to one prompt are adjacent.
    pub index: usize,
    /// `None` for an end-of-sequence token.
    pub token: Option<Token>,
    pub pieces: Vec<Piece>,
    /// Set in an answer's last step.
    pub finish: Option<FinishReason>,
    /// What to add to the request's usage.
    pub usage: Usage,
}

/// Why an answer has ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

/// One answer in progress.
struct Choice {
    service: Arc<Service>,
    model: Arc<TextModel>,
    job: Arc<Job>,
    index: usize,
    parser: Parser,
    generation: Option<Generation>,
    tokens: Vec<u32>,
    /// How many of `tokens` came before the tool call that is being read.
    before_call: usize,
    /// The schema of a call that is to be generated again.
    retry_schema: Option<String>,
}

impl FinishReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// The steps of all of a job's answers, interleaved. Dropping the stream cancels them.
pub(super) fn run(
    service: Arc<Service>,
    model: Arc<TextModel>,
    job: Job,
) -> BoxStream<'static, Result<Step>> {
    let (count, job) = (job.prompts.len() * job.options.n, Arc::new(job));
    let steps = move |index| {
        let choice = Choice {
            service: service.clone(),
            model: model.clone(),
            job: job.clone(),
            index,
            parser: job.parser.clone(),
            generation: None,
            tokens: Vec::new(),
            before_call: 0,
            retry_schema: None,
        };
        stream::unfold(Some(choice), Choice::advance).boxed()
    };
    stream::iter(0..count).map(steps).flatten_unordered(PARALLEL_CHOICES).boxed()
}

impl Choice {
    async fn advance(choice: Option<Self>) -> Option<(Result<Step>, Option<Self>)> {
        let mut choice = choice?;
        let step = choice.step().await;
        let goes_on = step.as_ref().is_ok_and(|step| step.finish.is_none());
        Some((step, goes_on.then_some(choice)))
    }

    async fn step(&mut self) -> Result<Step> {
        let request = self.generation.is_none().then(|| self.request());
        if let Some(request) = request {
            let started = self.service.generate(&self.model, request, self.job.continues);
            self.generation = Some(started.await?);
        }
        let generation = self.generation.as_mut().expect("it was just started");
        let token = generation.next().await?;
        let token = token.ok_or_else(|| Error::new(ErrorKind::Network, "the answer broke off"))?;
        let mut usage = Usage { prompt_tokens: 0, cached_tokens: 0, completion_tokens: 1 };
        // A prompt counts once, however many answers it gets.
        if self.tokens.is_empty() && self.index.is_multiple_of(self.job.options.n) {
            usage = generation.usage();
        }
        self.tokens.push(token.id);

        let marker = self.parser.marker(self.model.vocabulary()?.entry(token.id));
        let pieces = self.parser.push(&[&token.text, marker].concat(), token.finish.is_some());
        let finish = self.finish_reason(token.finish);
        let has_ended = finish.is_some() || self.retry_schema.is_some();
        if let Some(mut generation) = self.generation.take_if(|_| has_ended) {
            generation.skip_to_receipt().await?;
        }
        let token = (token.finish != Some(Finish::Eos)).then_some(token);
        Ok(Step { index: self.index, token, pieces, finish, usage })
    }

    /// The first request, or the one that goes back to the start of a call.
    fn request(&mut self) -> GenerationRequest {
        let (options, kept) = (&self.job.options, &self.tokens[..self.before_call]);
        let (shared, n) = (options.request.clone(), options.n);
        GenerationRequest {
            prompt: [&self.job.prompts[self.index / n], kept].concat(),
            max_tokens: shared.max_tokens.map(|most| most - self.tokens.len()),
            seed: shared.seed.map(|seed| seed.wrapping_add((self.index % n) as u64)),
            json_schema: self.retry_schema.take().or(shared.json_schema),
            ..shared
        }
    }

    fn finish_reason(&mut self, finish: Option<Finish>) -> Option<FinishReason> {
        if let Some(schema) = self.parser.take_retry() {
            if self.job.options.request.max_tokens == Some(self.tokens.len()) {
                return Some(FinishReason::Length);
            }
            self.retry_schema = Some(schema);
            return None;
        }
        if !self.parser.is_in_call() {
            self.before_call = self.tokens.len();
        }
        match finish {
            _ if self.parser.has_last_call() => Some(FinishReason::ToolCalls),
            Some(Finish::Length) => Some(FinishReason::Length),
            Some(_) if self.parser.has_calls() => Some(FinishReason::ToolCalls),
            Some(_) => Some(FinishReason::Stop),
            None => None,
        }
    }
}
