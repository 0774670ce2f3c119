//! Rewriting a request so that all of its tensors are binary, for the proxy.

use axum::http::HeaderMap;
use bytes::Bytes;
use cloister_graph::DType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::elements::Expected;
use super::scanner::{Scanner, invalid};
use super::{EITHER, Input, check_uncompressed, length, wrong};
use crate::inference::{JSON_LENGTH_HEADER, Refusal};

/// The same inference request, with a length that does not depend on the values of its tensors.
/// It sets the length of the JSON in `headers`.
pub fn with_binary_tensors(headers: &mut HeaderMap, body: Bytes) -> Result<Bytes, Refusal> {
    check_uncompressed(headers)?;
    let json_len = length(headers, JSON_LENGTH_HEADER)?.unwrap_or(body.len());
    let (mut text, mut binary) = body.split_at(json_len.min(body.len()));
    let mut scanner = Scanner::default();
    while let Some(Input { datatype, .. }) = scanner.feed(&mut text)? {
        let dtype = datatype.map_or(DType::Float64, |stated| stated.0);
        scanner.begin(Expected { dtype, likely: 0, most: usize::MAX });
    }

    let ((mut request, mut data), mut tensors) = (scanner.finish::<Value>()?, Vec::new());
    let entries = request["inputs"].as_array_mut().ok_or_else(|| invalid("inputs is no list"))?;
    for entry in entries {
        let input = Input::deserialize(&*entry).map_err(invalid)?;
        let (name, dtype, shape) = input.described()?;
        match (input.data, input.binary_size(), entry.as_object_mut()) {
            (Some(number), None, Some(fields)) => {
                let tensor = data.take(number)?.into_tensor(dtype, shape.into());
                let tensor = tensor.map_err(|problem| wrong(name, problem))?;
                fields.shift_remove("data");
                fields
                    .insert("parameters".into(), json!({"binary_data_size": tensor.bytes().len()}));
                tensors.extend_from_slice(tensor.bytes());
            }
            (None, Some(size), _) => {
                let missing = || wrong(name, format!("its {size} bytes did not arrive"));
                tensors.extend_from_slice(binary.split_off(..size).ok_or_else(missing)?);
            }
            _ => return Err(wrong(name, EITHER)),
        }
    }
    let json = request.to_string();
    headers.insert(JSON_LENGTH_HEADER, json.len().into());
    Ok([json.as_bytes(), &tensors, binary].concat().into())
}
