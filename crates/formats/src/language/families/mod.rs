//! The families of language models. A new one is a file here, and a line in [`FAMILIES`].

mod gemma3;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use serde_json::Value;

use super::decoder::Decoder;
use super::{Config, Refusal};

pub(super) const FAMILIES: [&Family; 5] =
    [&llama::FAMILY, &mistral::FAMILY, &qwen2::FAMILY, &qwen3::FAMILY, &gemma3::FAMILY];

pub(super) struct Family {
    /// The name in messages.
    pub name: &'static str,
    /// `model_type` in config.json.
    pub model_type: &'static str,
    /// The class in `transformers` that generates text.
    pub class: &'static str,
    /// `general.architecture` in GGUF.
    pub gguf: &'static str,
    /// What `transformers` assumes for the settings that a config leaves out.
    pub defaults: fn() -> Value,
    /// What `transformers` adds to the weights of every normalisation. The converter to GGUF has
    /// added it already.
    pub norm_offset: f32,
    pub build: fn(&mut Decoder) -> Result<(), Refusal>,
}

/// The families' names, for a message.
pub(super) fn names() -> String {
    FAMILIES.map(|family| family.name).join(", ")
}

/// The sliding window of each layer that has one. Without `layer_types`, `slides` says which do.
fn windows(
    config: &Config,
    layers: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>, String> {
    let Some(types) = config.texts("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
    };
    if types.len() != layers {
        return Err(format!("its layer_types name {} layers, not {layers}", types.len()));
    }
    let of_layer = |name| match name {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => {
            Err("its layer_types ask for a sliding_window that is not set".into())
        }
        _ => Err(config.unsupported("layer_types")),
    };
    types.into_iter().map(of_layer).collect()
}
