//! A model's folder: a language model, or an ONNX file with its tokenizer and settings beside it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::language::{Config, Refusal, hugging_face};
use crate::{Error, LanguageOptions, ModelSource, Weights};

/// The limit for a tokenizer or another file beside the weights.
const MAX_FILE_BYTES: usize = 64 << 20;
/// Where Optimum and sentence-transformers put the ONNX file, in order of preference.
const ONNX_FILES: [&str; 2] = ["model.onnx", "onnx/model.onnx"];

/// Reads the model in `folder`. `weights` may name one of several ONNX files.
pub(crate) fn read(
    folder: &Path,
    weights: Weights,
    options: LanguageOptions,
    text_files: &[&str],
) -> Result<ModelSource, Refusal> {
    let config = Config::read(folder, "config.json")?;
    let onnx = match (weights, &config) {
        (Weights::At(file), _) if folder.join(file).is_file() => folder.join(file),
        (Weights::At(file), _) => file.to_owned(),
        (_, Some(config)) if is_language_model(folder, config) => {
            return hugging_face::read(folder, config, options, text_files);
        }
        _ => find_onnx(folder)?.ok_or_else(|| why_not(folder, config.as_ref()))?,
    };
    let imported = crate::read_model(&onnx, Weights::Beside)?;
    let files = read_files(folder, text_files)?;
    let paths = files.keys().map(|name| folder.join(name)).chain([onnx]).collect();
    Ok(ModelSource { imported, files, paths, skeleton: None })
}

/// Whether the folder has a language model that can be sealed as it is. With `modules.json`, it is
/// meant to give embeddings.
pub(crate) fn is_language_model(folder: &Path, config: &Config) -> bool {
    hugging_face::is_supported(config)
        && hugging_face::has_weights(folder)
        && !has(folder, "modules.json")
}

/// Whether `folder` has an entry `name`. A broken link counts, so that reading it names the cause.
pub(crate) fn has(folder: &Path, name: &str) -> bool {
    folder.join(name).symlink_metadata().is_ok()
}

/// Reads a file of up to `limit` bytes, if it exists.
pub(crate) fn read_file(folder: &Path, name: &str, limit: usize) -> Result<Option<Vec<u8>>, Error> {
    if !has(folder, name) {
        return Ok(None);
    }
    let (path, mut bytes) = (folder.join(name), Vec::new());
    cloister_vault::read_start(&path)?;
    let read = cloister_vault::open_regular(&path)?.take(limit as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(cloister_vault::Error::io("read", &path))? > limit {
        return Err(Error::invalid(&path, format!("it is over the limit of {} MiB", limit >> 20)));
    }
    Ok(Some(bytes))
}

/// Reads those of the files that exist.
pub(crate) fn read_files<'a>(
    folder: &Path,
    names: impl IntoIterator<Item = &'a &'a str>,
) -> Result<BTreeMap<String, Vec<u8>>, Error> {
    let mut files = BTreeMap::new();
    for &name in names {
        if !files.contains_key(name) {
            files.extend(
                read_file(folder, name, MAX_FILE_BYTES)?.map(|bytes| (name.to_owned(), bytes)),
            );
        }
    }
    Ok(files)
}

fn find_onnx(folder: &Path) -> Result<Option<PathBuf>, String> {
    if let Some(name) = ONNX_FILES.into_iter().find(|name| has(folder, name)) {
        return Ok(Some(folder.join(name)));
    }
    let mut found = [list(folder, "onnx"), list(&folder.join("onnx"), "onnx")].concat();
    if found.len() < 2 {
        return Ok(found.pop());
    }
    let names = found.iter().take(10).map(|path| path.strip_prefix(folder).unwrap_or(path));
    Err(format!(
        "it has several ONNX files, {:?}; choose one with --weights",
        Vec::from_iter(names)
    ))
}

/// The files in `folder` with that extension, sorted.
fn list(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_wanted = |path: &PathBuf| {
        // macOS leaves a hidden "._" twin beside each file in an archive.
        let is_hidden =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden && path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
    let mut found = Vec::from_iter(paths.filter(is_wanted));
    found.sort();
    found
}

/// Says what to do with a folder that has neither a supported language model nor an ONNX file.
fn why_not(folder: &Path, config: Option<&Config>) -> String {
    let shown = folder.components().as_path().display();
    if let Some(file) = ["gguf", "tflite"].into_iter().flat_map(|it| list(folder, it)).next() {
        return format!("it is a folder; name a file in it, such as {}", file.display());
    }
    let is_embedder = has(folder, "modules.json");
    let reason = match config {
        _ if has(folder, "adapter_config.json") => {
            return "it has only an adapter; merge that into its model with PEFT's merge_and_unload".into();
        }
        None if !is_embedder => {
            return "it is a folder without config.json or an ONNX file; name a model's file, or a \
                    folder as Hugging Face's save_pretrained writes it"
                .into();
        }
        Some(config) if hugging_face::is_supported(config) && !is_embedder => {
            return "it has neither model.safetensors nor model.safetensors.index.json; download the \
                    weights, or load pytorch_model.bin in transformers and call save_pretrained"
                .into();
        }
        Some(config) if !is_embedder => format!("{}. ", hugging_face::why_not(config)),
        _ => String::new(),
    };
    let task = config.filter(|_| !is_embedder).map_or("feature-extraction", task);
    // The export does not copy the files that say how to pool, so it must stay beside them.
    let (which, output) =
        if is_embedder { ("this folder again", "/onnx") } else { ("the new folder", "-onnx") };
    format!(
        "it has no ONNX file. {reason}Export it, and seal {which}:\n  \
         optimum-cli export onnx --model {shown} --task {task} {shown}{output}"
    )
}

/// Optimum cannot tell the task of a local folder by itself.
fn task(config: &Config) -> &'static str {
    const TASKS: [(&str, &str); 10] = [
        ("ForSequenceClassification", "text-classification"),
        ("ForTokenClassification", "token-classification"),
        ("ForImageClassification", "image-classification"),
        ("ForAudioClassification", "audio-classification"),
        ("ForObjectDetection", "object-detection"),
        ("ForSemanticSegmentation", "semantic-segmentation"),
        ("ForQuestionAnswering", "question-answering"),
        ("ForMaskedLM", "fill-mask"),
        ("ForCausalLM", "text-generation"),
        ("LMHeadModel", "text-generation"),
    ];
    let classes = config.texts("architectures").ok().flatten().unwrap_or_default();
    let found =
        TASKS.iter().find(|(ending, _)| classes.iter().any(|class| class.ends_with(ending)));
    let usual = if config.get("pretrained_cfg").is_some() {
        "image-classification"
    } else {
        "feature-extraction"
    };
    found.map_or(usual, |(_, task)| task)
}
