//! Language models, from a Hugging Face folder or a GGUF file.
//!
//! Either reader gives a [`Config`] under Hugging Face's names and a list of tensors. The model's
//! family builds the graph from those, and a [`Skeleton`] keeps the rest of the source for `unseal`.

mod config;
mod decoder;
mod families;
mod generation;
pub(crate) mod gguf;
pub(crate) mod hugging_face;
mod quantize;
mod rope;
mod safetensors;
mod skeleton;
mod tensor;

use std::path::Path;

use cloister_graph::{Language, Sampling};

pub(crate) use self::config::Config;
pub(crate) use self::decoder::linear_module;
use self::decoder::{Decoder, Dialect};
use self::families::Family;
pub use self::quantize::Quantize;
pub(crate) use self::safetensors::header as safetensors_header;
use self::skeleton::Constants;
pub(crate) use self::skeleton::Skeleton;
use self::tensor::Tensors;
pub(crate) use self::tensor::{Matrix, TensorInfo};
use crate::{Error, ImportedModel};

/// The owner's choices for a language model.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct LanguageOptions {
    /// By default, the weights keep the format of their source.
    pub quantize: Option<Quantize>,
    /// The most tokens in a prompt and its answer. By default, what the model declares.
    pub context: Option<usize>,
    /// See [`Language::padding`].
    pub padding: Option<usize>,
}

/// Why a model is refused, before it is known which path to name.
pub(crate) enum Refusal {
    Problem(String),
    Error(Error),
}

/// What a reader found, in the terms that all families use.
struct Checkpoint<'a> {
    family: &'static Family,
    config: Config,
    tensors: &'a Tensors,
    dialect: Dialect,
    sampling: Sampling,
    eos_tokens: Vec<u32>,
}

impl Checkpoint<'_> {
    fn import(mut self, options: LanguageOptions) -> Result<(ImportedModel, Constants), Refusal> {
        self.config.fill((self.family.defaults)());
        let mut decoder = Decoder::new(&self.config, self.tensors, self.dialect, options.quantize)?;
        if self.dialect == Dialect::HuggingFace {
            decoder.norm_offset = self.family.norm_offset;
        }
        (self.family.build)(&mut decoder)?;
        let declared = self.config.required("max_position_embeddings", usize::MAX)?;
        let longest = decoder.longest_context.max(declared).min(Language::MAX_CONTEXT);
        let context = options.context.unwrap_or(declared.min(longest));
        if !(2..=longest).contains(&context) {
            let problem =
                format!("give --context from 2 to {longest}, the most that it is made for");
            return Err(problem.into());
        }
        let padding = options.padding.unwrap_or(Language::DEFAULT_PADDING);
        if !(1..=Language::MAX_PADDING).contains(&padding) {
            return Err(format!("give --pad-tokens from 1 to {}", Language::MAX_PADDING).into());
        }
        let (vocabulary, sampling, mut eos_tokens) =
            (decoder.sizes.vocabulary, self.sampling, self.eos_tokens);
        // A token without a logit can never be drawn.
        eos_tokens.retain(|&token| (token as usize) < vocabulary);
        eos_tokens.sort_unstable();
        eos_tokens.dedup();
        let language = Language { context, vocabulary, eos_tokens, sampling, padding };
        language.validate()?;
        decoder.finish(language)
    }
}

impl Refusal {
    pub fn at(self, path: &Path) -> Error {
        match self {
            Self::Problem(problem) => Error::invalid(path, problem),
            Self::Error(error) => error,
        }
    }
}

impl From<String> for Refusal {
    fn from(problem: String) -> Self {
        Self::Problem(problem)
    }
}

impl From<&str> for Refusal {
    fn from(problem: &str) -> Self {
        Self::Problem(problem.into())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<cloister_vault::Error> for Refusal {
    fn from(error: cloister_vault::Error) -> Self {
        Self::Error(error.into())
    }
}
