//! Text for encoders: the tensors that a text becomes, and what their outputs mean.
//!
//! Each text is a request of its own, so that no result depends on another text.

mod config;
mod entities;
mod pooling;

use cloister_graph::{Dim, Labels, Port, Tensor, View};
use serde::{Deserialize, Serialize};

pub(super) use self::config::recipe;
pub use self::entities::Entity;
pub use self::pooling::{Pooling, PoolingOptions};
use super::check_len;
use super::tokenizer::Tokenizer;
use crate::Error;

/// The host sees the size of a request, so its tokens are padded to a multiple of this.
const PADDING: usize = 16;
const IDS: &str = "input_ids";
const MASK: &str = "attention_mask";
const TYPES: &str = "token_type_ids";
const POSITIONS: &str = "position_ids";

/// What an encoder makes of a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// A vector.
    Embedding,
    /// A score for each class. A cross-encoder has one class, and takes a query with each text.
    Classification,
    /// A score for each class and each token.
    Entities,
}

/// An encoder's tokenizer and recipe.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    recipe: &'a EncoderRecipe,
}

/// The tokens of a text or of a pair, with those that the tokenizer puts around them.
pub struct EncodedText {
    /// The token numbers, without padding.
    pub ids: Vec<u32>,
    pub(crate) types: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EncoderRecipe {
    task: Task,
    /// The name of the output to read.
    output: String,
    /// The vectors to make of the tokens' states, which are joined. Empty if the graph does that.
    pooling: Vec<Pooling>,
    normalizes: bool,
    /// Whether a cross-encoder's score is the sigmoid of its logit.
    pub has_sigmoid: bool,
    /// A longer text is refused.
    max_tokens: Option<usize>,
    /// Before that, a text is cut to this length, if the model's config asks for it.
    truncation: Option<usize>,
    /// Whether a text is trimmed, as sentence-transformers does.
    trims: bool,
    lowercases: bool,
    /// What goes before each text.
    prefix: String,
    pad_token_id: Option<u32>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, recipe: &'a EncoderRecipe) -> Self {
        Self { tokenizer, recipe }
    }

    /// What the model makes of a text.
    pub fn task(self) -> Task {
        self.recipe.task
    }

    /// Tokenizes a text, after a `query` if there is one. Special tokens in either stay text.
    pub fn encode(self, query: Option<&str>, text: &str) -> Result<EncodedText, Error> {
        self.checked(self.tokenize(query, text, self.recipe.truncation)?)
    }

    /// The most tokens that the model sees of a text, and their only number if `ports` fix that.
    pub(crate) fn lengths(self, ports: &[Port]) -> (usize, Option<usize>) {
        let limits = [self.recipe.max_tokens, self.recipe.truncation, fixed_len(ports, 1)];
        (limits.into_iter().flatten().min().unwrap_or(usize::MAX), fixed_len(ports, 1))
    }

    pub(crate) fn pad_token(self) -> u32 {
        self.recipe.pad_token_id.unwrap_or(0)
    }

    /// Like [`Self::encode`], but for any length. The result is cut to `limit` tokens.
    pub(crate) fn tokenize(
        self,
        query: Option<&str>,
        text: &str,
        limit: Option<usize>,
    ) -> Result<EncodedText, Error> {
        let processor = self.tokenizer.inner.get_post_processor();
        let template = if query.is_some() { processor.pair() } else { processor.single() };
        let mut first = self.tokens(query.unwrap_or(text))?;
        let mut second = query.map_or(Ok(Vec::new()), |_| self.tokens(text))?;
        if let Some(room) = limit.map(|it| it.saturating_sub(template.n_special())) {
            // The longer of the two is cut first.
            let half = if first.len() > second.len() { room.div_ceil(2) } else { room / 2 };
            first.truncate(half.max(room.saturating_sub(second.len())));
            second.truncate(room - first.len());
        }
        let added = |run: &[(tokenizers::Token, u8)]| {
            Vec::from_iter(run.iter().map(|(token, kind)| (token.id(), *kind)))
        };
        let typed = |ids: Vec<u32>, kind: u8| Vec::from_iter(ids.into_iter().map(|id| (id, kind)));
        let parts = [
            added(&template.prefix),
            typed(first, template.a_type_id),
            added(&template.infix),
            typed(second, template.b_type_id.unwrap_or(0)),
            added(&template.suffix),
        ];
        let (ids, types) = parts.into_iter().flatten().unzip();
        Ok(EncodedText { ids, types })
    }

    /// Takes token numbers as they are.
    pub fn from_ids(self, ids: Vec<u32>) -> Result<EncodedText, Error> {
        self.checked(EncodedText { types: vec![0; ids.len()], ids })
    }

