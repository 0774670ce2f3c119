//! Why a model could not be imported or exported.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A failure to read, convert or write a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read, written or authenticated.
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    /// The model was parsed, but its graph is invalid or unsupported.
    #[error(transparent)]
    Graph(#[from] cloister_graph::Error),
    /// A file is not a well-formed model in a supported format.
    #[error("{}: {problem}", path.display())]
    Invalid {
        /// The file's name.
        path: PathBuf,
        /// What is wrong, and how to fix it if that is known.
        problem: String,
    },
}

impl Error {
    pub(crate) fn invalid(path: &Path, problem: impl Display) -> Self {
        Self::Invalid { path: path.to_owned(), problem: problem.to_string() }
    }
}
