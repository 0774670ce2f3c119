//! Tensors cross the boundary as a type's name, a shape and bytes.

use std::path::PathBuf;

use cloister_client::inputs::Inputs;
use cloister_graph::{DType, Port, Preprocess, Tensor, View};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::Failure;

#[derive(FromPyObject)]
pub enum Given<'py> {
    Array((String, Vec<usize>, PyReadonlyArray1<'py, u8>)),
    File(PathBuf),
}

/// An input that no longer needs the GIL.
pub enum Owned {
    Tensor(Tensor),
    File(PathBuf),
}

/// A name, a type, a shape and bytes.
pub type Output<Bytes> = (String, &'static str, Vec<usize>, Bytes);
pub type Outputs<'py> = Vec<Output<Bound<'py, PyArray1<u8>>>>;

pub fn take(inputs: Vec<(String, Given)>) -> Result<Vec<(String, Owned)>, Failure> {
    let own = |(name, given)| match given {
        Given::File(path) => Ok((name, Owned::File(path))),
        Given::Array((dtype, shape, bytes)) => {
            let known = DType::ALL.into_iter().find(|known| known.name() == dtype);
            let wrong = || Failure::input(format!("input {name:?} has the wrong type: {dtype}"));
            let bytes = bytes.as_slice().map_err(Failure::input)?;
            let tensor = Tensor::from_bytes(known.ok_or_else(wrong)?, shape, bytes);
            Ok((name, Owned::Tensor(tensor.map_err(Failure::input)?)))
        }
    };
    inputs.into_iter().map(own).collect()
}

/// The tensors in the model's order, and any warnings.
pub fn arrange(
    given: Vec<(String, Owned)>,
    ports: &[Port],
    preprocess: Option<&Preprocess>,
) -> Result<(Vec<Tensor>, Vec<String>), Failure> {
    let mut inputs = Inputs::new(ports, preprocess);
    for (name, input) in given {
        match input {
            Owned::Tensor(tensor) => inputs.add(&name, tensor)?,
            Owned::File(path) => inputs.add_file(Some(&name), &path)?,
        }
    }
    Ok((inputs.finish()?, inputs.warnings))
}

/// NumPy has no `bfloat16`, so that is widened.
pub fn copy(name: &str, view: View) -> Output<Vec<u8>> {
    if view.dtype == DType::Bfloat16 {
        return copy(name, view.cast(DType::Float32).view());
    }
    (name.to_owned(), view.dtype.name(), view.shape.to_vec(), view.bytes.to_vec())
}

pub fn hand_over(py: Python<'_>, outputs: Vec<Output<Vec<u8>>>) -> Outputs<'_> {
    let array = |(name, dtype, shape, bytes)| (name, dtype, shape, PyArray1::from_vec(py, bytes));
    outputs.into_iter().map(array).collect()
}
