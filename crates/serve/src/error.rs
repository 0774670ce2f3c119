//! The errors that the host sees.

use std::path::PathBuf;

use cloister_graph::Bytes;
use cloister_vault::Digest;

/// Why a server cannot start or open a model. The host reads these, so they name nothing inside a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The key service cannot be reached, is not trusted, or refuses this server.
    #[error(transparent)]
    Keys(#[from] cloister_protocol::Error),
    /// A model's file cannot be read, or fails authentication.
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    /// No file was found for the model of this name.
    #[error("there is no file for model {0:?}; copy its sealed file into the models folder")]
    Missing(String),
    /// The file that seems meant for a model has another digest than the deployed one.
    #[error(
        "model {model:?} needs the file with digest {deployed}; copy that into the models folder \
         ({} is not the deployed file: it is another model's, or older, newer or changed)",
        path.display()
    )]
    NotDeployed {
        /// The name under which the model is deployed.
        model: String,
        /// The file that was found.
        path: PathBuf,
        /// The digest that the owner signed.
        deployed: Digest,
    },
    /// A model cannot run within the memory budget.
    #[error(
        "model {model:?} does not fit a budget of {budget}: it needs at least {needed} ({} bytes); \
         raise the memory budget to {}",
        needed.0,
        needed.as_argument()
    )]
    Budget {
        /// The name under which the model is deployed.
        model: String,
        /// The server's budget.
        budget: Bytes,
        /// The smallest budget that would work.
        needed: Bytes,
    },
    /// The model of this name has a graph that this release refuses. The reason is withheld, since
    /// it would describe the model.
    #[error(
        "model {0:?} cannot be run by this release; its owner can see why with `cloister plan`"
    )]
    Unrunnable(String),
    /// Memory cannot be reserved, or the inputs alone are over the budget.
    #[error(transparent)]
    Memory(cloister_engine::Error),
    /// The deployment requires an audit log, and the host has named no place for it.
    #[error("{}", crate::audit::NO_STORE)]
    NoAuditLog,
    /// A worker thread cannot be started.
    #[error("cannot start a thread ({0}); allow more, or lower `threads`")]
    Thread(std::io::Error),
}

impl Error {
    /// Converts an engine's error, without anything that describes the inside of `model`.
    pub(crate) fn redacted(model: &str, error: cloister_engine::Error) -> Self {
        use cloister_engine::Error as Engine;
        match error {
            Engine::Vault(error) => Self::Vault(error),
            Engine::Graph(_) => Self::Unrunnable(model.into()),
            Engine::Budget { budget, needed, .. } => {
                Self::Budget { model: model.into(), budget, needed }
            }
            Engine::InputsOverBudget(_) | Engine::CacheOverBudget { .. } | Engine::Reserve(..) => {
                Self::Memory(error)
            }
        }
    }
}
