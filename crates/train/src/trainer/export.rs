//! Seals the trained model, with LoRA's updates merged into its matrices.
//!
//! A language model's matrix that has changed is stored as `float32` if it was, and otherwise as
//! `float16`. Rounding it to its old format again would lose small updates.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use bytemuck::cast_slice;
use cloister_graph::{AdaptedMatrix, Adapter, Attachment, BlockFormat, Data, Layout, Origin};
use cloister_kernels::LANES;
use cloister_kernels::training::{MatMul, MatrixOrder};
use cloister_vault::{Key, Kind, Writer};
use ring::digest::{Context, SHA256};
use zeroize::Zeroizing;

use super::Learner;
use crate::Error;
use crate::network::{AdaptedLayer, Parameter, ParameterKind, constants};

/// The attachments that describe the weights before training.
const OUTDATED: [&str; 3] =
    [Attachment::ONNX_SOURCE, Attachment::ADAPTER, Attachment::ADAPTER_WEIGHTS];

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), cloister_vault::Error>;

impl Learner {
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
        self.stream_sections(&mut |bytes| {
            hash.update(bytes);
            Ok(())
        })?;
        let digest = hash.finish();
        self.report.weights_sha256 = digest.as_ref().try_into().ok();
        let (job, adapter) = (&self.job, self.adapter());
        let mut model = job.model.clone();
        let training = Some(job.origin(key.run()));
        model.origin = Some(Origin { training, ..Origin::new(hex::encode(digest)) });
        model.problem_type = job.problem_type();
        let changed = self.changed_sections();
        for constant in &mut model.constants {
            if let Data::Section { index, layout: Layout::Blocks(format) } = &mut constant.data
                && changed.contains_key(index)
            {
                *format = format_after_training(*format);
            }
        }
        model.attachments.retain(|file| !OUTDATED.contains(&&file.name[..]));
        if let Some(adapter) = adapter {
            let factors = job.network.adapters.iter().flat_map(|layer| layer.factors);
            let factors = factors.map(|index| &job.network.parameters[index]);
            let lens = [adapter.len(), factors.map(|it| 4 * it.outputs * it.depth).sum()];
            let files = [Attachment::ADAPTER, Attachment::ADAPTER_WEIGHTS].into_iter().zip(lens);
            model
                .attachments
                .extend(files.map(|(name, len)| Attachment { name: name.into(), len: len as u64 }));
        }
        let (description, lens) = (model.encode()?, model.section_lens()?);
        drop(model);
        let mut writer = Writer::start(sink, path, key, Kind::Model.into(), &description, &lens)?;
        self.stream_sections(&mut |bytes| writer.write(bytes))?;
        Ok(writer.into_sink())
    }

    /// For each section that training changes: its parameter, and the index of its adapter.
    fn changed_sections(&self) -> HashMap<usize, (usize, Option<usize>)> {
        let network = &self.job.network;
        let trained =
            (0..network.parameters.len()).filter(|&it| network.parameters[it].is_trainable);
        let adapted =
            network.adapters.iter().enumerate().map(|(index, it)| (it.matrix, Some(index)));
        let changed = trained.map(|parameter| (parameter, None)).chain(adapted);
        changed.map(|it| (network.parameters[it.0].section, it)).collect()
    }

    /// The attachment that describes the adapter, if the run has one.
    fn adapter(&self) -> Option<Vec<u8>> {
        let ((rank, alpha), network) = (self.job.settings.low_rank()?, &self.job.network);
        let constants = constants(&self.job.model);
        let matrices = network.adapters.iter().map(|layer| {
            let Parameter { section, outputs, depth, .. } = network.parameters[layer.matrix];
            AdaptedMatrix { constant: constants[section].name.clone(), outputs, inputs: depth }
        });
        let trained = network.parameters.iter().filter(|it| it.is_trainable);
        let trained =
            trained.filter_map(|it| Some(constants.get(it.section)?.name.clone())).collect();
        let adapter = Adapter {
            version: Adapter::VERSION,
            rank,
            alpha,
            matrices: matrices.collect(),
            trained,
        };
        Some(serde_json::to_vec(&adapter).expect("it has only plain fields"))
    }

    /// Passes on all sections of the trained model.
    fn stream_sections(&mut self, write: Sink) -> Result<(), Error> {
        let (weights, changed) = (constants(&self.job.model).len(), self.changed_sections());
        for section in 0..weights + self.job.model.attachments.len() {
            let file =
                section.checked_sub(weights).map(|at| &self.job.model.attachments[at].name[..]);
            match (file, changed.get(&section)) {
                (Some(name), _) if OUTDATED.contains(&name) => {}
                (None, Some(&(parameter, None))) => self.stream_trained(parameter, write)?,
                (None, Some(&(_, Some(adapter)))) => self.stream_merged(adapter, write)?,
                _ => self.job.start.stream(section, &mut self.job.buffer(), &mut *write)?,
            }
        }
        if let Some(adapter) = self.adapter() {
            write(&adapter)?;
            for index in 0..self.job.network.adapters.len() {
                for factor in self.job.network.adapters[index].factors {
                    write(cast_slice(&self.row_major(factor)?))?;
                }
            }
        }
        Ok(())
    }

    fn stream_trained(&mut self, index: usize, write: Sink) -> Result<(), Error> {
        let parameter = &self.job.network.parameters[index];
        for shard in &self.job.persistent.shards[index] {
            let values = &self.executor.get(shard.tiles[0])?[..shard.len];
            match parameter.kind {
                ParameterKind::Blocks(format) => {
                    for pair in values.chunks(BlockFormat::PANEL_ROWS * parameter.depth) {
                        write(&encode(format, pair))?;
                    }
                }
                _ => write(cast_slice(values))?,
            }
        }
        Ok(())
    }

    fn stream_merged(&mut self, adapter: usize, write: Sink) -> Result<(), Error> {
        let AdaptedLayer { matrix, factors } = self.job.network.adapters[adapter];
        let (a, mut b) = (self.row_major(factors[0])?, self.row_major(factors[1])?);
        let (rank, alpha) = self.job.settings.low_rank().expect("the run has LoRA");
        b.iter_mut().for_each(|value| *value *= (alpha / rank as f64) as f32);
        let parameter @ &Parameter { kind, outputs, depth, .. } =
            &self.job.network.parameters[matrix];
        let mut panels = self.job.panels(parameter);
        for top in (0..outputs).step_by(panels.rows) {
            let size = MatMul {
                rows: depth,
                depth: rank,
                columns: panels.rows.min(outputs - top),
                accumulates: true,
            };
            let operands = [
                (&a[..], MatrixOrder::Columns(depth)),
                (&b[top * rank..], MatrixOrder::Columns(rank)),
            ];
            let mut values = Zeroizing::new(vec![0.0; panels.rows * depth]);
            panels.read(top, &mut values)?;
            size.run(
                self.isa,
                operands,
                (&mut values, MatrixOrder::Panels(depth * LANES)),
                &mut self.scratch,
            );
            match kind {
                ParameterKind::Blocks(format) => write(&encode(format, &values))?,
                _ => write(cast_slice(&values))?,
            }
        }
        Ok(())
    }

    /// A parameter that is held in panels, as `[outputs, depth]`.
    fn row_major(&mut self, index: usize) -> Result<Zeroizing<Vec<f32>>, Error> {
        let Parameter { outputs, depth, .. } = self.job.network.parameters[index];
        let mut rows = Zeroizing::new(Vec::with_capacity(outputs * depth));
        for shard in &self.job.persistent.shards[index] {
            let panels = self.executor.get(shard.tiles[0])?;
            for row in 0..shard.outputs.len() {
                let first = row / LANES * depth * LANES + row % LANES;
                rows.extend(panels[first..].iter().step_by(LANES).take(depth));
            }
        }
        Ok(rows)
    }
}

fn format_after_training(format: BlockFormat) -> BlockFormat {
    if format == BlockFormat::F32 { format } else { BlockFormat::F16 }
}

/// The bytes that store a pair of panels of a matrix that had `format`.
fn encode(format: BlockFormat, pair: &[f32]) -> Zeroizing<Vec<u8>> {
    let (format, depth) = (format_after_training(format), pair.len() / BlockFormat::PANEL_ROWS);
    let mut bytes = Zeroizing::new(vec![0; format.panel_bytes(depth)]);
    format.store_floats([&pair[..depth * LANES], &pair[depth * LANES..]], &mut bytes);
    bytes
}
