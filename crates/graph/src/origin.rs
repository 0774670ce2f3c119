//! Which model a sealed file holds. Whoever seals the file states this, and no enclave can check it.

use serde::{Deserialize, Serialize};

/// The most bytes in a run's settings.
const MAX_SETTINGS_BYTES: usize = 64 << 10;

/// What a model was made from. All digests are SHA-256, in hex.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// The digest of the files that were sealed, or of a trained model's weights. It stays the same
    /// under any key or cipher.
    pub identity: String,
    /// The format to which sealing has quantized the weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantized: Option<String>,
    /// Present if Cloister has trained the model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub training: Option<TrainingOrigin>,
}

/// The run that has trained a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainingOrigin {
    /// The ID of an attested run. A local one has none.
    pub run: Option<String>,
    /// The identity of the starting model, if that had one.
    pub start: Option<String>,
    /// The digests of the sealed training set and, if there was one, the validation set.
    pub data: Vec<String>,
    /// The hyperparameters, as JSON.
    pub settings: String,
}

impl Origin {
    /// A model that is sealed as it is.
    pub fn new(identity: String) -> Self {
        Self { identity, quantized: None, training: None }
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let training = self.training.iter();
        let digests = training.clone().flat_map(|it| it.start.iter().chain(&it.data));
        let is_valid = digests.chain([&self.identity]).all(|digest| is_hex(digest, 32))
            && self.quantized.as_ref().is_none_or(|name| name.len() <= 16)
            && training.into_iter().all(|TrainingOrigin { run, data, settings, .. }| {
                run.iter().all(|run| is_hex(run, 12))
                    && data.len() <= 2
                    && settings.len() <= MAX_SETTINGS_BYTES
            });
        is_valid.then_some(()).ok_or_else(|| "its identity is malformed".into())
    }
}

fn is_hex(text: &str, bytes: usize) -> bool {
    text.len() == 2 * bytes && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
