//! Models, images and arrays, to and from the graph.
//!
//! A reader turns its format into a [`Draft`]: ONNX nodes, and weights that are still on disk.
//! Everything after that is shared between formats.

pub mod arrays;
mod draft;
mod error;
pub mod labels;
mod onnx;
pub mod photo;
pub mod preprocess;
mod recognise;

use std::path::Path;

pub use draft::{Draft, Prepared};
pub use error::Error;
pub use onnx::unseal;

/// Reads the structure of the model at `path`, but not yet its large weights.
pub fn read_model(path: &Path) -> Result<Draft, Error> {
    recognise::refuse_lookalikes(path)?;
    onnx::read(path)
}
