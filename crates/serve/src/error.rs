use std::path::PathBuf;

use cloister_graph::Bytes;
use cloister_vault::Digest;

/// Why a server cannot start or open a model. The host reads these, so they name nothing inside a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Keys(#[from] cloister_protocol::Error),
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    #[error("there is no file for model {0:?}; copy its sealed file into the models folder")]
    Missing(String),
    #[error(
        "{} is not the deployed file of model {model:?}, which has digest {deployed}: it is \
         older, newer or changed; put the deployed file there, or deploy this one",
        path.display()
    )]
    NotDeployed { model: String, path: PathBuf, deployed: Digest },
    #[error(
        "model {model:?} does not fit a budget of {budget}: it needs at least {needed} ({} bytes); \
         raise the memory budget to {}",
        needed.0,
        needed.as_argument()
    )]
    Budget { model: String, budget: Bytes, needed: Bytes },
    #[error(
        "model {0:?} cannot be run by this release; its owner can see why with `cloister plan`"
    )]
    Unrunnable(String),
    #[error(transparent)]
    Memory(cloister_engine::Error),
    #[error("cannot start a thread ({0}); allow more, or lower `threads`")]
    Thread(std::io::Error),
}

impl Error {
    pub(crate) fn redacted(model: &str, error: cloister_engine::Error) -> Self {
        use cloister_engine::Error as Engine;
        match error {
            Engine::Vault(error) => Self::Vault(error),
            Engine::Graph(_) => Self::Unrunnable(model.into()),
            Engine::Budget { budget, needed, .. } => {
                Self::Budget { model: model.into(), budget, needed }
            }
            Engine::InputsOverBudget(_) | Engine::Reserve(..) => Self::Memory(error),
        }
    }
}
