//! The errors of training.

use std::path::PathBuf;

use cloister_graph::Bytes;

/// Why a run could not start or continue.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A sealed file could not be read, authenticated or written.
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    /// The model's graph is invalid.
    #[error(transparent)]
    Graph(#[from] cloister_graph::Error),
    /// The key service could not be reached, or refused to release the run's key.
    #[cfg(feature = "attested")]
    #[error(transparent)]
    Keys(#[from] cloister_protocol::Error),
    /// The memory pool could not be allocated.
    #[error(transparent)]
    Memory(#[from] cloister_engine::Error),
    /// The model, the data and the settings are invalid or do not fit together.
    #[error("{0}")]
    Unfit(String),
    /// The checkpoint belongs to a different run.
    #[error(
        "the folder {} has the checkpoint of a run with {difference}; resume that run, or name \
         another state folder",
        folder.display()
    )]
    OtherRun {
        /// The checkpoint's folder.
        folder: PathBuf,
        /// What the other run had, such as `other data`.
        difference: String,
    },
    /// Another process has locked this checkpoint folder.
    #[error("another process is training in {}; wait for it, or name another folder", .0.display())]
    Busy(PathBuf),
    /// The checkpoint cannot be read.
    #[error("{} is damaged: {cause}; restore it from a copy, or remove it to start again", path.display())]
    Damaged {
        /// The checkpoint's file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The memory budget is too small.
    #[error(
        "training does not fit a budget of {budget}: it needs at least {needed} ({} bytes); raise \
         the memory budget to {}",
        needed.0,
        needed.as_argument()
    )]
    Budget {
        /// The budget that was given.
        budget: Bytes,
        /// The smallest budget that would work.
        needed: Bytes,
    },
    /// The host's settings for a worker are invalid, or do not fit the run.
    #[error("{0}")]
    Peers(String),
    /// The ring of workers has broken. The step in flight may be half done.
    #[error("{0}")]
    PeerLost(String),
    /// The host's storage lacks a file that an attested run pins.
    #[error(
        "none of the files is the {what}, which has digest {digest}; copy that file to the host"
    )]
    Missing {
        /// The file's role, such as `model`.
        what: &'static str,
        /// The file's pinned digest, in hex.
        digest: String,
    },
}

impl Error {
    /// Removes the names, shapes and settings that the host must not learn.
    pub(crate) fn redacted(self) -> Self {
        match self {
            Self::Graph(_) | Self::Unfit(_) => Self::Unfit(
                "this release cannot train the run; its owner can see why with `cloister train`"
                    .into(),
            ),
            Self::OtherRun { folder, .. } => Self::OtherRun {
                folder,
                difference: "another model, other data or other settings".into(),
            },
            public => public,
        }
    }
}
