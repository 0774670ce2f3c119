//! The last nodes of a model, whose shapes depend on values. A server would show those shapes to its
//! host, so the client runs them.

use cloister_graph::{Attachment, Model, Port, Tensor, View};
use cloister_protocol::inference::ModelMetadata;

use crate::service::unreadable;
use crate::text::{compute, pinned_path};
use crate::{Error, Service};

/// Turns a server's outputs into those of the file that the model was sealed from.
pub struct Tail(Model);

impl Tail {
    /// Reads the attachment [`Attachment::TAIL`].
    pub fn load(bytes: &[u8]) -> Result<Self, Error> {
        Ok(Self(Model::parse(bytes)?))
    }

    /// Computes the model's final outputs from the server's.
    pub fn run(&self, served: &[(&str, View)]) -> Result<Vec<(String, Tensor)>, Error> {
        let named = served.iter().map(|&(name, view)| (name.to_owned(), view));
        let results = Port::arrange(&self.0.inputs, named).and_then(|it| self.0.evaluate(&it));
        let results = results.map_err(|error| {
            Error::input(format!("the model's post-processing failed: {error}"))
        })?;
        Ok(self.0.outputs.iter().map(|port| port.name.clone()).zip(results).collect())
    }
}

/// Borrows named tensors.
pub fn views(outputs: &[(String, Tensor)]) -> Vec<(&str, View<'_>)> {
    outputs.iter().map(|(name, tensor)| (&name[..], tensor.view())).collect()
}

impl Service {
    /// Fetches the tail of the version that `model` describes, if it has one.
    pub async fn tail(&self, model: &ModelMetadata) -> Result<Option<Tail>, Error> {
        if !model.parameters.files.iter().any(|name| name == Attachment::TAIL) {
            return Ok(None);
        }
        Tail::load(&self.file(&route(model)?, Attachment::TAIL).await?).map(Some)
    }

    /// Runs the model that `model` describes, and then its tail. `inputs` are in the model's order.
    pub async fn infer_with_tail(
        &self,
        model: &ModelMetadata,
        inputs: &[Tensor],
    ) -> Result<Vec<(String, Tensor)>, Error> {
        let tail = self.tail(model).await?;
        let served = self.infer_pinned(model, inputs).await?.outputs?;
        let Some(tail) = tail else { return Ok(served) };
        compute(move || tail.run(&views(&served))).await
    }
}

pub(crate) fn route(model: &ModelMetadata) -> Result<String, Error> {
    let version = model.versions.last().ok_or_else(|| unreadable(&"it has no version"))?;
    Ok(pinned_path(&model.name, version))
}
