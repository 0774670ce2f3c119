//! Models, images and arrays, to and from the graph.
//!
//! A reader turns its format into a [`Draft`]: ONNX nodes, and weights that are still on disk.
//! Everything after that is shared between formats.

pub mod arrays;
mod darknet;
pub mod data;
mod draft;
pub mod drawing;
mod error;
pub mod labels;
mod onnx;
pub mod photo;
pub mod preprocess;
mod recognise;
mod tflite;

use std::path::Path;

pub use darknet::{Recipe, Weights};
pub use draft::{Draft, Prepared};
pub use error::Error;
pub use onnx::unseal;
use recognise::Format;

/// Reads the structure of the model at `path`, but not yet its large weights.
pub fn read_model(path: &Path, weights: Weights) -> Result<Draft, Error> {
    match (recognise::format(path)?, weights) {
        (Format::Darknet, _) => darknet::read(path, weights, None).map(|(draft, _)| draft),
        (_, Weights::At(_)) => {
            Err(Error::invalid(path, "it is not a Darknet cfg; leave out --weights"))
        }
        (Format::Onnx, _) => onnx::read(path),
        (Format::Tflite, _) => tflite::read(path),
    }
}

/// The same for training. A Darknet cfg keeps its batch normalisation and dropout, suggests settings,
/// and without `weights` draws its own from `seed`.
pub fn read_model_to_train(
    path: &Path,
    weights: Option<&Path>,
    seed: u64,
) -> Result<(Draft, Option<Recipe>), Error> {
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
