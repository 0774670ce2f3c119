//! Reading a model by its path: detecting its format, and explaining files that cannot be sealed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cloister_graph::{Attachment, Model, Recipe};
use cloister_vault::{Key, Kind, Reader};

use crate::darknet::{self, Weights};
use crate::imported::SourceFile;
use crate::language::{Skeleton, gguf};
use crate::{Error, ImportedModel, LanguageOptions, folder, onnx, peft, tflite};

const EXPORT: &str = "export the model to ONNX (torch.onnx.export, or optimum-cli export onnx) \
                      and seal that";

/// A model from a file or a folder, with the files that tell how to prepare its inputs.
pub struct ModelSource {
    /// The model, whose large weights are still unread.
    pub imported: ImportedModel,
    /// A folder's tokenizer and settings by name, or those files as a GGUF file implies them.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The files of a folder that were read.
    pub paths: Vec<PathBuf>,
    pub(crate) skeleton: Option<Skeleton>,
}

/// What [`unseal`] has written.
pub struct Unsealed {
    /// `onnx`, `gguf`, `safetensors` for a model's folder, or `peft` for an adapter's.
    pub format: &'static str,
    /// Whether sealing quantized the weights, so that they differ from those of the source.
    pub is_dequantized: bool,
    /// Whether the weights include a LoRA adapter, which [`unseal_adapter`] writes alone.
    pub has_merged_adapter: bool,
}

impl Unsealed {
    pub(crate) fn merged(format: &'static str, model: &Model) -> Self {
        let has_merged_adapter = model.attachment(Attachment::ADAPTER).is_some();
        Self { format, is_dequantized: false, has_merged_adapter }
    }
}

impl ModelSource {
    /// Reads a model in any format. `options` apply to a language model, and `text_files` names the
    /// files to take from a folder.
    pub fn read(
        path: &Path,
        weights: Weights,
        options: LanguageOptions,
        text_files: &[&str],
    ) -> Result<Self, Error> {
        if is_hub_name(path) {
            let problem = "there is no such file or folder; fetch a model of the Hugging Face hub \
                           first, with `hf download NAME --local-dir FOLDER`";
            return Err(Error::invalid(path, problem));
        }
        Ok(if path.is_dir() {
            folder::read(path, weights, options, text_files).map_err(|refusal| refusal.at(path))?
        } else if matches!(
            (detect(path)?, weights),
            (Format::Gguf, Weights::Beside | Weights::Unneeded)
        ) {
            gguf::read(path, options).map_err(|refusal| refusal.at(path))?
        } else {
            let imported = read_model(path, weights)?;
            Self { imported, files: BTreeMap::new(), paths: Vec::new(), skeleton: None }
        })
    }

    /// Whether `path` names a folder or a GGUF file, which may have a tokenizer.
    pub fn has_text_files(path: &Path) -> Result<bool, Error> {
        Ok(path.is_dir()
            || is_hub_name(path)
            || cloister_vault::read_start(path)?.starts_with(b"GGUF"))
    }

    /// Adds the files to seal with the model, by name. A language model also gets the record of
    /// its source that [`unseal`] needs.
    pub fn attach(self, mut attachments: Vec<(String, Vec<u8>)>) -> Result<ImportedModel, Error> {
        let Self { mut imported, files, skeleton, .. } = self;
        let source = skeleton.map(|skeleton| skeleton.finish(files, &attachments));
        attachments.extend(source);
        for (name, bytes) in attachments {
            imported.attach(&name, bytes)?;
        }
        Ok(imported)
    }
}

/// Decrypts a sealed model to `output`, which only its owner can read. A language model becomes
/// the GGUF file or the folder that it was sealed from, and any other model an ONNX file.
pub fn unseal(sealed: &Path, key: &Key, output: &Path) -> Result<Unsealed, Error> {
    let (reader, model) = open(sealed, key)?;
    if model.language.is_some() {
        return Skeleton::unseal(&reader, &model, output);
    }
    onnx::unseal(&reader, &model, output)?;
    Ok(Unsealed::merged("onnx", &model))
}

/// Decrypts the LoRA adapter of a sealed model into the folder `output`, in PEFT's format.
pub fn unseal_adapter(sealed: &Path, key: &Key, output: &Path) -> Result<Unsealed, Error> {
    let (reader, model) = open(sealed, key)?;
    peft::unseal(&reader, &model, output)?;
    Ok(Unsealed { format: "peft", is_dequantized: false, has_merged_adapter: false })
}

