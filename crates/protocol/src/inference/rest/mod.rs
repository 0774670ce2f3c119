//! The protocol's REST form: requests in JSON, which binary tensors may follow.

mod binary;
pub mod elements;
pub mod scanner;
#[cfg(test)]
mod tests;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
use cloister_graph::DType;
use serde::{Deserialize, Deserializer, de};

use super::{BinarySize, Datatype, Refusal};

pub use binary::with_binary_tensors;

/// An entry of a request's `inputs`. Every field is optional, because an entry is also parsed when
/// its `data` begins, before its later fields have arrived.
#[derive(Deserialize)]
#[serde(expecting = "an input with a name, a datatype, a shape and data")]
pub struct JsonInput {
    /// The name of the model's input that it is for.
    pub name: Option<String>,
    /// The type of its elements.
    pub datatype: Option<Datatype>,
    /// The length of each axis.
    #[serde(default, deserialize_with = "shape")]
    pub shape: Option<Vec<usize>>,
    /// The index that the scanner put in place of the elements, for [`scanner::InputData::take`].
    pub data: Option<usize>,
    /// The size of its bytes, if they follow the JSON.
    pub parameters: Option<BinarySize>,
}

impl JsonInput {
    /// Returns the name, type and shape, and refuses an input that lacks one of them.
    pub fn described(&self) -> Result<(&str, DType, &[usize]), Refusal> {
        match (&self.name, self.datatype, &self.shape) {
            (Some(name), Some(Datatype(dtype)), Some(shape)) => Ok((name, dtype, shape)),
            _ => Err(Refusal::invalid("each input needs a name, a datatype and a shape")),
        }
    }

    /// The size of its bytes, if they follow the JSON.
    pub fn binary_size(&self) -> Option<usize> {
        self.parameters.as_ref()?.binary_data_size
    }
}

/// The problem with an input that has both or neither of `data` and `binary_data_size`.
pub const NEEDS_DATA_OR_SIZE: &str = "it needs either data or a binary_data_size";

/// Refuses a request with a `Content-Encoding`.
pub fn check_uncompressed(headers: &HeaderMap) -> Result<(), Refusal> {
    match headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        true => Err(Refusal::compressed()),
        false => Ok(()),
    }
}

/// Reads the header `name` as a number, if the request has it.
pub fn length_header(headers: &HeaderMap, name: &str) -> Result<Option<usize>, Refusal> {
    let read = headers.get(name).map(|value| value.to_str().ok()?.parse().ok());
    read.map(|len| len.ok_or_else(|| Refusal::invalid(format!("{name} is not a number"))))
        .transpose()
}

fn shape<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<usize>>, D::Error> {
    Option::deserialize(deserializer).map_err(|error| {
        de::Error::custom(format!("a shape lists the tensor's own lengths: {error}"))
    })
}
