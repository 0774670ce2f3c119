//! `cloister.seal_data` and `cloister.train`.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};

use cloister_engine::{isa_from_env, usable_threads};
use cloister_graph::Bytes;
use cloister_media::data::Options;
use cloister_owner::data::DataFiles;
use cloister_owner::local::{ImportOptions, SealOptions};
use cloister_owner::training::{TrainRequest, describe};
use cloister_owner::{Error, data};
use cloister_train::HostOptions;
use cloister_vault::cancel;
use pyo3::prelude::*;
use serde_json::json;

use crate::errors::Failure;
use crate::interrupt::{compute, compute_and_report};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SealDataOptions {
    targets: Option<PathBuf>,
    output: Option<PathBuf>,
    key: Option<PathBuf>,
    cipher: String,
    labels: Option<PathBuf>,
    regression: bool,
    scale: Option<f64>,
    split: Option<String>,
    target: Vec<String>,
    drop: Vec<String>,
    keep: Vec<String>,
    categorical: Vec<String>,
    size: Option<[u32; 2]>,
    channels: Option<usize>,
    header: Option<bool>,
    skip_lines: Vec<u64>,
    decimal: Option<String>,
    model: Option<PathBuf>,
    model_key: Option<PathBuf>,
    weights: Option<PathBuf>,
    text: Vec<String>,
    length: Option<usize>,
    truncate: bool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct TrainPaths {
    model: Option<PathBuf>,
    data: PathBuf,
    state: PathBuf,
    output: PathBuf,
    validation: Option<PathBuf>,
    key: Option<PathBuf>,
    model_key: Option<PathBuf>,
    data_key: Option<PathBuf>,
    weights: Option<PathBuf>,
    labels: Option<PathBuf>,
    preprocess: Option<PathBuf>,
    plot: Option<PathBuf>,
}

/// The memory budget, the threads, and the steps between checkpoints.
type HostArguments = (Option<String>, Option<usize>, u64);

/// Returns the sealed file, and notes for its owner to check.
#[pyfunction]
pub fn seal_data(
    py: Python,
    source: PathBuf,
    sealing: SealDataOptions,
) -> Result<(PathBuf, Vec<String>), Failure> {
    let SealDataOptions {
        targets,
        output,
        key,
        cipher,
        labels,
        regression,
        scale,
        split,
        target,
        drop,
        keep,
        categorical,
        size,
        channels,
        header,
        skip_lines,
        decimal,
        model,
        model_key,
        weights,
        text,
        length,
        truncate,
    } = sealing;
    let files = DataFiles { labels, model, model_key, weights };
    let to = SealOptions { output, key, cipher: cipher.parse().map_err(Failure::input)? };
    let options = Options {
        targets,
        regression,
        scale,
        split,
        target,
        drop,
        keep,
        categorical,
        size,
        channels,
        text,
        length,
        truncate,
        layout: crate::rows::layout((header, skip_lines, decimal))?,
        ..Options::default()
    };
    let seal = move || data::seal(&source, options, &files, &to, |_, _| {});
    compute(py, seal).map(|sealed| (sealed.path.clone(), sealed.notes()))
}

/// The hyperparameters, each step's progress and the result are passed as JSON.
#[pyfunction]
pub fn train(
    py: Python,
    paths: TrainPaths,
    recipe: (String, Vec<(String, usize)>),
    host: HostArguments,
    on_step: Option<Bound<PyAny>>,
) -> Result<String, Failure> {
    let TrainPaths {
        model,
        data,
        state,
        output,
        validation,
        key,
        model_key,
        data_key,
        weights,
        labels,
        preprocess,
        plot,
    } = paths;
    let ((options, bounds), (memory, threads, mirror_every)) = (recipe, host);
    let is_observed = on_step.is_some();
    let work = move |steps: Sender<(String, Sender<()>)>| {
        let options = serde_json::from_str(&options)
            .map_err(|error| Error::input(error).context("a setting is out of range"))?;
        let memory =
            memory.map_or(Ok(Bytes::DEFAULT_BUDGET), |text| text.parse()).map_err(Error::input)?;
        let (threads, isa) =
            (usable_threads(threads.unwrap_or(usize::MAX)), isa_from_env().map_err(Error::input)?);
        let import = ImportOptions { weights, labels, preprocess, bounds, ..Default::default() };
        let request =
            TrainRequest { model, model_key, import, data, validation, data_key, options };
        let training = request.open(
            HostOptions { state, output, memory, threads, isa, mirror_every },
            key.as_deref(),
            plot,
        )?;
        let baseline = training.baseline;
        let outcome = training.run(|progress| {
            cancel::check().map_err(Error::input)?;
            if is_observed {
                // The step is saved only once the callback has returned.
                let (answer, answered) = mpsc::channel();
                let _ = steps.send((json!(progress).to_string(), answer));
                answered.recv().map_err(Error::input)?;
            }
            Ok(())
        })?;
        Ok::<_, Error>((baseline.warning(&outcome.report), outcome))
    };
    let (warning, outcome) = compute_and_report(py, work, |(step, answer)| {
        on_step.iter().try_for_each(|on_step| on_step.call1((&step,)).map(drop))?;
        let _ = answer.send(());
        Ok(())
    })?;
    let mut result = describe(&outcome.report);
    (result["resumed_at"], result["history"]) =
        (json!(outcome.resumed_at), json!(outcome.report.points().collect::<Vec<_>>()));
    result["warning"] = json!(warning);
    Ok(result.to_string())
}
