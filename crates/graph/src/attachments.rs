//! Files that are sealed with a model, such as its tokenizer.

use serde::{Deserialize, Serialize};

use crate::{Data, Model};

/// A file in a section of its own, after the weights. It is read only when it is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attachment {
    /// A name that is unique within the model.
    pub name: String,
    /// The size in bytes.
    pub len: u64,
}

impl Attachment {
    /// The tokenizer, in Hugging Face's format.
    pub const TOKENIZER: &str = "tokenizer.json";
    /// The rest of what a client needs for text: the chat template and special tokens, or an
    /// encoder's pooling and task.
    pub const TEXT_RECIPE: &str = "text.json";
    /// A language model's [`Vocabulary`](crate::Vocabulary).
    pub const VOCABULARY: &str = "vocabulary";
    /// The file that a model was sealed from, if `unseal` cannot restore it from the graph.
    pub const ONNX_SOURCE: &str = "source.onnx";
    /// The model's last nodes, if their shapes depend on values: a description in the form of
    /// [`Model::encode`], which a client [evaluates](Model::evaluate) on the server's outputs.
    pub const TAIL: &str = "tail";
    /// An [`Adapter`](crate::Adapter), if the model was trained with LoRA.
    pub const ADAPTER: &str = "adapter.json";
    /// That adapter's weights.
    pub const ADAPTER_WEIGHTS: &str = "adapter";
    /// The limit of [`Self::len`] for the files that are read into memory: all but the source.
    pub const MAX_BYTES: u64 = 256 << 20;

    /// Whether the model's callers may fetch it. All other files are the owner's alone.
    pub fn is_for_clients(&self) -> bool {
        [Self::TOKENIZER, Self::TEXT_RECIPE, Self::TAIL].contains(&&self.name[..])
    }
}

impl Model {
    /// Whether its outputs are only the inputs of a [tail](Attachment::TAIL).
    pub fn has_tail(&self) -> bool {
        self.attachment(Attachment::TAIL).is_some()
    }

    /// Finds a file by its name, and returns the index of its section too.
    pub fn attachment(&self, name: &str) -> Option<(usize, &Attachment)> {
        let weights = self.constants.iter().filter(|it| matches!(it.data, Data::Section { .. }));
        (weights.count()..).zip(&self.attachments).find(|(_, file)| file.name == name)
    }
}
