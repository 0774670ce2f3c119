//! A language model in a GGUF file, whose metadata is translated to Hugging Face's settings.

mod header;
mod tokenizer;

use std::path::Path;

use serde_json::{Value, json};

pub(super) use self::header::Header;
use self::tokenizer::Tokenizer;
use super::decoder::{Dialect, MAX_LAYERS, MAX_WIDTH};
use super::families::{self, FAMILIES};
use super::tensor::{Tensors, about};
use super::{Checkpoint, Config, LanguageOptions, Refusal, Skeleton, generation};
use crate::ModelSource;
use crate::imported::SourceFile;

const WINDOW: &str = "attention.sliding_window";
const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
/// The keys under the architecture's name that are read here, or that change nothing.
const KEYS: &[&str] = &[
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.value_length",
    "attn_logit_softcapping",
    "block_count",
    "context_length",
    "embedding_length",
    "expert_count",
    "expert_used_count",
    "feed_forward_length",
    "final_logit_softcapping",
    "pooling_type",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "use_parallel_residual",
    "vocab_size",
];

pub(crate) fn read(path: &Path, options: LanguageOptions) -> Result<ModelSource, Refusal> {
    let file = SourceFile::open(path)?;
    let header = Header::read(&file)?;
    let (metadata, key) = (&header.metadata, "general.architecture");
    if let Some(count @ 2..) = metadata.whole("split.count", usize::MAX)? {
        let advice = "join them with `llama-gguf-split --merge FIRST.gguf WHOLE.gguf`";
        return Err(format!("it is one of {count} parts of a split GGUF file; {advice}").into());
    }
    metadata.only("general.type", "model")?;
    let architecture = metadata.text(key)?.ok_or_else(|| metadata.missing(key))?;
    let own = header.section(architecture);
    // Mistral is stored as a Llama.
    let is_mistral = architecture == "llama" && own.whole(WINDOW, usize::MAX)?.unwrap_or(0) > 0;
    let mut found = FAMILIES.into_iter().filter(|family| family.gguf == architecture);
    let family = found.find(|family| !is_mistral || family.model_type == "mistral");
    let family = family.ok_or_else(|| {
        format!("{}; it reads the families {}", metadata.unsupported(key), families::names())
    })?;
    check_keys(&own, architecture)?;

    let tensors = header.tensors(&file)?;
    let mut settings = settings(&own, &tensors)?;
    if architecture == "gemma3" {
        add_gemma3(&header, &own, &mut settings)?;
    }
    let config = Config::new(settings.as_object().cloned().unwrap_or_default(), "its ");
    let tokenizer = Tokenizer::read(&header, config.required("vocab_size", usize::MAX)?)?;
    let (imported, constants) = Checkpoint {
        family,
        config,
        tensors: &tensors,
        dialect: Dialect::Gguf,
        sampling: generation::of_gguf(&header.section("general.sampling"))?,
        eos_tokens: tokenizer.eos_tokens.clone(),
    }
    .import(options)?;
    let mut skeleton = Skeleton::gguf();
    skeleton.add_file("model.gguf", &file, &tensors, &constants)?;
    Ok(ModelSource {
        imported,
        files: tokenizer.files()?,
        paths: Vec::new(),
        skeleton: Some(skeleton),
    })
}

fn check_keys(own: &Config, architecture: &str) -> Result<(), String> {
    for key in
        ["expert_count", "expert_used_count", "attn_logit_softcapping", "final_logit_softcapping"]
    {
        own.only(key, 0)?;
    }
    own.only("pooling_type", 0)
        .map_err(|problem| problem + "; export an embedding model to ONNX")?;
    own.only("attention.causal", true)?;
    own.only("rope.scaling.attn_factor", 1)?;
    own.only("rope.scaling.yarn_ext_factor", 1)?;
    let more: &[&str] = match architecture {
        "llama" => &[WINDOW],
        "gemma3" => &[WINDOW, WINDOW_PATTERN, "rope.freq_base_swa"],
        _ => &[],
    };
    own.only_keys(&[KEYS, more].concat())
}

/// The model's config.json. It leaves no size to a family's defaults.
fn settings(own: &Config, tensors: &Tensors) -> Result<Value, String> {
    let table = "token_embd.weight";
    let vocabulary = tensors.get(table).and_then(|table| table.shape.first());
    let hidden = own.required("embedding_length", MAX_WIDTH)?;
    let heads = own.required("attention.head_count", MAX_WIDTH)?;
    let head_dim = own.count("attention.key_length", MAX_WIDTH)?.unwrap_or(hidden / heads);
    own.only("attention.value_length", head_dim)?;
    own.only("rope.dimension_count", head_dim)?;
    Ok(json!({
        "vocab_size": vocabulary.ok_or_else(|| about(table, "it is missing"))?,
        "hidden_size": hidden,
        "intermediate_size": own.required("feed_forward_length", MAX_WIDTH)?,
        "num_hidden_layers": own.required("block_count", MAX_LAYERS)?,
        "num_attention_heads": heads,
        "num_key_value_heads": own.count("attention.head_count_kv", MAX_WIDTH)?,
        "head_dim": head_dim,
        "max_position_embeddings": own.required("context_length", usize::MAX)?,
        "rms_norm_eps": own.required_positive("attention.layer_norm_rms_epsilon")?,
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
        "sliding_window": own.whole(WINDOW, usize::MAX)?.filter(|&window| window > 0),
        "rope_theta": own.positive("rope.freq_base")?.unwrap_or(1e4),
        "rope_scaling": rope_scaling(own)?,
    }))
}

fn rope_scaling(own: &Config) -> Result<Value, String> {
    let factor = own.number("rope.scaling.factor")?.or(own.number("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    Ok(match own.text("rope.scaling.type")? {
        Some("none") => Value::Null,
        None | Some("linear") => json!({"rope_type": "linear", "factor": factor}),
        Some("yarn") => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings":
                own.whole("rope.scaling.original_context_length", usize::MAX)?.filter(|&len| len > 0),
            "attention_factor": own.positive("rope.scaling.yarn_attn_factor")?,
            "beta_fast": own.positive("rope.scaling.yarn_beta_fast")?,
            "beta_slow": own.positive("rope.scaling.yarn_beta_slow")?,
            "truncate": own.flag("rope.scaling.yarn_truncate")?,
        }),
        Some(_) => return Err(own.unsupported("rope.scaling.type")),
    })
}

fn add_gemma3(header: &Header, own: &Config, settings: &mut Value) -> Result<(), String> {
    let layers = own.required("block_count", MAX_LAYERS)?;
    // No key has the scale of the scores. Only the model of 27B, with its 62 layers, has its own.
    let per_head = own.required("embedding_length", MAX_WIDTH)?
        / own.required("attention.head_count", MAX_WIDTH)?;
    settings["query_pre_attn_scalar"] =
        if layers == 62 { per_head.into() } else { settings["head_dim"].clone() };
    settings["rope_local_base_freq"] = own.positive("rope.freq_base_swa")?.unwrap_or(1e4).into();
    match header.numbers(&format!("gemma3.{WINDOW_PATTERN}"), layers)? {
        Some(slides) => {
            let name = |slides| if slides == 0.0 { "full_attention" } else { "sliding_attention" };
            settings["layer_types"] = slides.into_iter().map(name).collect();
        }
        None => settings["sliding_window_pattern"] = own.count(WINDOW_PATTERN, usize::MAX)?.into(),
    }
    Ok(())
}