fn open(sealed: &Path, key: &Key) -> Result<(Reader, Model), Error> {
    let (reader, description) = Reader::open(sealed, key, Kind::Model)?;
    let model = Model::decode(&description, &reader.section_lens().collect::<Vec<_>>())?;
    Ok((reader, model))
}

/// Reads the structure of an ONNX, TFLite or Darknet model, but not yet its large weights.
pub fn read_model(path: &Path, weights: Weights) -> Result<ImportedModel, Error> {
    match (detect(path)?, weights) {
        (Format::Darknet, _) => darknet::read(path, weights, None).map(|(imported, _)| imported),
        (_, Weights::At(_)) => {
            Err(Error::invalid(path, "it is not a Darknet cfg; leave out --weights"))
        }
        (Format::Gguf, _) => {
            Err(Error::invalid(path, "it is a GGUF file, which is sealed by itself"))
        }
        (Format::Onnx, _) => onnx::read(&SourceFile::open(path)?),
        (Format::Tflite, _) => tflite::read(&SourceFile::open(path)?),
    }
}

/// Reads a model's one file to train it. A Darknet cfg keeps its batch normalisation and dropout, and suggests
/// hyperparameters. Without `weights`, it is initialised randomly from `seed`.
pub fn read_model_to_train(
    path: &Path,
    weights: Option<&Path>,
    seed: u64,
) -> Result<(ImportedModel, Option<Recipe>), Error> {
    match detect(path)? {
        Format::Darknet => {
            darknet::read(path, weights.map_or(Weights::Unneeded, Weights::At), Some(seed))
        }
        Format::Tflite => {
            Err(Error::invalid(path, "a TFLite model cannot be trained; export it to ONNX"))
        }
        Format::Onnx | Format::Gguf => {
            Ok((read_model(path, weights.map_or(Weights::Beside, Weights::At))?, None))
        }
    }
}

fn is_hub_name(path: &Path) -> bool {
    let has_owner = path.is_relative() && path.components().count() == 2;
    has_owner && !path.parent().is_some_and(Path::exists) && path.extension().is_none()
}

enum Format {
    Onnx,
    Tflite,
    Darknet,
    Gguf,
}

fn detect(path: &Path) -> Result<Format, Error> {
    let start = cloister_vault::read_start(path)?;
    let is_named = |wanted| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    let problem = match &start[..] {
        [] => "it is empty; download or export it again".into(),
        _ if cloister_vault::is_sealed(path)? => "it is already sealed".into(),
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => return Ok(Format::Tflite),
        [b'G', b'G', b'U', b'F', ..] => return Ok(Format::Gguf),
        [b'l', b'm', b'g', b'g', ..]
        | [b'f', b'm', b'g', b'g', ..]
        | [b't', b'j', b'g', b'g', ..] => {
            "it is in GGML's format from before GGUF; get the model as a GGUF file".into()
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            let folder =
                path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
            format!(
                "it is a safetensors file, which has only weights; seal its whole folder, with \
                 config.json and the tokenizer: cloister seal {}",
                folder.display()
            )
        }
        _ if is_named("weights") => {
            "it has only Darknet's weights; seal the .cfg file, and name this with --weights".into()
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("it is a PyTorch checkpoint or another archive; {EXPORT}")
        }
        [0x89, b'H', b'D', b'F', ..] => "it is a Keras file; convert it with tf2onnx".into(),
        _ if text.starts_with(b"<") => {
            "it is a web page, not a model; download the raw file".into()
        }
        _ if is_named("cfg") || text.starts_with(b"[net") => return Ok(Format::Darknet),
        _ if ["csv", "tsv", "npz"].into_iter().any(is_named) => {
            "it is not a model; to seal a data set, use `cloister data seal`".into()
        }
        _ if is_named("gguf") => "it is not a GGUF file; download it again".into(),
        _ if is_named("json") => "it is a JSON file; name the model's file, or its folder".into(),
        _ if is_named("tflite") => "it is not a TFLite model; download or convert it again".into(),
        _ => return Ok(Format::Onnx),
    };
    Err(Error::invalid(path, problem))
}
