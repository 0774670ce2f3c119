//! Text to and from token numbers, by the tokenizer and the recipe that are sealed with a model.
//!
//! An owner calls [`attachments`] when sealing. A client loads those files as a [`TextProcessor`].

mod answer;
mod chat;
mod encoder;
mod examples;
mod recipe;
mod sealing;
mod tokenizer;
mod vocabulary;

use std::sync::Arc;

use cloister_graph::Vocabulary;

pub use self::answer::{Detokenizer, Token};
pub use self::chat::Chat;
pub use self::encoder::{EncodedText, Encoder, Entity, Pooling, PoolingOptions, Task};
pub(crate) use self::examples::Example;
use self::recipe::Recipe;
pub use self::sealing::{FILES, attachments, without_sigmoid};
use self::tokenizer::Tokenizer;
use crate::Error;

/// The most bytes in a prompt, a chat or a text.
pub const MAX_TEXT_BYTES: usize = 16 << 20;

/// What a language model is asked to continue.
#[derive(Clone)]
pub enum Prompt {
    /// Messages, which go through the model's chat template.
    Chat(Chat),
    /// The caller's own whole prompt. Special tokens in it count as such, and the tokenizer adds
    /// the one that begins a sequence, unless it is there.
    Raw(String),
    /// Token numbers, which are sent as they are.
    Tokens(Vec<u32>),
}

/// A model's tokenizer, with its chat template or its task as an encoder.
pub struct TextProcessor {
    tokenizer: Tokenizer,
    recipe: Recipe,
    decoder: Option<TextDecoder>,
}

/// All that it takes to turn a language model's tokens into text, which is far less than its
/// tokenizer.
#[derive(Clone)]
pub struct TextDecoder {
    /// The bytes of each token.
    pub vocabulary: Arc<Vocabulary>,
    strips_first_space: bool,
}

impl Prompt {
    /// Whether the answer goes on from the prompt's text, rather than starting a message.
    pub fn continues(&self) -> bool {
        !matches!(self, Self::Chat(_))
    }
}

impl TextProcessor {
    /// Reads the attachments `tokenizer.json` and `text.json`.
    pub fn load(tokenizer: &[u8], recipe: &[u8]) -> Result<Self, Error> {
        Self::new(tokenizer, Recipe::decode(recipe)?)
    }

    fn new(tokenizer: &[u8], recipe: Recipe) -> Result<Self, Error> {
        let unusable = |problem| Error::invalid("tokenizer.json".as_ref(), problem);
        let tokenizer = Tokenizer::load(tokenizer, &recipe).map_err(unusable)?;
        let decoder = recipe.encoder.is_none().then(|| vocabulary::decoder(&tokenizer));
        Ok(Self { decoder: decoder.transpose().map_err(unusable)?, tokenizer, recipe })
    }

    /// Turns a language model's prompt into token numbers.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>, Error> {
        match prompt {
            Prompt::Chat(chat) => chat.encode(&self.tokenizer, &self.recipe),
            Prompt::Raw(text) => {
                check_len("prompt", text.len()).and_then(|()| self.encode_raw(text))
            }
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
        }
        .map_err(Error::Text)
    }

    /// The text that the chat template makes of `chat`.
    pub fn render(&self, chat: &Chat) -> Result<String, Error> {
        chat.render(&self.recipe).map_err(Error::Text)
    }

    /// The source of the template for a chat with or without tools.
    pub fn chat_template(&self, has_tools: bool) -> Option<&str> {
        self.recipe.template(has_tools)
    }

    /// Present if the model is a language model.
    pub fn decoder(&self) -> Option<&TextDecoder> {
        self.decoder.as_ref()
    }

    /// Present if the model is an encoder.
    pub fn encoder(&self) -> Option<Encoder<'_>> {
        Some(Encoder::new(&self.tokenizer, self.recipe.encoder.as_ref()?))
    }

    fn encode_raw(&self, text: &str) -> Result<Vec<u32>, String> {
        let tokens = self.tokenizer.encode_trusted(text)?;
        let [mut before, after] = self.frame();
        if tokens.starts_with(&before) {
            before.clear();
        }
        Ok([before, tokens, after].concat())
    }

    /// The tokens before and after a raw prompt.
    fn frame(&self) -> [Vec<u32>; 2] {
        let named = |(role, is_added): (&str, bool)| {
            Vec::from_iter(self.named_token(role).filter(|_| is_added))
        };
        match self.recipe.adds_bos_and_eos {
            Some([bos, eos]) => [("bos_token", bos), ("eos_token", eos)].map(named),
            None => self.tokenizer.frame(),
        }
    }

    fn named_token(&self, role: &str) -> Option<u32> {
        self.tokenizer.id(self.recipe.special_tokens.get(role)?)
    }
}

impl TextDecoder {
    /// Reads the attachments `vocabulary` and `text.json`, for a caller that has token numbers
    /// and needs no tokenizer.
    pub fn load(vocabulary: Vec<u8>, recipe: &[u8]) -> Result<Self, Error> {
        let vocabulary =
            Vocabulary::decode(vocabulary).map_err(|it| Error::Text(it.to_string()))?;
        let strips_first_space = Recipe::decode(recipe)?.strips_first_space;
        Ok(Self { vocabulary: Arc::new(vocabulary), strips_first_space })
    }

    /// Starts on an answer that ends at any of `stops`. See [`Prompt::continues`].
    pub fn start(&self, stops: &[String], continues: bool) -> Detokenizer {
        Detokenizer::new(self.vocabulary.clone(), stops, self.strips_first_space && !continues)
    }
}

fn check_len(what: &str, len: usize) -> Result<(), String> {
    match len {
        0..=MAX_TEXT_BYTES => Ok(()),
        _ => Err(format!("the {what} has {len} bytes; the limit is {} MiB", MAX_TEXT_BYTES >> 20)),
    }
}
