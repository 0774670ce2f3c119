use std::path::PathBuf;

use cloister_graph::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    #[error(transparent)]
    Graph(#[from] cloister_graph::Error),
    #[error(transparent)]
    Keys(#[from] cloister_protocol::Error),
    #[error(transparent)]
    Memory(#[from] cloister_engine::Error),
    /// The model, the data and the settings do not go together.
    #[error("{0}")]
    Unfit(String),
    #[error(
        "{} has the state of a run with {difference}; run the same command as before, or name \
         another folder for the state",
        folder.display()
    )]
    OtherRun { folder: PathBuf, difference: String },
    #[error("another process is training in {}; wait for it, or name another folder", .0.display())]
    Busy(PathBuf),
    #[error("{} is damaged: {cause}; restore it from a copy, or remove it to start again", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "training does not fit a budget of {budget}: it needs at least {needed} ({} bytes); raise \
         the memory budget to {}",
        needed.0,
        needed.as_argument()
    )]
    Budget { budget: Bytes, needed: Bytes },
    #[error("none of the files is the run's {what}, which has digest {digest}; copy it there")]
    Missing { what: &'static str, digest: String },
}

impl Error {
    /// Without the names, shapes and settings that a host must not read.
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
