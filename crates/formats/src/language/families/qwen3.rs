//! Qwen3: Qwen2 with normalised queries and keys, and usually without biases.

use super::{Family, qwen2};

pub(super) const FAMILY: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf: "qwen3",
    defaults: || {
        let mut defaults = qwen2::defaults();
        defaults["head_dim"] = 128.into();
        defaults
    },
    norm_offset: 0.0,
    build: |decoder| {
        let has_bias = decoder.config.is_set("attention_bias")?;
        qwen2::build(decoder, [has_bias; 2], true)
    },
};
