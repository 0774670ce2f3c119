//! Training on one or several owners' sealed data sets, all in memory.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use cloister_graph::{Bytes, DataSet, Recipe};
use cloister_train::{Error, Learner, SealedInput, TrainJob, TrainOptions};
use cloister_vault::{Key, KeyFile, Kind, Reader};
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
    /// Where to write the trained model: sealed under a new key beside it if the name ends in
    /// `.sealed`, and otherwise in ONNX.
    output: String,
    /// Where to write one line of JSON per step.
    log: Option<String>,
    /// Where to write the state after the last step: `NAME.sealed`, with a new key beside it.
    checkpoint: Option<String>,
    /// Such a state, from which to go on.
    resume: Option<InputFile>,
    settings: TrainOptions,
}

/// Where to write the key of the file at `path`, if that is to be sealed.
fn key_path(path: &str) -> Option<String> {
    path.strip_suffix(".sealed").map(|stem| format!("{stem}.key"))
}

impl NativeCall<'_> {
    pub(super) fn train(&mut self, memory: Memory, at: u32, len: u32) -> NativeResult {
        let (request, reserved) =
            (request::<TrainRequest>(&memory, at, len)?, self.natives.reserved);
        let trained = self.prepare(&request).and_then(|(learner, bytes)| {
            let run = |log: &mut dyn Write, state: Option<(&mut Handle, &Key)>| {
                self.create_with_key(&request.output, |output, key| {
                    let mut learner = self.learn(learner, log)?;
                    if let Some((file, key)) = state {
                        learner.save_to(file, "the checkpoint".as_ref(), key)?;
                    }
                    let name = Path::new("the trained model");
                    if key_path(&request.output).is_some() {
                        return Ok(learner.export(output, name, key).map(drop)?);
                    }
                    let sealed = learner.export(Vec::with_capacity(bytes), name, key)?;
                    drop(learner);
                    Ok(cloister_formats::unseal_into(Box::new(sealed), key, output, [name; 2])?)
                })
            };
            let run = |log: &mut dyn Write| match &request.checkpoint {
                Some(path) => self.create_with_key(path, |file, key| run(log, Some((file, key)))),
                None => run(log, None),
            };
            match &request.log {
                Some(log) => create_output(self.wasi, log, |log| run(log)),
                None => run(&mut std::io::sink()),
            }
        });
        self.natives.reserved = reserved;
        trained
    }

    /// Has `write` fill a new file, with a new key. If the file is to be sealed, the key is written
    /// beside it. Neither stays if `write` fails.
    fn create_with_key(
        &self,
        path: &str,
        write: impl FnOnce(&mut Handle, &Key) -> NativeResult,
    ) -> NativeResult {
        let key = Key::generate();
        let create = || create_output(self.wasi, path, |file| write(file, &key));
        let Some(beside) = key_path(path) else { return create() };
        create_output(self.wasi, &beside, |file| {
            let written = writeln!(file, "{}", *KeyFile::Sealing.line(&key));
            written.map_err(|error| invalid(format!("cannot write {beside}: {error}")))?;
            create()
        })
    }

    /// Loads the model and the data sets. Also returns the size of the sealed model.
    fn prepare(&mut self, request: &TrainRequest) -> Result<(Learner, usize), NativeError> {
        let (TrainRequest { model, data, validation, settings, .. }, mut examples, mut outputs) =
            (request, 0_u64, 0);
        if data.is_empty() {
            return Err(invalid("name at least one sealed data set in `data`"));
        }
        if request.checkpoint.as_deref().is_some_and(|path| key_path(path).is_none()) {
            return Err(invalid("end `checkpoint` in .sealed"));
        }
        let imported = model.import(self.wasi)?;
        if imported.model.language.is_some() && key_path(&request.output).is_none() {
            return Err(invalid("a language model has no form in ONNX; end `output` in .sealed"));
        }
        let (mut has_unscaled_pixels, mut recipe) = (false, None);
        for file in data {
            let SealedInput { blob, path, key } = file.source(self.wasi)?;
            let set = DataSet::decode(&Reader::of(blob, &path, &key, Kind::Data)?.1);
            let set = set.map_err(|problem| invalid(format!("{}: {problem}", path.display())))?;
            has_unscaled_pixels |= set.has_pixels() && set.scale.is_none();
            imported.check_data(&set, settings.new_head).map_err(invalid)?;
            recipe = set.text.as_ref().map(|_| Recipe::for_text());
            let own = set.target.outputs().unwrap_or(0);
            (examples, outputs) = (examples.saturating_add(set.count), outputs.max(own));
        }
        let start =
            imported.prepare_to_train(settings.new_head.then_some((outputs, settings.seed)))?;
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
            settings.resolve(recipe.as_ref(), examples)?,
        )?;
        if settings.new_head {
            job.check_new_head()?;
        }
        self.natives.runner = None;
        let room = Bytes(self.natives.make_room(0)?);
        let mut learner = match Learner::in_memory(job, room, self.natives.isa) {
            Err(Error::Budget { needed, .. }) => return Err(self.natives.too_small(needed.0)),
            learner => learner?,
        };
        let Some(state) = &request.resume else { return Ok((learner, bytes)) };
        match learner.resume(state.source(self.wasi)?) {
            Err(Error::OtherRun { difference, .. }) => {
                Err(invalid(format!("{} is of a run with {difference}", state.path())))
            }
            resumed => Ok(resumed.map(|()| (learner, bytes))?),
        }
    }

    fn learn(&self, mut learner: Learner, log: &mut dyn Write) -> Result<Learner, NativeError> {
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
        Ok(learner)
    }
}
