//! The sealed files that a run reads.

use std::path::{Path, PathBuf};

use cloister_vault::{Blob, Key, open_regular};

use crate::Error;

/// The label with which a checkpoint's key is derived from a data set's.
pub(crate) const STATE_LABEL: &str = "cloister/training/v1/state";

/// A sealed model or data set, with its key.
pub struct SealedInput {
    /// The file's encrypted bytes.
    pub blob: Box<dyn Blob>,
    /// The name that error messages use for the file.
    pub path: PathBuf,
    /// The key that opens the file.
    pub key: Key,
}

impl SealedInput {
    /// Opens the file at `path`. Nothing is read or authenticated yet.
    pub fn open(path: &Path, key: Key) -> Result<Self, Error> {
        Ok(Self { blob: Box::new(open_regular(path)?), path: path.into(), key })
    }

    /// Derives the checkpoint's key for a run on this data set. A checkpoint reveals both the data
    /// and the model, so if the model has a key of its own, both keys are needed.
    pub fn state_key(&self, model: Option<&Key>) -> Key {
        self.key.derive(STATE_LABEL, model.map_or(&[], |key| key.expose()))
    }
}
