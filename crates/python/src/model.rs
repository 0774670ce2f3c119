use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use cloister_client::local;
use cloister_engine::{Bytes, Runner, isa_from_env, usable_threads};
use cloister_serve::protocol::ModelMetadata;
use pyo3::prelude::*;

use crate::arrays::{self, Answer, Array, Given, Request};
use crate::errors::Failure;

#[pyclass(frozen)]
pub struct Model {
    metadata: ModelMetadata,
    model: cloister_engine::Model,
    runner: Mutex<Runner>,
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        key: Option<PathBuf>,
        memory: Option<String>,
        threads: usize,
    ) -> Result<Self, Failure> {
        let budget = memory.map_or(Ok(Bytes::DEFAULT_BUDGET), |text| text.parse());
        let (budget, isa) =
            (budget.map_err(Failure::input)?, isa_from_env().map_err(Failure::input)?);
        let mut runner = Runner::with_threads(budget, isa, usable_threads(threads));
        py.detach(|| {
            let model = local::open(&path, key.as_deref())?;
            if let Some(shapes) = model.description().sample().certain() {
                runner.prepare(&model, &shapes)?;
            }
            let metadata = ModelMetadata::of(&local::model_name(&path), 1, model.description());
            Ok(Self { metadata, model, runner: Mutex::new(runner) })
        })
    }

    /// As JSON, in the form that a server gives it.
    fn metadata(&self) -> String {
        serde_json::json!(self.metadata).to_string()
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<(String, Given)>,
        thresholds: Option<(f64, f64)>,
    ) -> Result<Answer<Array<'py>>, Failure> {
        let (inputs, description) = (arrays::take(inputs)?, self.model.description());
        let answer = py.detach(|| {
            let request = Request::new(inputs, thresholds, (&description.inputs, &self.metadata))?;
            let mut runner = self.runner.lock().unwrap_or_else(PoisonError::into_inner);
            let outputs = runner.run(&self.model, &request.tensors)?;
            let names = description.outputs.iter().map(|port| &port.name[..]);
            Ok::<_, Failure>(request.answer(&self.metadata, names.zip(outputs.iter())))
        })?;
        Ok(arrays::hand_over(py, answer))
    }
}
