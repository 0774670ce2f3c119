//! Loads and saves the parameters and the optimizer's state, as sections of sealed files.

use std::io::Write;
use std::path::Path;

use cloister_graph::Origin;
use cloister_vault::{Key, Kind, Reader, Writer};
use ring::digest::{Context, SHA256};

use super::{Learner, TrainJob};
use crate::checkpoint::Checkpoint;
use crate::program::{NONE, Shard};
use crate::{Error, Report};

/// One section of a checkpoint: a parameter's values, or one of its optimizer moments.
struct StoredTensor<'a> {
    shards: &'a [Shard],
    /// The index into each shard's `tiles`.
    which: usize,
}

impl TrainJob {
    /// The tensors that a step changes, in the order in which they follow the report in a
    /// checkpoint.
    fn checkpointed_tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        let parameters = self.network.parameters.iter().zip(&self.persistent.shards);
        parameters
            .filter(|(parameter, _)| self.network.layers[parameter.layer].is_trainable)
            .flat_map(|(_, shards)| {
                (0..3)
                    .filter(|&which| shards[0].tiles[which] != NONE)
                    .map(|which| StoredTensor { shards, which })
            })
    }

    /// The length in bytes of each section of a checkpoint.
    pub(super) fn checkpoint_sections(&self) -> Vec<u64> {
        let tensor_lens = self
            .checkpointed_tensors()
            .map(|tensor| tensor.shards.iter().map(|shard| 4 * shard.stored).sum());
        [Report::new(self.settings.steps).encode().len()]
            .into_iter()
            .chain(tensor_lens)
            .map(|len| len as u64)
            .collect()
    }
}

impl Learner {
    /// Loads the `last` checkpoint, or else the initial weights with zeroed moments. Frozen layers
    /// always come from the initial model.
    pub(super) fn restore(&mut self, last: Option<&Reader>) -> Result<(), Error> {
        let (job, mut buffer) = (&self.job, self.job.buffer());
        let mut load = |tensor: StoredTensor, from: Option<(&Reader, usize)>| {
            let mut start = 0;
            tensor.shards.iter().try_for_each(|shard| {
                let at = start;
                start += 4 * shard.stored as u64;
                self.executor.set(shard.tiles[tensor.which], |bytes| match from {
                    Some((reader, section)) => Ok(reader.read_range(
                        section,
                        at,
                        &mut bytes[..4 * shard.stored],
                        &mut buffer,
                    )?),
                    None => Ok(()),
                })
            })
        };
        for (tensor, section) in job
            .checkpointed_tensors()
            .zip(1..)
            .filter(|(tensor, _)| last.is_some() || tensor.which > 0)
        {
            load(tensor, last.map(|reader| (reader, section)))?;
        }
        for (parameter, shards) in job.network.parameters.iter().zip(&job.persistent.shards) {
            if last.is_none() || !job.network.layers[parameter.layer].is_trainable {
                load(StoredTensor { shards, which: 0 }, Some((&job.start, parameter.section)))?;
            }
        }
        Ok(())
    }

    /// Loads the checkpoint's report. Returns `false` if it is malformed.
    pub(super) fn restore_report(&mut self, last: &Reader) -> Result<bool, Error> {
        let (steps, most) = (self.job.settings.steps, self.report.encode().len() as u64);
        let Some(len) = last.section_lens().next().filter(|&len| len <= most) else {
            return Ok(false);
        };
        let mut bytes = vec![0; len as usize];
        last.read(0, 0, &mut bytes)?;
        let report = Report::decode(&bytes).filter(|report| (1..=steps).contains(&report.steps[1]));
        let report = report.map(|report| report.lengthened(steps));
        Ok(report.map(|report| self.report = report).is_some())
    }

    pub(super) fn save(&mut self, checkpoint: &mut Checkpoint) -> Result<(), Error> {
        checkpoint.save(|sink| {
            sink.write(&self.report.encode())?;
            for StoredTensor { shards, which } in self.job.checkpointed_tensors() {
                for shard in shards {
                    sink.write(&self.executor.get(shard.tiles[which])?[..4 * shard.stored])?;
                }
            }
            Ok(())
        })
    }

    /// Seals the model with its current weights into `sink`, and records their SHA-256 in the
    /// report. `path` is the name that error messages use for the sink.
    pub fn export<Sink: Write>(
        &mut self,
        sink: Sink,
        path: &Path,
        key: &Key,
    ) -> Result<Sink, Error> {
        // The description has the weights' digest and comes before them, so they are read twice.
        let mut hash = Context::new(&SHA256);
        self.stream_weights(|bytes| {
            hash.update(bytes);
            Ok(())
        })?;
        let digest = hash.finish();
        self.report.weights_sha256 = digest.as_ref().try_into().ok();
        let training = Some(self.job.origin(key.run()));
        self.job.model.origin = Some(Origin { training, ..Origin::new(hex::encode(digest)) });
        self.job.model.problem_type = self.job.problem_type();
        let (description, lens) = (self.job.model.encode()?, self.job.model.section_lens()?);
        let mut writer = Writer::start(sink, path, key, Kind::Model.into(), &description, &lens)?;
        self.stream_weights(|bytes| writer.write(bytes))?;
        Ok(writer.into_sink())
    }

    /// Passes on all sections of the model as it is now.
    fn stream_weights(
        &mut self,
        mut write: impl FnMut(&[u8]) -> Result<(), cloister_vault::Error>,
    ) -> Result<(), Error> {
        let job = &self.job;
        let mut sources = vec![None; job.start.section_lens().len()];
        job.network
            .parameters
            .iter()
            .zip(&job.persistent.shards)
            .for_each(|(parameter, shards)| sources[parameter.section] = Some(shards));
        for (section, shards) in sources.into_iter().enumerate() {
            match shards {
                Some(shards) => {
                    for shard in shards {
                        write(&self.executor.get(shard.tiles[0])?[..4 * shard.stored])?;
                    }
                }
                None => job.start.stream(section, &mut job.buffer(), &mut write)?,
            }
        }
        Ok(())
    }
}
