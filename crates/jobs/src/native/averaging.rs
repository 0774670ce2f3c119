//! The weighted mean of ONNX models.

use std::sync::Arc;

use cloister_formats::Share;
use serde::Deserialize;

use super::{Done, Failure, open, produce, request};
use crate::sandbox::Guest;
use crate::wasi::Memory;

/// For each model: a piece of its weights, and the buffer that it is read through.
const SHARE_BYTES: usize = 160 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    models: Vec<Entry>,
    output: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    file: String,
    weight: Option<f64>,
}

impl Guest {
    pub(super) fn average(&mut self, memory: Memory, at: u32, len: u32) -> Done {
        let Request { models, output } = request(&memory, at, len)?;
        self.natives.make_room(models.len() * SHARE_BYTES)?;
        let share = |Entry { file, weight }| -> Result<Share, Failure> {
            Ok(Share {
                blob: Arc::new(open(&self.wasi, &file)?),
                path: file.into(),
                weight: weight.unwrap_or(1.0),
            })
        };
        let shares = models.into_iter().map(share).collect::<Result<_, _>>()?;
        produce(&self.wasi, &output, |sink| {
            Ok(cloister_formats::average(shares, sink, output.as_ref())?)
        })
    }
}
