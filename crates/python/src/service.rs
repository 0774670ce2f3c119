use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use cloister_client::{Caller, Error, Kind, Trust};
use cloister_serve::protocol::ModelMetadata;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;

use crate::arrays::{self, Answer, Array, Given, Request};
use crate::errors::Failure;

#[pyclass(frozen)]
pub struct Service {
    state: Mutex<State>,
    runtime: Runtime,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    models: Vec<String>,
    #[pyo3(get)]
    simulated: bool,
}

struct State {
    service: cloister_client::Service,
    /// Saves a round trip, and the labels that come with it, on each call.
    known: HashMap<String, ModelMetadata>,
}

#[pymethods]
impl Service {
    #[new]
    fn new(
        py: Python,
        url: &str,
        trust: PathBuf,
        credentials: (Option<PathBuf>, Option<PathBuf>),
        only: Option<String>,
        timeout: f64,
    ) -> Result<Self, Failure> {
        let (url, (identity, token)) = (url.parse().map_err(Failure::input)?, credentials);
        let time_limit = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
        let time_limit = time_limit
            .ok_or_else(|| Failure::input("the timeout must be a positive number of seconds"))?;
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::new(Kind::System, error))?;
        py.detach(|| {
            let trust = Trust::load(&trust)?;
            let caller = Caller {
                identity: identity.as_deref(),
                token: token.as_deref(),
                only: only.as_deref(),
            };
            let mut service =
                runtime.block_on(cloister_client::Service::connect(&url, trust, caller))?;
            service.time_limit = time_limit;
            Ok(Self {
                id: service.verdict().service().deployment.service.to_string(),
                models: service.model_names(),
                simulated: service.verdict().is_simulated(),
                state: Mutex::new(State { service, known: HashMap::new() }),
                runtime,
            })
        })
    }

    /// As JSON.
    fn metadata(&self, py: Python, model: &str) -> Result<String, Failure> {
        let fetch = async { self.state.lock().await.service.metadata(model).await };
        Ok(serde_json::json!(py.detach(|| self.runtime.block_on(fetch))?).to_string())
    }

    fn infer<'py>(
        &self,
        py: Python<'py>,
        model: String,
        inputs: Vec<(String, Given)>,
        thresholds: Option<(f64, f64)>,
    ) -> Result<Answer<Array<'py>>, Failure> {
        let inputs = arrays::take(inputs)?;
        let call = async {
            let State { service, known } = &mut *self.state.lock().await;
            // Put back only after a success: a failure may mean that the model was replaced.
            let metadata = match known.remove(&model) {
                Some(metadata) => metadata,
                None => service.metadata(&model).await?,
            };
            let ports = metadata.ports();
            let request = Request::new(inputs, thresholds, (&ports, &metadata))?;
            let outputs = service.infer(&model, &ports, &request.tensors).await?;
            let answer =
                request.answer(&metadata, outputs.iter().map(|(name, x)| (&name[..], x.view())));
            known.insert(model, metadata);
            Ok::<_, Failure>(answer)
        };
        Ok(arrays::hand_over(py, py.detach(|| self.runtime.block_on(call))?))
    }
}
