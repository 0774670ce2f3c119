//! Model files, to and from the graph.
//!
//! A reader turns its format into a [`ImportedModel`]: ONNX nodes, and weights that are still on disk.
//! Everything after that is shared between formats.

#[cfg(feature = "files")]
mod darknet;
mod draft;
mod error;
#[cfg(feature = "files")]
mod files;
mod onnx;
mod tflite;

use std::path::Path;
use std::sync::Arc;

use cloister_vault::Blob;

#[cfg(feature = "files")]
pub use crate::darknet::Weights;
use crate::draft::Backing;
pub use crate::draft::{ImportedModel, Prepared};
pub use crate::error::Error;
#[cfg(feature = "files")]
pub use crate::files::{read_model, read_model_to_train};
pub use crate::onnx::{Share, average, unseal, unseal_into};

/// The same for an ONNX or TFLite model that is not on disk. No other file is opened.
pub fn read_blob(blob: Arc<dyn Blob>, path: &Path) -> Result<ImportedModel, Error> {
    let (backing, mut start) = (Backing::of(blob, path)?, [0; 8]);
    match backing.cursor()?.read_exact_at(&mut start, 0) {
        Ok(()) if start.ends_with(b"TFL3") => tflite::read(&backing),
        _ => onnx::read(&backing),
    }
}
