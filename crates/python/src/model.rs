//! `cloister.Model`, which runs a sealed model in this process.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use cloister_engine::{Isa, Runner, isa_from_env, usable_threads};
use cloister_graph::Bytes;
use cloister_owner::local;
use cloister_protocol::inference::ModelMetadata;
use pyo3::prelude::*;

use crate::arrays::{self, Answer, Array, CallOptions, OwnedInput, PyInput, Request};
use crate::errors::Failure;
use crate::interrupt::compute;
use crate::process::PerProcess;

/// A run that takes less than this stays on the caller's thread. Ctrl-C still seems prompt, and
/// starting a thread would slow the run.
const SHORT: Duration = Duration::from_millis(100);
/// How many sets of shapes are remembered as short.
const MAX_SHORT: usize = 64;

#[pyclass(frozen)]
pub struct Model {
    opened: Arc<Opened>,
    budget: Bytes,
    isa: Isa,
    threads: usize,
    runner_state: PerProcess<Mutex<RunnerState>>,
}

struct Opened {
    metadata: ModelMetadata,
    model: cloister_engine::Model,
}

/// The state that one call at a time may use.
struct RunnerState {
    runner: Runner,
    /// The shapes of inputs whose last run was short, newest last.
    short: Vec<Shapes>,
}

struct Call {
    opened: Arc<Opened>,
    inputs: Vec<(String, OwnedInput)>,
    shapes: Shapes,
    options: CallOptions,
}

/// Each input's name and shape. A file has no shape yet.
type Shapes = Vec<(String, Option<Vec<usize>>)>;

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
        let threads = usable_threads(threads);
        compute(py, move || {
            let mut runner = Runner::with_threads(budget, isa, threads);
            let model = local::open(&path, key.as_deref())?;
            if let Some(shapes) = model.description().sample().certain() {
                runner.prepare(&model, &shapes)?;
            }
            let metadata = ModelMetadata::of(&local::model_name(&path), 1, model.description());
            let (opened, runner_state) =
                (Arc::new(Opened { metadata, model }), PerProcess::new(RunnerState::with(runner)));
            Ok::<_, Failure>(Self { opened, budget, isa, threads, runner_state })
        })
    }

    /// The metadata as JSON, in the form that a server gives it.
    fn metadata(&self) -> String {
        serde_json::json!(self.opened.metadata).to_string()
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<(String, PyInput)>,
        options: CallOptions,
    ) -> Result<Answer<Array<'py>>, Failure> {
        let (inputs, opened, runner_state) =
            (arrays::take(&inputs)?, self.opened.clone(), self.runner_state(py));
        let shapes: Shapes =
            inputs.iter().map(|(name, input)| (name.clone(), input.shape())).collect();
        let mut call = Call { opened, inputs, shapes, options };
        let at_once = || {
            let mut state =
                runner_state.try_lock().ok().filter(|state| state.short.contains(&call.shapes))?;
            Some(call.request().and_then(|request| call.run(&mut state, request)))
        };
        let answer = py.detach(at_once).unwrap_or_else(|| {
            compute(py, move || {
                let request = call.request()?;
                call.run(&mut runner_state.lock().unwrap_or_else(PoisonError::into_inner), request)
            })
        });
        Ok(arrays::hand_over(py, answer?))
    }
}

impl Model {
    /// A forked process keeps a runner that was idle and has no threads, and so shares its weights.
    fn runner_state(&self, py: Python) -> Arc<Mutex<RunnerState>> {
        let Ok(runner_state) = self.runner_state.get(py, |inherited| {
            if self.threads == 1 && inherited.try_lock().is_ok() {
                return Ok::<_, Infallible>(inherited.clone());
            }
            Ok(Arc::new(RunnerState::with(Runner::with_threads(
                self.budget,
                self.isa,
                self.threads,
            ))))
        });
        runner_state
    }
}

impl RunnerState {
    fn with(runner: Runner) -> Mutex<Self> {
        Mutex::new(Self { runner, short: Vec::new() })
    }
}

impl Call {
    /// Takes the inputs.
    fn request(&mut self) -> Result<Request, Failure> {
        let Opened { metadata, model } = &*self.opened;
        let inputs = std::mem::take(&mut self.inputs);
        Request::new(inputs, &self.options, (&model.description().inputs, metadata))
    }

    fn run(&self, state: &mut RunnerState, request: Request) -> Result<Answer<Vec<u8>>, Failure> {
        let (Opened { metadata, model }, RunnerState { runner, short }) = (&*self.opened, state);
        short.retain(|known| *known != self.shapes);
        let start = Instant::now();
        let outputs = runner.run(model, &request.tensors)?;
        // A file's shape is not known in advance.
        if start.elapsed() < SHORT && self.shapes.iter().all(|(_, shape)| shape.is_some()) {
            short.drain(..short.len().saturating_sub(MAX_SHORT - 1));
            short.push(self.shapes.clone());
        }
        let names = model.description().outputs.iter().map(|port| &port.name[..]);
        Ok(request.answer(metadata, names.zip(outputs.iter())))
    }
}
