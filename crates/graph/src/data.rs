//! The description that a sealed data set stores, as CBOR. `docs/formats.md` specifies it.

use serde::{Deserialize, Serialize};

use crate::{DType, FittedTable, Labels, checked_len};

/// Version 2 adds the type `uint16`, version 3 `table`, and version 4 `text`.
const VERSION: u32 = 4;
/// The limit for one example together with its target.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// The description of a sealed data set. Its one section holds a record for each example.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataSet {
    /// The number of examples.
    pub count: u64,
    /// `uint8` or `uint16` for pixels, `int32` for text, and otherwise `float32`.
    pub dtype: DType,
    /// The shape of one example.
    pub shape: Vec<usize>,
    /// Multiplies each value, in place of the model's own scale for pixels.
    pub scale: Option<f64>,
    /// What each example is labelled with.
    pub target: Target,
    /// The classes' names, if they have any.
    pub labels: Labels,
    /// The names of an example's values, if a table's header gave them.
    pub columns: Vec<String>,
    /// If it is a table: the encoding of its columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<FittedTable>,
    /// If it is text: how that was tokenized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<TextSet>,
}

/// What a data set of text adds to its description. An example has the shape `[2, length]`: token
/// IDs, padded on the right, and then a flag for each.
///
/// With [`Target::NextToken`], flag `t` is 1 if the loss counts the prediction of token `t`, and
/// otherwise 0. With any other target it is 0 for padding, 1 for a token of type 0, and
/// [`Self::SECOND_TEXT`] for one of type 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextSet {
    /// The SHA-256, in hex, of the model's attachment `tokenizer.json`.
    pub tokenizer: String,
    /// The ID with which examples are padded, if it is not 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pad_token: Option<u32>,
}

impl TextSet {
    /// The flag of a token that is attended to and has type 1, as the second text of a pair has.
    pub const SECOND_TEXT: i32 = 2;
}

/// What a model learns to predict for an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// One of this many classes. Its index is stored as a `float32`.
    Class(usize),
    /// This many regression targets of `float32`.
    Values(usize),
    /// Each token of a text, from those before it. Nothing is stored.
    NextToken,
}

/// The hyperparameters that a model's own file suggests for training it.
pub struct Recipe {
    /// The optimizer that the learning rate, the momentum and the decay are meant for.
    pub optimizer: &'static str,
    /// The number of optimizer steps.
    pub steps: Option<u64>,
    /// The examples in each step.
    pub batch: Option<usize>,
    /// The base learning rate.
    pub rate: Option<f64>,
    /// SGD's momentum, or AdamW's first beta.
    pub momentum: Option<f64>,
    /// The weight decay.
    pub decay: Option<f64>,
    /// The number of steps over which the learning rate ramps up.
    pub warmup: Option<u64>,
    /// The learning rate schedule as `--schedule` takes it, or the name of an unsupported policy.
    pub schedule: Result<String, String>,
}

impl Recipe {
    /// The usual settings for fine-tuning a transformer on text.
    pub fn for_text() -> Self {
        Self {
            optimizer: "adamw",
            steps: None,
            batch: Some(8),
            rate: Some(2e-5),
            momentum: None,
            decay: None,
            warmup: None,
            schedule: Ok("constant".into()),
        }
    }
}

/// The output of SplitMix64 at position `counter`. All randomness in training comes from it, so the
/// seed and the step number are the whole random state. It is not cryptographic.
#[inline(always)]
pub fn splitmix64(seed: u64, counter: u64) -> u64 {
    let mut bits = seed.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl Target {
    /// The most classes or regression targets that a data set may have.
    pub const MAX_CLASSES: usize = 1 << 20;

    /// How many values of `float32` each record stores for its target.
    pub fn stored_values(self) -> usize {
        match self {
            Self::Class(_) => 1,
            Self::Values(count) => count,
            Self::NextToken => 0,
        }
    }

    /// The number of classes or regression targets. For tokens, the model's vocabulary decides.
    pub fn outputs(self) -> Option<usize> {
        match self {
            Self::Class(count) | Self::Values(count) => Some(count),
            Self::NextToken => None,
        }
    }
}

impl DataSet {
    /// Serializes the description, in the oldest version that can hold it.
    pub fn encode(&self) -> Vec<u8> {
        let version = match self {
            Self { text: Some(_), .. } => VERSION,
            Self { table: Some(_), .. } => 3,
            Self { dtype: DType::Uint16, .. } => 2,
            _ => 1,
        };
        let mut bytes = version.to_le_bytes().to_vec();
        ciborium::into_writer(self, &mut bytes).expect("writing to memory succeeds");
        bytes
    }

    /// Parses and validates what [`encode`](Self::encode) wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let unreadable = "its description cannot be read";
        let (version, cbor) = bytes.split_first_chunk().ok_or(unreadable)?;
        match u32::from_le_bytes(*version) {
            1..=VERSION => {}
            newer => return Err(format!("it is in format {newer}; upgrade Cloister")),
        }
        let set: Self = ciborium::from_reader(cbor).map_err(|_| unreadable)?;
        set.validate().map(|()| set)
    }

    /// Checks that the data set is not empty, and that its type and sizes are within the limits.
    pub fn validate(&self) -> Result<(), String> {
        let outputs = self.target.outputs();
        let types: &[DType] = match self.text {
            Some(_) => &[DType::Int32],
            None => &[DType::Uint8, DType::Uint16, DType::Float32],
        };
        let has_tokens =
            matches!(self.shape[..], [2, _]) && self.scale.is_none() && self.table.is_none();
        if self.count == 0 || checked_len(&self.shape)? == 0 || outputs == Some(0) {
            Err("it has no examples, or they are empty".into())
        } else if outputs > Some(Target::MAX_CLASSES) {
            Err(format!("it has over {} classes or targets", Target::MAX_CLASSES))
        } else if !types.contains(&self.dtype) {
            Err(format!("its type is {}", self.dtype))
        } else if self.text.is_some() && !has_tokens {
            Err("it is text, but its examples are not tokens and their flags".into())
        } else if self.text.is_none() && self.target == Target::NextToken {
            Err("its target is the next token, but it is not text".into())
        } else if self.record_bytes() > MAX_RECORD_BYTES {
            Err(format!("one example takes over {} MiB", MAX_RECORD_BYTES >> 20))
        } else if self.scale.is_some_and(|scale| !(scale as f32).is_normal()) {
            Err("its scale must be a finite number other than zero".into())
        } else if self
            .table
            .as_ref()
            .is_some_and(|table| self.has_pixels() || self.shape != [table.columns.len()])
        {
            Err("its columns do not describe its examples".into())
        } else {
            Ok(())
        }
    }

    /// Whether its values are integer pixel intensities.
    pub fn has_pixels(&self) -> bool {
        matches!(self.dtype, DType::Uint8 | DType::Uint16)
    }

    /// The size of one record: the target, and then the example.
    pub fn record_bytes(&self) -> usize {
        4 * self.target.stored_values() + self.shape.iter().product::<usize>() * self.dtype.size()
    }
}
