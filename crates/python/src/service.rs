use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cloister_client::{Caller, Error, Kind, Trust};
use cloister_serve::protocol::ModelMetadata;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::arrays::{self, Answer, Array, Given, Request};
use crate::errors::Failure;

#[pyclass(frozen)]
pub struct Service {
    service: cloister_client::Service,
    /// Saves a round trip, and the labels that come with it, on each call.
    known: Mutex<HashMap<String, Arc<ModelMetadata>>>,
    runtime: Runtime,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    models: Vec<String>,
    #[pyo3(get)]
    simulated: bool,
}

/// Lets another thread end a call.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Cancellation(Notify);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.notify_one();
    }
}

pub fn runtime() -> Result<Runtime, Error> {
    Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Error::new(Kind::System, error))
}

#[pymethods]
impl Service {
    #[new]
    fn new(
        py: Python,
        urls: Vec<String>,
        trust: PathBuf,
        credentials: (Option<PathBuf>, Option<PathBuf>),
        only: Option<String>,
        timeout: f64,
    ) -> Result<Self, Failure> {
        let urls = urls
            .iter()
            .map(|url| url.parse())
            .collect::<Result<_, String>>()
            .map_err(Failure::input)?;
        let time_limit = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
        let time_limit = time_limit
            .ok_or_else(|| Failure::input("the timeout must be a positive number of seconds"))?;
        let (runtime, (identity, token)) = (runtime()?, credentials);
        py.detach(|| {
            let trust = Trust::load(&trust)?;
            let caller = Caller {
                identity: identity.as_deref(),
                token: token.as_deref(),
                only: only.as_deref(),
            };
            let mut service =
                runtime.block_on(cloister_client::Service::connect(urls, trust, caller))?;
            service.time_limit = time_limit;
            Ok(Self {
                id: service.verdict().service().deployment.service.to_string(),
                models: service.model_names(),
                simulated: service.verdict().is_simulated(),
                service,
                known: Mutex::default(),
                runtime,
            })
        })
    }

    /// As JSON.
    fn metadata(&self, py: Python, model: &str) -> Result<String, Failure> {
        Ok(serde_json::json!(py.detach(|| self.runtime.block_on(self.service.metadata(model)))?)
            .to_string())
    }

    fn infer<'py>(
        &self,
        py: Python<'py>,
        model: String,
        inputs: Vec<(String, Given)>,
        thresholds: Option<(f64, f64)>,
        cancellation: &Cancellation,
    ) -> Result<Answer<Array<'py>>, Failure> {
        let inputs = arrays::take(inputs)?;
        let call = async {
            let known = self.known().get(&model).cloned();
            let metadata = match known {
                Some(metadata) => metadata,
                None => Arc::new(self.service.metadata(&model).await?),
            };
            let ports = metadata.ports();
            let request = Request::new(inputs, thresholds, (&ports, &metadata))?;
            let outputs = self.service.infer(&model, &ports, &request.tensors).await?;
            let answer =
                request.answer(&metadata, outputs.iter().map(|(name, x)| (&name[..], x.view())));
            self.known().insert(model.clone(), metadata);
            Ok::<_, Failure>(answer)
        };
        let unless_cancelled = async {
            let done = tokio::select! {
                done = call => done,
                () = cancellation.0.notified() => Err(Error::new(Kind::Network, "the call was cancelled").into()),
            };
            if done.is_err() {
                // The connection's own task closes it, which tells the server.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            done
        };
        // A failure may mean that the model was replaced.
        let answer = py
            .detach(|| self.runtime.block_on(unless_cancelled))
            .inspect_err(|_| _ = self.known().remove(&model));
        Ok(arrays::hand_over(py, answer?))
    }
}

impl Service {
    fn known(&self) -> MutexGuard<'_, HashMap<String, Arc<ModelMetadata>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
