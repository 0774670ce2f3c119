//! `cloister._native`. The package in `python/cloister` gives it its public face and its types.
//!
//! Whatever may take long runs without the GIL, through the module `interrupt`.

#![warn(missing_docs)]

mod arrays;
mod deploy;
mod errors;
mod generation;
mod interrupt;
mod jobs;
mod model;
mod process;
mod receipts;
mod rows;
mod service;
mod text;
mod training;

use std::ffi::OsString;
use std::path::PathBuf;

use cloister_owner::local::{ImportOptions, PoolingOptions, SealOptions};
use errors::Failure;
use pyo3::prelude::*;

#[pyfunction]
fn seal(
    py: Python,
    model: PathBuf,
    destination: (Option<PathBuf>, Option<PathBuf>, String),
    extras: ([Option<PathBuf>; 4], Option<String>),
    bounds: Vec<(String, usize)>,
    language: (Option<String>, Option<usize>, Option<usize>),
    pooling: (Option<String>, bool),
) -> Result<PathBuf, Failure> {
    let ((output, key, cipher), ([weights, labels, preprocess, columns], boxes)) =
        (destination, extras);
    let boxes = boxes.map(|format| format.parse()).transpose().map_err(Failure::input)?;
    let to = SealOptions { output, key, cipher: cipher.parse().map_err(Failure::input)? };
    let (quantize, context, pad_tokens) = language;
    let quantize = quantize.map(|name| name.parse()).transpose().map_err(Failure::input)?;
    let mode = pooling.0.map(|name| name.parse()).transpose();
    let mode = mode.map_err(|error| Failure::input(format!("pooling is wrong: {error}")))?;
    let pooling = PoolingOptions { mode, normalizes: pooling.1 };
    let import = ImportOptions {
        weights,
        labels,
        preprocess,
        columns,
        boxes,
        bounds,
        quantize,
        context,
        pad_tokens,
        pooling,
    };
    let sealed = interrupt::compute(py, move || import.seal(&model, &to, |_, _| {}))?;
    Ok(sealed.path)
}

/// Returns a warning and a note, if there are any.
#[pyfunction]
fn unseal(
    py: Python,
    sealed: PathBuf,
    output: PathBuf,
    key: Option<PathBuf>,
    adapter: bool,
) -> Result<(Option<&'static str>, Option<&'static str>), Failure> {
    let work = move || cloister_owner::unseal::unseal(&sealed, key.as_deref(), &output, adapter);
    interrupt::compute(py, work).map(|unsealed| (unsealed.warning(), unsealed.note()))
}

#[pyfunction]
#[pyo3(name = "main")]
fn command_line(py: Python, arguments: Vec<OsString>, itself: Vec<OsString>) -> u8 {
    py.detach(|| cloister_cli::main(arguments, itself))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("SIMULATION_WARNING", cloister_client::SIMULATION_WARNING)?;
    module.add_function(wrap_pyfunction!(seal, module)?)?;
    module.add_function(wrap_pyfunction!(unseal, module)?)?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_function(wrap_pyfunction!(deploy::deploy, module)?)?;
    module.add_function(wrap_pyfunction!(training::seal_data, module)?)?;
    module.add_function(wrap_pyfunction!(training::train, module)?)?;
    module.add_function(wrap_pyfunction!(generation::finish_answers, module)?)?;
    module.add_function(wrap_pyfunction!(receipts::check_receipt, module)?)?;
    jobs::add_to(module)?;
    module.add_class::<receipts::Record>()?;
    module.add_class::<generation::LocalAnswer>()?;
    module.add_class::<generation::RemoteAnswer>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<service::Cancellation>()?;
    module.add_class::<service::Service>()
}
