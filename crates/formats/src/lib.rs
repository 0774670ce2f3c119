//! Model files, to and from the graph.
//!
//! A reader turns its format into a [`ImportedModel`]: ONNX nodes, and weights that are still on disk.
//! Everything after that is shared between formats.

mod darknet;
mod draft;
mod error;
mod onnx;
mod recognise;
mod tflite;

use std::path::Path;
use std::sync::Arc;

use cloister_graph::Recipe;
use cloister_vault::Blob;
pub use darknet::Weights;
use draft::Backing;
pub use draft::{ImportedModel, Prepared};
pub use error::Error;
pub use onnx::{Share, average, unseal, unseal_into};
use recognise::Format;

/// Reads the structure of the model at `path`, but not yet its large weights.
pub fn read_model(path: &Path, weights: Weights) -> Result<ImportedModel, Error> {
    match (recognise::format(path)?, weights) {
        (Format::Darknet, _) => darknet::read(path, weights, None).map(|(draft, _)| draft),
        (_, Weights::At(_)) => {
            Err(Error::invalid(path, "it is not a Darknet cfg; leave out --weights"))
        }
        (Format::Onnx, _) => onnx::read(&Backing::open(path)?),
        (Format::Tflite, _) => tflite::read(&Backing::open(path)?),
    }
}

/// The same for an ONNX or TFLite model that is not on disk. No other file is opened.
pub fn read_blob(blob: Arc<dyn Blob>, path: &Path) -> Result<ImportedModel, Error> {
    let (backing, mut start) = (Backing::of(blob, path)?, [0; 8]);
    match backing.cursor()?.read_exact_at(&mut start, 0) {
        Ok(()) if start.ends_with(b"TFL3") => tflite::read(&backing),
        _ => onnx::read(&backing),
    }
}

/// The same for training. A Darknet cfg keeps its batch normalisation and dropout, suggests settings,
/// and without `weights` draws its own from `seed`.
pub fn read_model_to_train(
    path: &Path,
    weights: Option<&Path>,
    seed: u64,
) -> Result<(ImportedModel, Option<Recipe>), Error> {
    match recognise::format(path)? {
        Format::Darknet => {
            darknet::read(path, weights.map_or(Weights::Unneeded, Weights::At), Some(seed))
        }
        Format::Tflite => {
            Err(Error::invalid(path, "a TFLite model cannot be trained; export it to ONNX"))
        }
        Format::Onnx => Ok((read_model(path, weights.map_or(Weights::Beside, Weights::At))?, None)),
    }
}
