//! Requests in JSON, with or without binary tensors after it.

mod binary;
pub mod elements;
pub mod scanner;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
pub use binary::with_binary_tensors;
use cloister_graph::DType;
use serde::{Deserialize, Deserializer, de};

use super::{BinarySize, Datatype, Refusal};

#[derive(Deserialize)]
#[serde(expecting = "an input with a name, a datatype, a shape and data")]
pub struct Input {
    pub name: Option<String>,
    pub datatype: Option<Datatype>,
    #[serde(default, deserialize_with = "shape")]
    pub shape: Option<Vec<usize>>,
    /// The number that the scanner has given it.
    pub data: Option<usize>,
    pub parameters: Option<BinarySize>,
}

impl Input {
    /// Its name, type and shape.
    pub fn described(&self) -> Result<(&str, DType, &[usize]), Refusal> {
        match (&self.name, self.datatype, &self.shape) {
            (Some(name), Some(Datatype(dtype)), Some(shape)) => Ok((name, dtype, shape)),
            _ => Err(Refusal::invalid("each input needs a name, a datatype and a shape")),
        }
    }

    pub fn binary_size(&self) -> Option<usize> {
        self.parameters.as_ref()?.binary_data_size
    }
}

pub const EITHER: &str = "it needs either data or a binary_data_size";

pub fn wrong(input: &str, problem: impl ToString) -> Refusal {
    Refusal::invalid(format!("input {input:?}: {}", problem.to_string()))
}

pub fn check_uncompressed(headers: &HeaderMap) -> Result<(), Refusal> {
    match headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        true => Err(Refusal::compressed()),
        false => Ok(()),
    }
}

pub fn length(headers: &HeaderMap, name: &str) -> Result<Option<usize>, Refusal> {
    let read = headers.get(name).map(|value| value.to_str().ok()?.parse().ok());
    read.map(|len| len.ok_or_else(|| Refusal::invalid(format!("{name} is not a number"))))
        .transpose()
}

fn shape<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<usize>>, D::Error> {
    Option::deserialize(deserializer).map_err(|error| {
        de::Error::custom(format!("a shape lists the tensor's own lengths: {error}"))
    })
}
