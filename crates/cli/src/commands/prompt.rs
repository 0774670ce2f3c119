//! A prompt for a language model, and how its answer is shown.

use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::Arc;

use cloister_client::text::{
    Chat, GenerationOptions, Prompt, TextModel, Token, Usage, finish_reason,
};
use cloister_client::{ErrorKind, Service};
use cloister_engine::{Model, isa_from_env, trim_heap};
use cloister_generate::LocalGenerator;
use cloister_graph::{Finish, GenerationRequest};
use cloister_owner::Error;
use cloister_owner::text::{self, LocalGeneration};
use cloister_protocol::inference::ModelMetadata;
use serde::Serialize;

use crate::arguments::BudgetArgs;
use crate::console::{self, Console};
use crate::runtime;

// A setting that is not given keeps the value that is sealed with the model.
#[derive(clap::Args, Default, PartialEq)]
pub struct GenerationArgs {
    /// A system message, to go before the chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in an answer [default: as many as the context and the budget hold]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the N likeliest tokens; 0 keeps all [default: the model's]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities add up to P [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens that are less likely than P times the likeliest [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have occurred less likely [default: the model's]
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// The same seed draws the same answer [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// End the answer before this text. Repeat it for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// A JSON schema that the answer must follow: a file, or the JSON itself
    #[arg(long, value_name = "FILE|JSON")]
    json_schema: Option<PathBuf>,
    /// Go on after an end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,
}

/// Ends when the process is told to stop.
pub type Stopped<'a> = Pin<&'a mut dyn Future<Output = ()>>;

/// Shows an answer as it arrives, or as JSON at its end.
#[derive(Serialize)]
struct Printer<'a> {
    model: &'a str,
    text: String,
    finish_reason: Option<&'static str>,
    usage: Usage,
    token_ids: Vec<u32>,
    prompt_token_ids: Vec<u32>,
    #[serde(skip)]
    console: Console,
    #[serde(skip)]
    has_limit: bool,
    #[serde(skip)]
    has_schema: bool,
}

impl GenerationArgs {
    /// A chat that has only the system message.
    pub fn new_chat(&self) -> Chat {
        let mut chat = Chat::default();
        self.system.iter().for_each(|system| chat.push("system", system));
        chat
    }

    pub fn options(&self) -> Result<GenerationOptions, Error> {
        let schema = |source: &PathBuf| {
            let text = match source.to_str().filter(|text| text.trim_start().starts_with('{')) {
                Some(json) => json.to_owned(),
                None => cloister_text::read_text(source, 1 << 20, "a JSON schema")?,
            };
            let json = serde_json::from_str::<serde_json::Value>(&text);
            json.map(|json| json.to_string())
                .map_err(|error| Error::input(format!("--json-schema is not valid JSON: {error}")))
        };
        Ok(GenerationOptions {
            max_tokens: self.max_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed,
            stop: self.stop.clone(),
            json_schema: self.json_schema.as_ref().map(schema).transpose()?,
            ignore_eos: self.ignore_eos,
            ..GenerationOptions::default()
        })
    }
}

/// Answers a prompt on this machine.
pub fn run(
    (model, metadata): (Model, &ModelMetadata),
    (prompt, options): (&Prompt, &GenerationOptions),
    budget: &BudgetArgs,
    console: Console,
) -> Result<(), Error> {
    // The tokenizer is gone before the budget is taken, so the two never add up.
    let (request, decoder) = {
        let text_model = text::open(&model, metadata)?;
        let request = options.request(text_model.encode(prompt)?, text_model.language()?)?;
        (request, text_model.decoder()?.clone())
    };
    trim_heap();
    let isa = isa_from_env().map_err(Error::input)?;
    let mut generator = LocalGenerator::new(Arc::new(model), budget.memory, isa, budget.threads())?;
    let mut printer = Printer::new(&metadata.name, &request, console);
    let mut generation =
        LocalGeneration::start(&mut generator, request, (&decoder, prompt.continues()))?;
    while let Some(token) = generation.next(&mut generator).inspect_err(|_| printer.break_off())? {
        if !printer.show(token, generation.usage())? {
            break;
        }
    }
    Ok(())
}

/// Sends a prompt to a server, and shows the answer.
pub async fn send(
    (service, model): (Arc<Service>, &str),
    prompt: (&Prompt, &GenerationOptions),
    console: Console,
) -> Result<(), Error> {
    let model = service.text_model(model).await?;
    let console = console.answered_by(&model.name, model.version.parse().ok());
    ask((&service, &model), prompt, pin!(runtime::stopped()?), console).await.map(drop)
}

/// Shows a server's answer, and returns its text unless nobody reads the output any more. It waits
/// for the answer's padding, so that the time of what comes next does not show the answer's length.
pub async fn ask(
    (service, model): (&Service, &TextModel),
    (prompt, options): (&Prompt, &GenerationOptions),
    mut stopped: Stopped<'_>,
    console: Console,
) -> Result<Option<String>, Error> {
    let interrupted = || Error::new(ErrorKind::System, "interrupted");
    let request = options.request(model.encode(prompt)?, model.language()?)?;
    let mut printer = Printer::new(&model.name, &request, console);
    let mut generation = tokio::select! {
        started = service.generate(model, request, prompt.continues()) => started?,
        () = &mut stopped => return Err(interrupted()),
    };
    let show = async {
        while let Some(token) = generation.next().await? {
            if !printer.show(token, generation.usage())? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    let is_read = tokio::select! {
        shown = show => shown,
        () = &mut stopped => Err(interrupted()),
    };
    if is_read.is_err() {
        printer.break_off();
    }
    tokio::select! {
        () = generation.close() => Ok(is_read?.then_some(printer.text)),
        () = runtime::stopped()? => Err(interrupted()),
    }
}

impl<'a> Printer<'a> {
    fn new(model: &'a str, request: &GenerationRequest, console: Console) -> Self {
        Self {
            model,
            text: String::new(),
            finish_reason: None,
            usage: Usage::default(),
            token_ids: Vec::new(),
            prompt_token_ids: if console.json { request.prompt.clone() } else { Vec::new() },
            console,
            has_limit: request.max_tokens.is_some(),
            has_schema: request.json_schema.is_some(),
        }
    }

    /// Returns whether the output is still being read.
    fn show(&mut self, token: Token, usage: Usage) -> Result<bool, Error> {
        self.text += &token.text;
        self.token_ids.push(token.id);
        (self.usage, self.finish_reason) = (usage, token.finish.map(finish_reason));
        let is_read = match (self.console.json, token.finish) {
            (true, None) => true,
            (true, Some(_)) => self.console.result(self, String::new).map(|()| true)?,
            (false, Some(_)) if !self.text.ends_with('\n') => {
                console::stream(&(token.text + "\n"))?
            }
            (false, _) => console::stream(&token.text)?,
        };
        if token.finish == Some(Finish::Length) && !self.has_limit {
            console::warn("the answer was cut where it filled the context or the memory budget");
        } else if token.finish == Some(Finish::Length) && self.has_schema {
            console::warn("the JSON may be incomplete; raise --max-tokens");
        }
        Ok(is_read)
    }

    /// Ends the line, so that an error does not run on from the answer.
    fn break_off(&self) {
        if !self.console.json && !self.text.is_empty() {
            let _ = console::stream("\n");
        }
    }
}
