use crate::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Vault(#[from] cloister_vault::Error),
    #[error(transparent)]
    Graph(#[from] cloister_graph::Error),
    #[error(
        "the model does not fit a budget of {budget} ({} bytes): it needs at least {needed} ({} \
         bytes), set by layer {layer:?}; raise the memory budget to {}",
        budget.0,
        needed.0,
        needed.as_argument()
    )]
    Budget { budget: Bytes, needed: Bytes, layer: String },
    #[error("the inputs alone take more than the memory budget of {0}; send less or raise it")]
    InputsOverBudget(Bytes),
    #[error("cannot reserve {0} of memory ({1}); lower the memory budget")]
    Reserve(Bytes, std::io::Error),
}

impl Error {
    /// Whether the values of a request caused it, rather than its shapes or the machine.
    ///
    /// Such a run has done all the work of a good one. Only its client may learn the difference,
    /// so metrics, logs and the size of the reply must be those of an answer.
    pub fn depends_on_values(&self) -> bool {
        matches!(self, Self::Graph(cloister_graph::Error::Value { .. }))
    }
}