    /// Makes a tensor for each of the model's inputs. A model without a mask gets no padding, which
    /// would change its result.
    pub fn tensors(self, text: &EncodedText, ports: &[Port]) -> Result<Vec<Tensor>, Error> {
        let fixed = |axis| fixed_len(ports, axis);
        let (len, has_mask) = (text.ids.len(), ports.iter().any(|port| port.name == MASK));
        let padded =
            len.next_multiple_of(PADDING).min(self.recipe.max_tokens.unwrap_or(usize::MAX));
        let padded = fixed(1).unwrap_or(if has_mask { padded } else { len });
        if padded < len || (padded > len && !has_mask) {
            return Err(Error::Text(format!(
                "the text has {len} tokens, but the model takes exactly {padded}; export it with \
                 a dynamic length"
            )));
        }
        let (batch, pad) = (fixed(0).unwrap_or(1), self.pad_token());
        let tensor = |port: &Port| {
            let value = |at: usize| match &port.name[..] {
                IDS => i64::from(text.ids.get(at).copied().unwrap_or(pad)),
                MASK => i64::from(at < len),
                TYPES => i64::from(text.types.get(at).copied().unwrap_or(0)),
                _ => at as i64,
            };
            let values = (0..padded).map(value).cycle();
            Tensor::from_values(port.dtype, vec![batch, padded], values).map_err(Error::Text)
        };
        ports.iter().map(tensor).collect()
    }

    /// Reads the model's outputs for a text: its embedding, its logits, or each token's logits in
    /// turn.
    pub fn read(self, text: &EncodedText, outputs: &[(&str, View)]) -> Result<Vec<f32>, Error> {
        let EncoderRecipe { task, output, pooling, normalizes, .. } = self.recipe;
        let unfit = || Error::Text(format!("the model's output {output:?} does not fit its task"));
        let (_, view) = outputs.iter().find(|(name, _)| name == output).ok_or_else(unfit)?;
        let is_by_token = *task == Task::Entities || !pooling.is_empty();
        let (rows, width) = match *view.shape {
            _ if view.shape.contains(&0) => return Err(unfit()),
            [_] if !is_by_token => (1, 1),
            [_, width] if !is_by_token => (1, width),
            [_, len, width] if is_by_token && len >= text.ids.len() => (text.ids.len(), width),
            _ => return Err(unfit()),
        };
        let mut values = Vec::from_iter(view.values().take(rows * width).map(|x| x.real() as f32));
        if !pooling.is_empty() {
            values = pooling.iter().flat_map(|mode| mode.pool(&values, width)).collect();
        }
        if *normalizes {
            pooling::normalize(&mut values);
        }
        Ok(values)
    }

    /// A cross-encoder's score for a pair, from what [`Self::read`] gave.
    pub fn relevance(self, logits: &[f32]) -> Result<f32, Error> {
        match (self.recipe.task, logits) {
            (Task::Classification, [logit]) if self.recipe.has_sigmoid => {
                Ok((1.0 + (-logit).exp()).recip())
            }
            (Task::Classification, [logit]) => Ok(*logit),
            _ => Err(Error::Text(
                "the model does not rank texts; that takes a cross-encoder with one output".into(),
            )),
        }
    }

    /// Finds the entities in `text`, from its tokens and what [`Self::read`] gave.
    pub fn entities(
        self,
        (text, encoded): (&str, &EncodedText),
        logits: &[f32],
        labels: &Labels,
    ) -> Result<Vec<Entity>, Error> {
        let [before, after] = self.tokenizer.frame().map(|tokens| tokens.len());
        let rows = logits.chunks((logits.len() / encoded.ids.len()).max(1)).skip(before);
        let ids = encoded.ids.get(before..encoded.ids.len().saturating_sub(after));
        entities::find(self.tokenizer, (text, ids.unwrap_or_default()), rows, labels)
            .map_err(Error::Text)
    }

    fn tokens(self, text: &str) -> Result<Vec<u32>, Error> {
        let EncoderRecipe { prefix, trims, lowercases, .. } = self.recipe;
        check_len("text", text.len()).map_err(Error::Text)?;
        let text = format!("{prefix}{text}");
        let text = if *trims { text.trim() } else { &text };
        let text = if *lowercases { &text.to_lowercase() } else { text };
        self.tokenizer.encode_with(text, &[]).map_err(Error::Text)
    }

    fn checked(self, text: EncodedText) -> Result<EncodedText, Error> {
        match (text.ids.len(), self.recipe.max_tokens) {
            (0, _) => Err(Error::Text("the text has no tokens".into())),
            (len, Some(most)) if len > most => Err(Error::Text(format!(
                "the text has {len} tokens, but the model's context holds {most}; split or \
                 shorten it"
            ))),
            _ => Ok(text),
        }
    }
}

fn fixed_len(ports: &[Port], axis: usize) -> Option<usize> {
    ports.iter().find_map(|port| match port.shape.get(axis) {
        Some(&Dim::Fixed(len)) => Some(len),
        _ => None,
    })
}
