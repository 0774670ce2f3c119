use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use cloister_client::local;
use cloister_engine::{Bytes, Runner, isa_from_env};
use cloister_serve::protocol::ModelMetadata;
use pyo3::prelude::*;

use crate::arrays::{self, Given, Outputs};
use crate::errors::Failure;

#[pyclass(frozen)]
pub struct Model {
    name: String,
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
    ) -> Result<Self, Failure> {
        let budget = memory.map_or(Ok(Bytes::DEFAULT_BUDGET), |text| text.parse());
        let mut runner =
            Runner::new(budget.map_err(Failure::input)?, isa_from_env().map_err(Failure::input)?);
        py.detach(|| {
            let model = local::open(&path, key.as_deref())?;
            if let Some(shapes) = model.description().sample().certain() {
                runner.prepare(&model, &shapes)?;
            }
            Ok(Self { name: local::model_name(&path), model, runner: Mutex::new(runner) })
        })
    }

    /// As JSON, in the form that a server gives it.
    fn metadata(&self) -> String {
        serde_json::json!(ModelMetadata::of(&self.name, 1, self.model.description())).to_string()
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<(String, Given)>,
    ) -> Result<(Outputs<'py>, Vec<String>), Failure> {
        let (inputs, description) = (arrays::take(inputs)?, self.model.description());
        let (outputs, warnings) = py.detach(|| {
            let (tensors, warnings) =
                arrays::arrange(inputs, &description.inputs, description.preprocess.as_ref())?;
            let mut runner = self.runner.lock().unwrap_or_else(PoisonError::into_inner);
            let outputs = description.outputs.iter().zip(runner.run(&self.model, &tensors)?.iter());
            Ok::<_, Failure>((
                outputs.map(|(port, view)| arrays::copy(&port.name, view)).collect(),
                warnings,
            ))
        })?;
        Ok((arrays::hand_over(py, outputs), warnings))
    }
}
