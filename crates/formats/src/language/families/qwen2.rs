//! Qwen2 and Qwen2.5: Llama with biases in attention, and a sliding window in the later layers.

use serde_json::{Value, json};

use super::{Family, llama, windows};
use crate::language::Refusal;
use crate::language::decoder::{Attention, Decoder};
use crate::language::rope::Rope;

pub(super) const FAMILY: Family = Family {
    name: "Qwen2",
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf: "qwen2",
    defaults,
    norm_offset: 0.0,
    build: |decoder| build(decoder, [true, false], false),
};

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "rope_theta": 1e4, "sliding_window": 4096, "max_window_layers": 28,
    })
}

pub(super) fn build(
    decoder: &mut Decoder,
    biases: [bool; 2],
    normalises_heads: bool,
) -> Result<(), Refusal> {
    let (config, x) = (decoder.config, decoder.embed()?);
    let rotation = decoder.rotation(Rope::of(config, decoder.sizes.head_dim)?)?;
    let window = match config.is_set("use_sliding_window")? {
        true => config.count("sliding_window", usize::MAX)?,
        false => None,
    };
    let first = config.whole("max_window_layers", usize::MAX)?.unwrap_or(0);
    let windows = windows(config, decoder.sizes.layers, window, |layer| layer >= first)?;
    let attention = Attention { biases, normalises_heads, ..Attention::new(&rotation) };
    decoder.stack(x, |decoder, index, x| {
        llama::layer(decoder, x, Attention { window: windows[index], ..attention }, false)
    })
}
