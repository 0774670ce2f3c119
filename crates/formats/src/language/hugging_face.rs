//! A language model's folder, as `save_pretrained` writes it.

use std::path::Path;

use serde_json::{Value, json};

use super::decoder::Dialect;
use super::families::{self, FAMILIES, Family};
use super::safetensors::{self, INDEX, SINGLE, Shards};
use super::tensor::{TensorInfo, Tensors, about};
use super::{Checkpoint, Config, LanguageOptions, Refusal, Skeleton, generation};
use crate::ModelSource;
use crate::folder::{has, read_files};

/// The files that `unseal` gives back beside the weights.
pub(super) const KEPT: [&str; 12] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    INDEX,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];
/// The model type and the class of Gemma 3 with its vision encoder, and its text model's type.
const MULTIMODAL: [&str; 3] = ["gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"];

/// Whether `config` describes a model of a supported family that generates text.
pub(crate) fn is_supported(config: &Config) -> bool {
    family(config).is_some()
}

/// Whether `folder` has weights in safetensors.
pub(crate) fn has_weights(folder: &Path) -> bool {
    has(folder, SINGLE) || has(folder, INDEX)
}

/// Says why a model is not [supported](is_supported).
pub(crate) fn why_not(config: &Config) -> String {
    let named = |key| config.get(key).map(|_| config.quote(key));
    let found = Vec::from_iter(["model_type", "architectures"].into_iter().filter_map(named));
    let found = if found.is_empty() { config.missing("model_type") } else { found.join(" and ") };
    format!(
        "{found}, and Cloister reads only text generators of the families {}",
        families::names()
    )
}

/// Reads a model that [is supported](is_supported), with those of `text_files` that exist.
pub(crate) fn read(
    folder: &Path,
    outer: &Config,
    options: LanguageOptions,
    text_files: &[&str],
) -> Result<ModelSource, Refusal> {
    let family = family(outer).ok_or_else(|| why_not(outer))?;
    let is_multimodal = outer.text("model_type")? == Some(MULTIMODAL[0]);
    let config = match is_multimodal {
        true => outer.nested("text_config")?.ok_or_else(|| outer.missing("text_config"))?,
        false => outer.clone(),
    };
    [outer, &config].into_iter().try_for_each(check_settings)?;
    if has(folder, "adapter_config.json") {
        return Err(
            "it has an adapter; merge that into the model with PEFT's merge_and_unload".into()
        );
    }
    let defaults = Config::read(folder, "generation_config.json")?;
    let defaults = defaults.as_ref().unwrap_or(outer);
    let eos_tokens = [defaults, outer, &config].map(generation::eos_tokens);
    let eos_tokens = eos_tokens.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    let sampling = generation::of_hugging_face(defaults)?;

    let Shards { files, mut tensors } = safetensors::read(folder)?;
    let mut side_files = read_files(folder, text_files.iter().chain(&KEPT))?;
    let paths = files.keys().chain(side_files.keys()).map(|name| folder.join(name)).collect();
    if is_multimodal {
        tensors = text_model(tensors)?;
        let mut alone = json!(config.entries);
        alone["model_type"] = family.model_type.into();
        alone["architectures"] = json!([family.class]);
        alone["eos_token_id"] = outer.get("eos_token_id").map_or(json!(eos_tokens), Value::clone);
        side_files.insert("config.json".into(), format!("{alone:#}\n").into_bytes());
    }
    if is_multimodal || files.contains_key(SINGLE) {
        side_files.remove(INDEX);
    }
    let dialect = Dialect::HuggingFace;
    let checkpoint =
        Checkpoint { family, config, tensors: &tensors, dialect, sampling, eos_tokens };
    let (imported, constants) = checkpoint.import(options)?;

    let mut skeleton = Skeleton::folder();
    if is_multimodal {
        let infos = tensors.iter().map(|(name, it)| TensorInfo {
            name: name.clone(),
            shape: it.shape.clone(),
            format: it.format,
        });
        skeleton.add_new_file(
            SINGLE,
            &safetensors::header(&Vec::from_iter(infos)),
            &tensors,
            &constants,
        )?;
    } else {
        for (name, file) in &files {
            skeleton.add_file(name, file, &tensors, &constants)?;
        }
    }
    Ok(ModelSource { imported, files: side_files, paths, skeleton: Some(skeleton) })
}

fn family(config: &Config) -> Option<&'static Family> {
    let (model_type, class) = match config.text("model_type").ok()?? {
        own if own == MULTIMODAL[0] => (MULTIMODAL[2], Some(MULTIMODAL[1])),
        own => (own, None),
    };
    let family = FAMILIES.into_iter().find(|family| family.model_type == model_type)?;
    let classes = config.texts("architectures").ok()?.unwrap_or_default();
    let generates = |own: &&str| own.eq_ignore_ascii_case(class.unwrap_or(family.class));
    (classes.is_empty() || classes.iter().any(generates)).then_some(family)
}

/// Refuses the settings that change the logits and that no family implements. `transformers`
/// ignores a key that it does not know.
fn check_settings(config: &Config) -> Result<(), String> {
    if config.get("quantization_config").is_some() {
        let advice = "seal the unquantized model with --quantize, or its GGUF file";
        return Err(format!("{}; {advice}", config.unsupported("quantization_config")));
    }
    if config.nested("auto_map")?.is_some_and(|code| code.get("AutoModelForCausalLM").is_some()) {
        let advice = "if the model does not need its own code, remove that setting";
        return Err(format!("{}; {advice}", config.unsupported("auto_map")));
    }
    config.only("attn_logit_softcapping", Value::Null)?;
    config.only("final_logit_softcapping", Value::Null)?;
    config.only("dual_chunk_attention_config", Value::Null)?;
    config.only("is_causal", true)?;
    config.only("partial_rotary_factor", 1)?;
    config.only("rope_interleaved", false)?;
    config.only("use_bidirectional_attention", false)
}

/// Drops the vision encoder, and gives the other tensors the names that they have without one.
fn text_model(tensors: Tensors) -> Result<Tensors, String> {
    let mut kept = Tensors::new();
    for (name, tensor) in tensors {
        let inner = name.strip_prefix("model.").unwrap_or(&name);
        if inner.starts_with("vision_tower.") || inner.starts_with("multi_modal_projector.") {
            continue;
        }
        let own = name.replacen("language_model.", "", 1);
        if kept.insert(own, tensor).is_some() {
            return Err(about(&name, "it is there under two names; save the model again"));
        }
    }
    Ok(kept)
}
