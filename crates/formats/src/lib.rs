//! Model files, to and from the graph.
//!
//! A reader turns its format into an [`ImportedModel`]: ONNX nodes, and weights that are still on
//! disk. Everything after that is shared between formats.
//!
//! The feature `files` adds reading by path, Darknet and language models. An enclave reads only
//! blobs, and is built without it.

#![warn(missing_docs)]

#[cfg(feature = "files")]
mod darknet;
mod error;
#[cfg(feature = "files")]
mod files;
#[cfg(feature = "files")]
mod folder;
mod imported;
#[cfg(feature = "files")]
mod language;
mod onnx;
#[cfg(feature = "files")]
mod peft;
#[cfg(feature = "files")]
mod tabular;
mod tflite;

use std::path::Path;
use std::sync::Arc;

use cloister_vault::Blob;

#[cfg(feature = "files")]
pub use crate::darknet::Weights;
pub use crate::error::Error;
#[cfg(feature = "files")]
pub use crate::files::{
    ModelSource, Unsealed, read_model, read_model_to_train, unseal, unseal_adapter,
};
use crate::imported::SourceFile;
pub use crate::imported::{ImportedModel, PreparedModel};
#[cfg(feature = "files")]
pub use crate::language::{LanguageOptions, Quantize};
pub use crate::onnx::{WeightedModel, average, unseal_into};
#[cfg(feature = "files")]
pub use crate::tabular::network_for_table;

/// Reads the structure of an ONNX or TFLite model from a blob, but not yet its large weights. No
/// other file is opened. `path` names the blob in errors.
pub fn read_blob(blob: Arc<dyn Blob>, path: &Path) -> Result<ImportedModel, Error> {
    let (source_file, mut start) = (SourceFile::of(blob, path)?, [0; 8]);
    match source_file.cursor()?.read_exact_at(&mut start, 0) {
        Ok(()) if start.ends_with(b"TFL3") => tflite::read(&source_file),
        Ok(()) if start.starts_with(b"GGUF") => {
            Err(Error::invalid(path, "it is a GGUF file; seal it with `cloister seal` first"))
        }
        _ => onnx::read(&source_file),
    }
}
