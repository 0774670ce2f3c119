//! Receipts together with the tensors or tokens that they cover, as JSON.

use std::sync::Arc;

use cloister_graph::Tensor;
use cloister_protocol::inference::Datatype;
use cloister_protocol::inference::receipt::{self, Claims, TensorDigest, TensorHasher};
use serde::{Deserialize, Serialize};

use super::content::compare;
use crate::Error;

/// All requests of one answer.
#[derive(Serialize, Deserialize)]
pub struct Transcript {
    /// In the order in which they were sent.
    pub receipts: Vec<Arc<Exchange>>,
}

/// One request and its answer.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    /// The server's `COSE_Sign1`.
    #[serde(with = "base64_text")]
    pub receipt: Vec<u8>,
    /// What that has digests of.
    #[serde(flatten)]
    pub content: Content,
}

/// What a server was sent, and what it answered.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Content {
    /// An inference.
    Tensors {
        /// In the model's order.
        inputs: Vec<NamedTensor>,
        /// In the answer's order.
        outputs: Vec<NamedTensor>,
    },
    /// A generation.
    Tokens {
        /// The prompt, after the chat template.
        prompt_token_ids: Vec<u32>,
        /// The settings as JSON. They are text, since the digest is of these exact bytes.
        settings: String,
        /// The answer.
        token_ids: Vec<u32>,
    },
}

/// A tensor with its exact bytes, which JSON's numbers would not keep.
#[derive(Serialize, Deserialize)]
pub struct NamedTensor {
    name: String,
    datatype: Datatype,
    shape: Vec<usize>,
    #[serde(with = "base64_text")]
    base64: Vec<u8>,
}

impl Transcript {
    /// The receipts alone, one after another.
    pub fn to_cose(&self) -> Vec<u8> {
        Vec::from_iter(self.receipts.iter().map(|exchange| &exchange.receipt[..])).concat()
    }

    /// The whole transcript.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only plain fields")
    }
}

impl Content {
    pub(super) fn check(&self, Claims { salt, inputs, outputs, .. }: &Claims) -> Result<(), Error> {
        let digests = |all: &[NamedTensor]| all.iter().map(|it| it.digest(salt)).collect();
        let (given, answered): (Vec<_>, Vec<_>) = match self {
            Self::Tensors { inputs, outputs } => (digests(inputs), digests(outputs)),
            Self::Tokens { prompt_token_ids, settings, token_ids } => (
                receipt::of_prompt(salt, prompt_token_ids, settings).into(),
                vec![receipt::of_answer(salt, token_ids)],
            ),
        };
        compare("input", inputs, &given).and(compare("output", outputs, &answered))
    }
}

impl NamedTensor {
    pub(crate) fn new(name: &str, tensor: &Tensor) -> Self {
        let (datatype, shape) = (Datatype(tensor.dtype()), tensor.shape().into());
        Self { name: name.into(), datatype, shape, base64: tensor.bytes().into() }
    }

    fn digest(&self, salt: &[u8; 32]) -> TensorDigest {
        let mut hasher = TensorHasher::new(salt, &self.name, self.datatype.into(), &self.shape);
        hasher.update(&self.base64);
        hasher.finish()
    }
}

mod base64_text {
    use cloister_protocol::inference::receipt::{from_text, to_text};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&to_text(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        from_text(&String::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("not Base64"))
    }
}
