//! Training on one or several owners' sealed data sets, all in memory.

use std::io::Write;
use std::time::Instant;

use cloister_graph::{Bytes, DataSet, Target};
use cloister_train::{Error, Job, Learner, Source, TrainOptions};
use cloister_vault::{Key, Kind, Reader};
use serde::Deserialize;

use super::sealed::Named;
use super::{Code, Done, Failure, invalid, produce, request};
use crate::files::Handle;
use crate::sandbox::Guest;
use crate::wasi::Memory;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    model: Named,
    data: Vec<Named>,
    #[serde(default)]
    validation: Vec<Named>,
    /// The trained model, in ONNX.
    output: String,
    /// A line of JSON for each step.
    log: Option<String>,
    settings: TrainOptions,
}

impl Guest {
    pub(super) fn train(&mut self, memory: Memory, at: u32, len: u32) -> Done {
        let (request, held) = (request::<Request>(&memory, at, len)?, self.natives.held);
        let trained = self.prepare(&request).and_then(|(learner, bytes)| {
            produce(&self.wasi, &request.output, |output| match &request.log {
                Some(log) => {
                    produce(&self.wasi, log, |log| self.learn(learner, (output, bytes), log))
                }
                None => self.learn(learner, (output, bytes), &mut std::io::sink()),
            })
        });
        self.natives.held = held;
        trained
    }

    /// Also gives the bytes of the sealed model.
    fn prepare(&mut self, request: &Request) -> Result<(Learner, usize), Failure> {
        let (Request { model, data, validation, settings, .. }, mut examples, mut outputs) =
            (request, 0_u64, 0);
        if data.is_empty() {
            return Err(invalid("name at least one sealed data set in `data`"));
        }
        for file in data {
            let Source { blob, path, key } = file.source(&self.wasi)?;
            let set = DataSet::decode(&Reader::of(blob, &path, &key, Kind::Data)?.1);
            let set = set.map_err(|problem| invalid(format!("{}: {problem}", path.display())))?;
            let (Target::Class(own) | Target::Values(own)) = set.target;
            (examples, outputs) = (examples.saturating_add(set.count), outputs.max(own));
        }
        let start = model
            .draft(&self.wasi)?
            .prepare_to_train(settings.new_head.then_some((outputs, settings.seed)))?;
        let (start, bytes) = self.natives.seal(&start, model.path().as_ref())?;
        // The result is as large again.
        self.natives.hold(bytes)?;
        let sources = |files: &Vec<Named>| {
            files.iter().map(|file| file.source(&self.wasi)).collect::<Result<_, _>>()
        };
        let job = Job::pooled(
            start,
            vec![sources(data)?, sources(validation)?],
            settings.settle(None, examples)?,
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
    ) -> Done {
        let failed = |problem: String| Failure(Code::Runtime, problem);
        while let Some(progress) = learner.step()? {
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
