//! Llama, whose layers most other families share.

use serde_json::json;

use super::Family;
use crate::language::Refusal;
use crate::language::decoder::{Attention, Built, Decoder, Dialect};
use crate::language::rope::Rope;

pub(super) const FAMILY: Family = Family {
    name: "Llama",
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf: "llama",
    defaults: || {
        json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        })
    },
    norm_offset: 0.0,
    build,
};

fn build(decoder: &mut Decoder) -> Result<(), Refusal> {
    let (config, x) = (decoder.config, decoder.embed()?);
    let rotation = decoder.rotation(Rope::of(config, decoder.sizes.head_dim)?)?;
    let attention = Attention {
        biases: [config.is_set("attention_bias")?; 2],
        // The converter to GGUF reorders the rows of this family's queries and keys.
        interleaved: decoder.dialect == Dialect::Gguf,
        ..Attention::new(&rotation)
    };
    let mlp_bias = config.is_set("mlp_bias")?;
    decoder.stack(x, |decoder, _, x| layer(decoder, x, attention, mlp_bias))
}

pub(super) fn layer(decoder: &mut Decoder, x: &str, attention: Attention, mlp_bias: bool) -> Built {
    let y = decoder.norm(x, ["input_layernorm", "attn_norm"])?;
    let y = decoder.attention(&y, attention)?;
    let x = decoder.add(x, &y);
    let y = decoder.norm(&x, ["post_attention_layernorm", "ffn_norm"])?;
    let y = decoder.feed_forward(&y, "hidden_act", mlp_bias)?;
    Ok(decoder.add(&x, &y))
}
