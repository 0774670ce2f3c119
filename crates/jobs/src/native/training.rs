//! Training on one or several owners' sealed data sets, all in memory.

use std::io::Write;
use std::time::Instant;

use cloister_graph::{Bytes, DataSet};
use cloister_train::{Error, Learner, SealedInput, TrainJob, TrainOptions};
use cloister_vault::{Key, Kind, Reader};
use serde::Deserialize;

use super::sealed::InputFile;
use super::{ErrorCode, NativeCall, NativeError, NativeResult, create_output, invalid, request};
use crate::abi::Memory;
use crate::files::Handle;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TrainRequest {
    model: InputFile,
    data: Vec<InputFile>,
    #[serde(default)]
    validation: Vec<InputFile>,
    /// Where to write the trained model, in ONNX.
    output: String,
    /// Where to write one line of JSON per step.
    log: Option<String>,
    settings: TrainOptions,
}

impl NativeCall<'_> {
    pub(super) fn train(&mut self, memory: Memory, at: u32, len: u32) -> NativeResult {
        let (request, reserved) =
            (request::<TrainRequest>(&memory, at, len)?, self.natives.reserved);
        let trained = self.prepare(&request).and_then(|(learner, bytes)| {
            create_output(self.wasi, &request.output, |output| match &request.log {
                Some(log) => {
                    create_output(self.wasi, log, |log| self.learn(learner, (output, bytes), log))
                }
                None => self.learn(learner, (output, bytes), &mut std::io::sink()),
            })
        });
        self.natives.reserved = reserved;
        trained
    }

    /// Loads the model and the data sets. Also returns the size of the sealed model.
    fn prepare(&mut self, request: &TrainRequest) -> Result<(Learner, usize), NativeError> {
        let (TrainRequest { model, data, validation, settings, .. }, mut examples, mut outputs) =
            (request, 0_u64, 0);
        if data.is_empty() {
            return Err(invalid("name at least one sealed data set in `data`"));
        }
        let mut has_unscaled_pixels = false;
        for file in data {
            let SealedInput { blob, path, key } = file.source(self.wasi)?;
            let set = DataSet::decode(&Reader::of(blob, &path, &key, Kind::Data)?.1);
            let set = set.map_err(|problem| invalid(format!("{}: {problem}", path.display())))?;
            has_unscaled_pixels |= set.has_pixels() && set.scale.is_none();
            let own = set.target.outputs().unwrap_or(0);
            (examples, outputs) = (examples.saturating_add(set.count), outputs.max(own));
        }
        let start = model
            .import(self.wasi)?
            .prepare_to_train(settings.new_head.then_some((outputs, settings.seed)))?;
        let takes_images = start.model.inputs.iter().any(|port| port.shape.len() == 4);
        if has_unscaled_pixels && takes_images && start.model.preprocess.is_none() {
            return Err(invalid(
                "the data are pixels, and the model does not say how to prepare them; seal the \
                 model with --preprocess, or the data with --scale",
            ));
        }
        let (start, bytes) = self.natives.seal(&start, model.path().as_ref())?;
        // Reserve the same again for the trained model.
        self.natives.reserve(bytes)?;
        let sources = |files: &Vec<InputFile>| {
            files.iter().map(|file| file.source(self.wasi)).collect::<Result<_, _>>()
        };
        let job = TrainJob::pooled(
            start,
            vec![sources(data)?, sources(validation)?],
            settings.resolve(None, examples)?,
        )?;
        self.natives.runner = None;
        match Learner::in_memory(job, Bytes(self.natives.make_room(0)?), self.natives.isa) {
            Err(Error::Budget { needed, .. }) => Err(self.natives.too_small(needed.0)),
            learner => Ok((learner?, bytes)),
        }
    }

    fn learn(
        &self,
        mut learner: Learner,
        (output, bytes): (&mut Handle, usize),
        log: &mut dyn Write,
    ) -> NativeResult {
        let failed = |problem: String| NativeError(ErrorCode::Runtime, problem);
        while let Some(progress) = learner.step(None)? {
            let line = serde_json::json!(progress).to_string() + "\n";
            log.write_all(line.as_bytes())
                .map_err(|error| failed(format!("cannot write the log: {error}")))?;
            if !progress.score.loss.is_finite() {
                return Err(failed(format!(
                    "the loss is not finite at step {}; lower `lr`, or scale the data",
                    progress.step
                )));
            } else if Instant::now() >= self.wasi.deadline
                || cloister_vault::cancel::check().is_err()
            {
                return Err(failed(format!("the run's time was up at step {}", progress.step)));
            }
        }
        let (key, name) = (Key::generate(), "the trained model".as_ref());
        let sealed = learner.export(Vec::with_capacity(bytes), name, &key)?;
        drop(learner);
        Ok(cloister_formats::unseal_into(Box::new(sealed), &key, output, [name; 2])?)
    }
}
