//! Runs one step, by handing its buffers to a kernel.

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::{Fault, View};
use cloister_kernels::{
    AttentionInputs, Isa, LANES, MatrixMut, MatrixRef, ThreadPool, to_blocked, to_plain,
};

use super::buffers::StepBuffers;
use super::convolution::{ConvOperands, ConvStep};
use super::lookup::{self, LookupRequest};
use super::pool::floats_mut;
use super::weights::WeightStore;
use crate::plan::Placement;
use crate::step::{Step, Task};
use crate::{Error, Model};

/// Fewer elements are not worth handing to another thread.
const MIN_THREAD_ELEMENTS: usize = 8 << 10;

/// What all steps of a run share.
pub(super) struct Executor<'a> {
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    pub store: WeightStore<'a>,
}

/// The first bad value that a run met, and its node.
///
/// The host sees every read and where a run ends. So the run finishes its plan, and fails only
/// then.
#[derive(Default)]
pub(super) struct FirstFault(Option<(Option<usize>, Fault)>);

impl FirstFault {
    pub fn note(&mut self, step: &Step, fault: Option<Fault>) {
        self.0 = self.0.or(fault.map(|fault| (step.node, fault)));
    }

    pub fn into_error(self, model: &Model) -> Option<cloister_graph::Error> {
        let (node, fault) = self.0?;
        let (node, operator) = model.outline().names(node);
        Some(cloister_graph::Error::Value { node, operator, fault })
    }
}

