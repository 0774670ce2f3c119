//! Reading a model by its path: detecting its format, and explaining files that cannot be sealed.

use std::path::Path;

use cloister_graph::Recipe;

use crate::darknet::{self, Weights};
use crate::imported::SourceFile;
use crate::{Error, ImportedModel, onnx, tflite};

const EXPORT: &str = "export the model to ONNX (torch.onnx.export, or optimum-cli export onnx) \
                      and seal that";

/// Reads the structure of the model at `path`, but not yet its large weights.
pub fn read_model(path: &Path, weights: Weights) -> Result<ImportedModel, Error> {
    match (detect(path)?, weights) {
        (Format::Darknet, _) => darknet::read(path, weights, None).map(|(imported, _)| imported),
        (_, Weights::At(_)) => {
            Err(Error::invalid(path, "it is not a Darknet cfg; leave out --weights"))
        }
        (Format::Onnx, _) => onnx::read(&SourceFile::open(path)?),
        (Format::Tflite, _) => tflite::read(&SourceFile::open(path)?),
    }
}

/// Reads a model to train it. A Darknet cfg keeps its batch normalisation and dropout, and suggests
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
        Format::Onnx => Ok((read_model(path, weights.map_or(Weights::Beside, Weights::At))?, None)),
    }
}

enum Format {
    Onnx,
    Tflite,
    Darknet,
}

fn detect(path: &Path) -> Result<Format, Error> {
    let start = cloister_vault::read_start(path)?;
    let is_named = |wanted| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    let problem = match &start[..] {
        [] => "it is empty; download or export it again".into(),
        _ if cloister_vault::is_sealed(path)? => "it is already sealed".into(),
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => return Ok(Format::Tflite),
        _ if is_named("weights") => {
            "it has only Darknet's weights; seal the .cfg file, and name this with --weights".into()
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("it is a PyTorch checkpoint or another archive; {EXPORT}")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            format!("it is a safetensors file, which has weights but no graph; {EXPORT}")
        }
        [0x89, b'H', b'D', b'F', ..] => "it is a Keras file; convert it with tf2onnx".into(),
        _ if text.starts_with(b"<") => {
            "it is a web page, not a model; download the raw file".into()
        }
        _ if is_named("cfg") || text.starts_with(b"[net") => return Ok(Format::Darknet),
        _ if is_named("tflite") => "it is not a TFLite model; download or convert it again".into(),
        _ => return Ok(Format::Onnx),
    };
    Err(Error::invalid(path, problem))
}
