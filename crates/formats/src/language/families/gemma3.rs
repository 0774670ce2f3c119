//! Gemma 3's text model. It normalises before and after each part of a layer, and most of its
//! layers have a sliding window with RoPE frequencies of their own.

use serde_json::json;

use super::{Family, windows};
use crate::language::Refusal;
use crate::language::decoder::{Attention, Built, Decoder};
use crate::language::rope::Rope;

pub(super) const FAMILY: Family = Family {
    name: "Gemma 3",
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    gguf: "gemma3",
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
            "max_position_embeddings": 131_072, "tie_word_embeddings": true, "rope_theta": 1e6,
            "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 6,
        })
    },
    norm_offset: 1.0,
    build,
};

fn build(decoder: &mut Decoder) -> Result<(), Refusal> {
    let (config, head_dim) = (decoder.config, decoder.sizes.head_dim);
    let x = decoder.embed()?;
    let x = decoder.graph.times(&x, (decoder.sizes.hidden as f32).sqrt());

    let global = Rope::of_layers(config, "full_attention", ("rope_theta", true), head_dim)?;
    let local =
        Rope::of_layers(config, "sliding_attention", ("rope_local_base_freq", false), head_dim)?;
    let rotations = [decoder.rotation(global)?, decoder.rotation(local)?];
    let period = config.count("sliding_window_pattern", usize::MAX)?.unwrap_or(6);
    let window = config.count("sliding_window", usize::MAX)?;
    let windows = windows(config, decoder.sizes.layers, window, |layer| (layer + 1) % period != 0)?;
    let attention = Attention {
        scale: Some(config.required_positive("query_pre_attn_scalar")?.sqrt().recip()),
        biases: [config.is_set("attention_bias")?; 2],
        normalises_heads: true,
        ..Attention::new(&rotations[0])
    };
    decoder.stack(x, |decoder, index, x| {
        let (window, rotation) =
            (windows[index], &rotations[usize::from(windows[index].is_some())]);
        layer(decoder, x, Attention { window, rotation, ..attention })
    })
}

fn layer(decoder: &mut Decoder, x: &str, attention: Attention) -> Built {
    let y = decoder.norm(x, ["input_layernorm", "attn_norm"])?;
    let y = decoder.attention(&y, attention)?;
    let y = decoder.norm(&y, ["post_attention_layernorm", "post_attention_norm"])?;
    let x = decoder.add(x, &y);
    let y = decoder.norm(&x, ["pre_feedforward_layernorm", "ffn_norm"])?;
    let y = decoder.feed_forward(&y, "hidden_activation", false)?;
    let y = decoder.norm(&y, ["post_feedforward_layernorm", "post_ffw_norm"])?;
    Ok(decoder.add(&x, &y))
}