impl Executor<'_> {
    /// A bad value is not an error here: it is noted in `first_fault`, and the step is completed.
    pub fn run(
        &mut self,
        step: &Step,
        Placement { tiling, .. }: &Placement,
        buffers: StepBuffers,
        first_fault: &mut FirstFault,
    ) -> Result<(), Error> {
        let (isa, store, thread_pool) = (self.isa, self.store, &mut *self.thread_pool);
        let StepBuffers { out, workspace, reads } = buffers;
        let bytes = |position| reads.bytes(position);
        let floats = |position| bytes(position).map(cast_slice::<u8, f32>);
        let first = |len: usize| floats(0).map(|values| &values[..len]);
        let missing = "a step lacks an operand that its task needs";

        match &step.task {
            _ if out.is_empty() => {}
            Task::Literal(tensor) => out[..tensor.bytes().len()].copy_from_slice(tensor.bytes()),
            Task::Load { section } => store.copy(thread_pool, *section, out)?,
            Task::Lookup(lookup) => {
                let (decoy, window) = workspace.split_at_mut(tiling.scratch);
                let request = LookupRequest::new(lookup, reads, decoy, out);
                first_fault.note(step, request.fault(lookup));
                lookup::scan(
                    lookup,
                    store.stream(lookup.section, window),
                    tiling.blocks,
                    &mut [request],
                )?;
            }
            Task::Trees(ensemble) => {
                let run =
                    if ensemble.word_bytes == 4 { Self::trees::<u32> } else { Self::trees::<u64> };
                run(self, (ensemble, tiling), bytes(0).expect(missing), workspace, out)?;
            }
            Task::Conv(conv) => {
                let layer = ConvStep { isa, store, conv, tiling };
                layer.run(thread_pool, ConvOperands::new(reads), workspace, floats_mut(out))?;
            }
            Task::Pool(layer) => {
                let (input, planes) =
                    (floats(0).expect(missing), layer.input.batch * layer.input.blocks());
                let [from, to] =
                    [layer.input, layer.output].map(|image| image.plane_stride() * LANES);
                split_among_threads(
                    thread_pool,
                    &mut floats_mut(out)[..planes * to],
                    to,
                    |start, part| {
                        layer.run(isa, &input[start / to * from..], part);
                    },
                );
            }
            Task::Col2Im(layer) => layer.run(floats(0).expect(missing), floats_mut(out)),
            Task::Elementwise(chain) => {
                let out = &mut floats_mut(out)[..chain.len];
                split_among_threads(thread_pool, out, LANES, |start, part| {
                    chain.run(isa, floats, start, part);
                });
            }
            Task::Affine(affine) => {
                let (parameters, plane) = (
                    [1, 2].map(|at| floats(at).expect(missing)),
                    affine.image.plane_stride() * LANES,
                );
                let len = affine.image.batch * affine.image.blocks() * plane;
                split_among_threads(
                    thread_pool,
                    &mut floats_mut(out)[..len],
                    plane,
                    |start, part| {
                        affine.run(
                            isa,
                            parameters,
                            (start / plane, matching_input(floats(0), start, part)),
                            part,
                        );
                    },
                );
            }
            &Task::LayerNorm { normalization, len } => {
                split_among_threads(
                    thread_pool,
                    &mut floats_mut(out)[..len],
                    normalization.extent,
                    |start, part| {
                        let input = matching_input(floats(0), start, part);
                        normalization.run(isa, [floats(1), floats(2)], input, part);
                    },
                );
            }
            Task::Attention { attention, heads: count } => {
                let [queries, keys, values, biases @ ..] =
                    [0, 1, 2, 4, 5].map(|at| floats(at).unwrap_or_default());
                let heads = AttentionInputs {
                    queries,
                    keys,
                    values,
                    mask: bytes(3).unwrap_or_default(),
                    biases,
                };
                let len = attention.query_len * attention.value_dim;
                let parts = floats_mut(out)[..count * len].chunks_mut(tiling.share.blocks * len);
                let parts = parts.zip(workspace.chunks_mut(tiling.scratch)).enumerate();
                thread_pool.for_each(parts, |(nth, (part, scratch))| {
                    attention.run(isa, heads, nth * tiling.share.blocks, floats_mut(scratch), part);
                });
            }
            &Task::Linear { ref matrix, rows } => {
                let input = MatrixRef { values: floats(0).expect(missing), stride: matrix.depth };
                let output =
                    MatrixMut::new(floats_mut(out), [rows, matrix.outputs], matrix.outputs);
                self.linear((matrix, tiling), (input, None), workspace, output)?;
            }
            &Task::Embedding { ref table, rows } => {
                let (indices, out) =
                    ((bytes(0).expect(missing), size_of::<i64>()), floats_mut(out));
                let fault =
                    self.embed((table, tiling), indices, workspace, out, [rows, table.depth]);
                first_fault.note(step, fault?);
            }
            Task::SelfAttention(attention) => {
                let (widths, rows) = (attention.widths(), attention.batch * attention.len);
                let operands = [0, 1, 2, 3, 4]
                    .map(|at| MatrixRef { values: floats(at).expect(missing), stride: widths[at] });
                let output = MatrixMut::new(floats_mut(out), [rows, widths[0]], widths[0]);
                self.attend_without_cache(attention, operands, workspace, output);
            }
            Task::Recurrent(layer) => {
                self.recur(layer, tiling, StepBuffers { out, workspace, reads })?;
            }
            Task::TokenInput(_) => unreachable!("only a pass of generation has tokens"),
            &Task::PairChannels(pairing, quads) if store.uses_quads(isa, quads) => {
                let [input, zero_point] = [0, 1].map(|at| floats(at).expect(missing));
                pairing.run_quads(isa, input, zero_point[0], cast_slice_mut(out));
            }
            Task::PairChannels(pairing, _) => {
                pairing.run(
                    isa,
                    floats(0).expect(missing),
                    floats(1).expect(missing)[0],
                    cast_slice_mut(out),
                );
            }
            Task::Rescale(rescale, _) => {
                let (integers, len) =
                    (|position| cast_slice(bytes(position).expect(missing)), out.len() / 4);
                rescale.run(
                    isa,
                    integers(1),
                    integers(2),
                    cast_slice_mut(initialized_output(floats(0), out, len)),
                );
            }
            &Task::Softmax { axis, logarithm, len } => {
                split_among_threads(
                    thread_pool,
                    &mut floats_mut(out)[..len],
                    axis.extent * axis.inner,
                    |start, part| {
                        axis.softmax(isa, logarithm, matching_input(floats(0), start, part), part);
                    },
                );
            }
            &Task::Reduce { axis, op, len } => {
                axis.reduce(isa, op, first(len).expect(missing), floats_mut(out));
            }
            &Task::MaskedFill { ref strided, when, len } => {
                let (mask, value) = (bytes(1).expect(missing), floats(2).expect(missing)[0]);
                strided.masked_fill(
                    isa,
                    (mask, when),
                    value,
                    initialized_output(floats(0), out, len),
                );
            }
            Task::Copy { strided, element } => {
                let from = bytes(0).expect(missing);
                match element {
                    1 => strided.copy(from, out),
                    2 => strided.copy::<u16>(cast_slice(from), cast_slice_mut(out)),
                    4 => strided.copy::<u32>(cast_slice(from), cast_slice_mut(out)),
                    _ => strided.copy::<u64>(cast_slice(from), cast_slice_mut(out)),
                }
            }
            Task::CopyChannels(copy) => copy.run(isa, floats(0).expect(missing), floats_mut(out)),
            Task::Concat(parts) => {
                for (at, part) in parts.iter().enumerate() {
                    part.run(isa, floats(at).expect(missing), floats_mut(out));
                }
            }
            Task::Upsample(layer) => layer.run(floats(0).expect(missing), floats_mut(out)),
            Task::Resample(layer) => {
                let (input, [from, to]) = (floats(0).expect(missing), layer.plane_lens());
                let out = &mut floats_mut(out)[..layer.output.len(layer.layout)];
                split_among_threads(thread_pool, out, to, |start, part| {
                    layer.run(&input[start / to * from..], part);
                });
            }
            Task::PixelShuffle(layer) => layer.run(floats(0).expect(missing), floats_mut(out)),
            &Task::ToBlocked(image) => {
                to_blocked(image, floats(0).expect(missing), floats_mut(out))
            }
            &Task::ToPlain(image) => match floats(0) {
                Some(blocked) => to_plain(image, blocked, floats_mut(out)),
                // In place, the tensor is a matrix, and only the padding after each row has to go.
                None => {
                    let (len, padded) = (image.channels, image.blocks() * LANES);
                    for row in 1..image.batch {
                        floats_mut(out).copy_within(row * padded..row * padded + len, row * len);
                    }
                }
            },
            Task::Evaluate(task) => {
                let operand = |position: usize| {
                    let (dtype, shape) = task.operands.get(position)?;
                    Some(View { dtype: *dtype, shape, bytes: bytes(position)? })
                };
                let done = task.op.evaluate(&operand, (task.result.0, &task.result.1), out);
                first_fault.note(step, done.err());
            }
        }
        Ok(())
    }
}

/// The first `len` floats of `out`, filled from `start` unless the step works in place.
fn initialized_output<'a>(start: Option<&[f32]>, out: &'a mut [u8], len: usize) -> &'a mut [f32] {
    let out = &mut floats_mut(out)[..len];
    if let Some(start) = start {
        let len = len.min(start.len());
        out[..len].copy_from_slice(&start[..len]);
    }
    out
}

/// Splits `out` at multiples of `unit`, and calls `work` in parallel with each part and its offset.
fn split_among_threads(
    thread_pool: &mut ThreadPool,
    out: &mut [f32],
    unit: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let len =
        out.len().div_ceil(thread_pool.threads()).max(MIN_THREAD_ELEMENTS).next_multiple_of(unit);
    thread_pool.for_each(out.chunks_mut(len).enumerate(), |(nth, part)| work(nth * len, part));
}

/// The input elements for the `part` of an output at `start`. `None` if the step works in place.
fn matching_input<'a>(input: Option<&'a [f32]>, start: usize, part: &[f32]) -> Option<&'a [f32]> {
    input.map(|input| &input[start..][..part.len()])
}
