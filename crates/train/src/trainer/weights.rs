//! Loads and saves the parameters and the optimizer's state, as sections of sealed files.

use std::io::Write;
use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::{BlockFormat, splitmix64};
use cloister_kernels::LANES;
use cloister_vault::{Key, Reader, Writer};
use zeroize::Zeroizing;

use super::{Learner, TrainJob};
use crate::checkpoint::Checkpoint;
use crate::network::{Parameter, ParameterKind};
use crate::program::{NONE, Shard};
use crate::state::StateLayout;
use crate::{Error, Report, SealedInput};

/// One section of a checkpoint: a parameter's values, or one of its optimizer moments.
struct StoredTensor<'a> {
    shards: &'a [Shard],
    /// The index into each shard's `tiles`.
    which: usize,
}

/// Reads a matrix of the initial model as panels of `float32`.
pub(super) struct PanelReader<'a> {
    start: &'a Reader,
    parameter: &'a Parameter,
    /// The outputs that are stored together.
    pub rows: usize,
    stored: Zeroizing<Vec<u8>>,
    buffer: Zeroizing<Vec<u8>>,
}

impl TrainJob {
    /// The tensors that a step changes, in the order in which they follow the report in a
    /// checkpoint.
    fn checkpointed_tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        let parameters = self.network.parameters.iter().zip(&self.persistent.shards);
        parameters.filter(|(parameter, _)| parameter.is_trainable).flat_map(|(_, shards)| {
            (0..3)
                .filter(|&which| shards[0].tiles[which] != NONE)
                .map(|which| StoredTensor { shards, which })
        })
    }

    pub(super) fn state_layout(&self) -> Result<StateLayout, Error> {
        let tensor_lens = self
            .checkpointed_tensors()
            .map(|tensor| tensor.shards.iter().map(|shard| 4 * shard.len).sum());
        let lens = [Report::new(self.settings.steps).encode().len()].into_iter().chain(tensor_lens);
        Ok(StateLayout::new(self.binding()?, lens.map(|len| len as u64).collect()))
    }

    pub(super) fn panels<'a>(&'a self, parameter: &'a Parameter) -> PanelReader<'a> {
        let (rows, stored) = match parameter.kind {
            ParameterKind::Blocks(format) => {
                (BlockFormat::PANEL_ROWS, format.panel_bytes(parameter.depth))
            }
            _ => (LANES, 0),
        };
        let (stored, buffer) = (Zeroizing::new(vec![0; stored]), self.buffer());
        PanelReader { start: &self.start, parameter, rows, stored, buffer }
    }
}

impl PanelReader<'_> {
    /// Fills `values` with the panels from output `top` on.
    pub fn read(&mut self, top: usize, values: &mut [f32]) -> Result<(), Error> {
        let Parameter { section, kind, depth, .. } = *self.parameter;
        let ParameterKind::Blocks(format) = kind else {
            let at = 4 * (top * depth) as u64;
            return Ok(self.start.read_range(
                section,
                at,
                cast_slice_mut(values),
                &mut self.buffer,
            )?);
        };
        for (index, pair) in (top / self.rows..).zip(values.chunks_mut(self.rows * depth)) {
            let at = (index * self.stored.len()) as u64;
            self.start.read_range(section, at, &mut self.stored, &mut self.buffer)?;
            format.dequantize_panel(&self.stored, pair.split_at_mut(LANES * depth).into());
        }
        Ok(())
    }
}

impl Learner {
    /// Loads the `last` checkpoint, or else the initial weights. The moments start as zeros.
    pub(super) fn restore(&mut self, last: Option<&Reader>) -> Result<(), Error> {
        let Some(last) = last else { return self.initialise() };
        let mut buffer = self.job.buffer();
        for (StoredTensor { shards, which }, section) in self.job.checkpointed_tensors().zip(1..) {
            let mut at = 0;
            for shard in shards {
                self.executor.set(shard.tiles[which], |values| {
                    Ok(last.read_range(
                        section,
                        at,
                        cast_slice_mut(&mut values[..shard.len]),
                        &mut buffer,
                    )?)
                })?;
                at += 4 * shard.len as u64;
            }
        }
        Ok(())
    }

    fn initialise(&mut self) -> Result<(), Error> {
        let (job, network) = (&self.job, &self.job.network);
        let own = network.parameters.len() - 2 * network.adapters.len();
        for (parameter, shards) in network.parameters[..own].iter().zip(&job.persistent.shards) {
            if parameter.is_trainable {
                let mut panels = job.panels(parameter);
                for Shard { outputs, len, tiles, .. } in shards {
                    self.executor
                        .set(tiles[0], |values| panels.read(outputs.start, &mut values[..*len]))?;
                }
            }
        }
        // As in PEFT, each `B` is zero, and each `A` uniform within one over the root of its inputs.
        for (layer, nth) in network.adapters.iter().zip(0..) {
            let (depth, seed) = (
                network.parameters[layer.matrix].depth,
                splitmix64(splitmix64(job.settings.seed, 3), nth),
            );
            for shard in &job.persistent.shards[layer.factors[0]] {
                self.executor.set(shard.tiles[0], |values| {
                    for (row, output) in shard.outputs.clone().enumerate() {
                        let places = values[row / LANES * depth * LANES + row % LANES..]
                            .iter_mut()
                            .step_by(LANES);
                        for (value, index) in places.zip(output * depth..(output + 1) * depth) {
                            let unit = (splitmix64(seed, index as u64) >> 40) as f64
                                / f64::from(1 << 23)
                                - 1.0;
                            *value = (unit / (depth as f64).sqrt()) as f32;
                        }
                    }
                    Ok(())
                })?;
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
        checkpoint.save(|sink| self.write_state(sink))
    }

    /// Seals the state into `sink`, for a run that has no checkpoints. `path` names it in errors.
    pub fn save_to(&mut self, sink: impl Write, path: &Path, key: &Key) -> Result<(), Error> {
        let mut writer = self.job.state_layout()?.writer(sink, path, key)?;
        self.write_state(&mut writer).map(|()| drop(writer.into_sink()))
    }

    /// Goes on from what [`Self::save_to`] has written, in this run or in a shorter one.
    pub fn resume(&mut self, SealedInput { blob, path, key }: SealedInput) -> Result<(), Error> {
        let (reader, _) = self.job.state_layout()?.open(blob, &path, &key)?;
        self.restore(Some(&reader))?;
        let cause = "its progress cannot be read".into();
        self.restore_report(&reader)?.then_some(()).ok_or(Error::Damaged { path, cause })
    }

    fn write_state(&mut self, sink: &mut Writer<impl Write>) -> Result<(), Error> {
        sink.write(&self.report.encode())?;
        for StoredTensor { shards, which } in self.job.checkpointed_tensors() {
            for shard in shards {
                sink.write(cast_slice(&self.executor.get(shard.tiles[which])?[..shard.len]))?;
            }
        }
        Ok(())
    }
}
