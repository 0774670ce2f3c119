//! Mistral: Llama with a sliding window.

use serde_json::json;

use super::{Family, llama, windows};
use crate::language::Refusal;
use crate::language::decoder::{Attention, Decoder, Dialect};
use crate::language::rope::Rope;

pub(super) const FAMILY: Family = Family {
    name: "Mistral",
    model_type: "mistral",
    class: "MistralForCausalLM",
    gguf: "llama",
    defaults: || {
        json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "hidden_act": "silu", "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6,
            "rope_theta": 1e4, "sliding_window": 4096,
        })
    },
    norm_offset: 0.0,
    build,
};

fn build(decoder: &mut Decoder) -> Result<(), Refusal> {
    let (config, x) = (decoder.config, decoder.embed()?);
    let rotation = decoder.rotation(Rope::of(config, decoder.sizes.head_dim)?)?;
    let window = config.count("sliding_window", usize::MAX)?;
    let windows = windows(config, decoder.sizes.layers, window, |_| true)?;
    let interleaved = decoder.dialect == Dialect::Gguf;
    decoder.stack(x, |decoder, index, x| {
        let attention =
            Attention { window: windows[index], interleaved, ..Attention::new(&rotation) };
        llama::layer(decoder, x, attention, false)
    })
}
