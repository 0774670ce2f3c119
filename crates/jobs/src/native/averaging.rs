//! The weighted mean of ONNX models.

use std::sync::Arc;

use cloister_formats::WeightedModel;
use serde::Deserialize;

use super::{NativeCall, NativeError, NativeResult, create_output, open, request};
use crate::abi::Memory;

/// The memory that each model takes: a piece of its weights, and a read buffer.
const BYTES_PER_MODEL: usize = 160 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AverageRequest {
    models: Vec<ModelEntry>,
    output: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelEntry {
    file: String,
    weight: Option<f64>,
}

impl NativeCall<'_> {
    pub(super) fn average(&mut self, memory: Memory, at: u32, len: u32) -> NativeResult {
        let AverageRequest { models, output } = request(&memory, at, len)?;
        self.natives.make_room(models.len() * BYTES_PER_MODEL)?;
        let open_model = |ModelEntry { file, weight }| -> Result<WeightedModel, NativeError> {
            Ok(WeightedModel {
                blob: Arc::new(open(self.wasi, &file)?),
                path: file.into(),
                weight: weight.unwrap_or(1.0),
            })
        };
        let models = models.into_iter().map(open_model).collect::<Result<_, _>>()?;
        create_output(self.wasi, &output, |sink| {
            Ok(cloister_formats::average(models, sink, output.as_ref())?)
        })
    }
}
