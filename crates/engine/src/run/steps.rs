//! One step: its buffers are lent out of the pool and handed to a kernel.

use bytemuck::{cast_slice, cast_slice_mut};
use cloister_graph::{Fault, Tensor, View};
use cloister_kernels::{AttentionInputs, Isa, LANES, ThreadPool, activate, to_blocked, to_plain};

use super::lookup::{self, Seeker};
use super::pool::{self, Rest, floats_mut};
use super::products::{self, Operands};
use super::weights::Store;
use crate::plan::{Place, Placement};
use crate::step::{Step, Task};
use crate::{Error, Model};

/// Fewer elements are not worth handing to another thread.
const LEAST_SHARE: usize = 8 << 10;

pub(super) struct Context<'a> {
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    pub store: Store<'a>,
}

/// One request's buffers for one step.
pub(super) struct Loan<'a> {
    pub out: &'a mut [u8],
    pub room: &'a mut [u8],
    pub reads: Reads<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct Reads<'a> {
    placement: &'a Placement,
    inputs: &'a [Tensor],
    rest: Rest<'a>,
}

impl<'a> Loan<'a> {
    pub fn new(placement: &'a Placement, inputs: &'a [Tensor], working: &'a mut [u8]) -> Self {
        let ([out, room], rest) = pool::split(working, [&placement.write, &placement.room]);
        Self { out, room, reads: Reads { placement, inputs, rest } }
    }
}

impl<'a> Reads<'a> {
    pub fn bytes(self, position: usize) -> Option<&'a [u8]> {
        Some(match self.placement.reads.get(position)?.as_ref()? {
            Place::Input(index) => self.inputs[*index].bytes(),
            Place::Pool(range) if range.is_empty() => &[],
            Place::Pool(range) => self.rest.get(range),
        })
    }

    pub fn of_product(self) -> Operands<'a> {
        Operands {
            residual: self.bytes(0),
            in_place: self.placement.in_place,
            input: self.bytes(1).expect("a convolution has an input"),
            bias: self.bytes(2),
            weights: self.bytes(3),
            zeros: self.bytes(4).map(cast_slice),
        }
    }
}

/// The first bad value of a run, and its node.
///
/// The host sees every read and where a run ends, so the run finishes its plan and is refused
/// only then.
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

impl Context<'_> {
    /// A bad value is no error here: it goes to `first_fault`, and the step is done in full.
    pub fn run(
        &mut self,
        step: &Step,
        Placement { cut, .. }: &Placement,
        loan: Loan,
        first_fault: &mut FirstFault,
    ) -> Result<(), Error> {
        let (isa, store, thread_pool, reads) =
            (self.isa, self.store, &mut *self.thread_pool, loan.reads);
        let bytes = |position| reads.bytes(position);
        let floats = |position| bytes(position).map(cast_slice::<u8, f32>);
        let first = |len: usize| floats(0).map(|values| &values[..len]);
        let given = "the lowering gives each task its reads";
        let Loan { out, room, .. } = loan;

        match &step.task {
            _ if out.is_empty() => {}
            Task::Literal(tensor) => out[..tensor.bytes().len()].copy_from_slice(tensor.bytes()),
            Task::Load { section } => store.copy(thread_pool, *section, out)?,
            Task::Lookup(lookup) => {
                let (decoy, window) = room.split_at_mut(cut.scratch);
                let seeker = Seeker::new(lookup, reads, decoy, out);
                first_fault.note(step, seeker.fault(lookup));
                lookup::scan(
                    lookup,
                    store.stream(lookup.section, window),
                    cut.blocks,
                    &mut [seeker],
                )?;
            }
            Task::Product(product) => {
                let layer = products::Layer { isa, store, product, cut };
                layer.run(thread_pool, reads.of_product(), room, floats_mut(out))?;
            }
            Task::Pool(layer) => {
                let (input, planes) =
                    (floats(0).expect(given), layer.input.batch * layer.input.blocks());
                let [from, to] =
                    [layer.input, layer.output].map(|image| image.plane_stride() * LANES);
                share(thread_pool, &mut floats_mut(out)[..planes * to], to, |start, part| {
                    layer.run(isa, &input[start / to * from..], part);
                });
            }
            &Task::Activate { activation, len, .. } => {
                share(thread_pool, &mut floats_mut(out)[..len], LANES, |start, part| {
                    activate(isa, activation, within(floats(0), start, part), part);
                });
            }
            Task::Affine(affine) => {
                let (lists, plane) = (
                    [1, 2].map(|at| floats(at).expect(given)),
                    affine.image.plane_stride() * LANES,
                );
                let len = affine.image.batch * affine.image.blocks() * plane;
                share(thread_pool, &mut floats_mut(out)[..len], plane, |start, part| {
                    affine.run(isa, lists, (start / plane, within(floats(0), start, part)), part);
                });
            }
            &Task::Normalize { normalization, len } => {
                share(
                    thread_pool,
                    &mut floats_mut(out)[..len],
                    normalization.extent,
                    |start, part| {
                        within(floats(0), start, part).inspect(|lines| part.copy_from_slice(lines));
                        normalization.run(isa, [floats(1), floats(2)], part);
                    },
                );
            }
            Task::Attend { attention, heads: count } => {
                let [queries, keys, values, bias] =
                    [0, 1, 2, 4].map(|at| floats(at).unwrap_or_default());
                let heads = AttentionInputs {
                    queries,
                    keys,
                    values,
                    mask: bytes(3).unwrap_or_default(),
                    bias,
                };
                let len = attention.query_len * attention.value_dim;
                let parts = floats_mut(out)[..count * len].chunks_mut(cut.share.blocks * len);
                let parts = parts.zip(room.chunks_mut(cut.scratch)).enumerate();
                thread_pool.for_each(parts, |(nth, (part, scratch))| {
                    attention.run(isa, heads, nth * cut.share.blocks, floats_mut(scratch), part);
                });
            }
            Task::Pair(pairing) => {
                pairing.run(
                    isa,
                    floats(0).expect(given),
                    floats(1).expect(given)[0],
                    cast_slice_mut(out),
                );
            }
            Task::Rescale(rescale, _) => {
                let (whole, len) =
                    (|position| cast_slice(bytes(position).expect(given)), out.len() / 4);
                rescale.run(
                    isa,
                    whole(1),
                    whole(2),
                    cast_slice_mut(starting_as(floats(0), out, len)),
                );
            }
            &Task::Softmax { lines, logarithm, len } => {
                share(
                    thread_pool,
                    &mut floats_mut(out)[..len],
                    lines.extent * lines.inner,
                    |start, part| {
                        lines.softmax(isa, logarithm, within(floats(0), start, part), part);
                    },
                );
            }
            &Task::Reduce { lines, fold, len } => {
                lines.reduce(isa, fold, first(len).expect(given), floats_mut(out));
            }
            &Task::Combine { ref walk, function, len, .. } => {
                walk.combine(
                    isa,
                    function,
                    floats(1).expect(given),
                    starting_as(floats(0), out, len),
                );
            }
            &Task::Replace { ref walk, when, len } => {
                let (mask, value) = (bytes(1).expect(given), floats(2).expect(given)[0]);
                walk.masked_fill(isa, (mask, when), value, starting_as(floats(0), out, len));
            }
            Task::Copy { walk, element } => {
                let from = bytes(0).expect(given);
                match element {
                    1 => walk.copy(from, out),
                    2 => walk.copy::<u16>(cast_slice(from), cast_slice_mut(out)),
                    4 => walk.copy::<u32>(cast_slice(from), cast_slice_mut(out)),
                    _ => walk.copy::<u64>(cast_slice(from), cast_slice_mut(out)),
                }
            }
            &Task::ToBlocked(image) => to_blocked(image, floats(0).expect(given), floats_mut(out)),
            &Task::ToPlain(image) => match floats(0) {
                Some(blocked) => to_plain(image, blocked, floats_mut(out)),
                // Rows only close up their unused lanes.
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

/// The first `len` floats of `out`, holding `start` unless the step works in place.
fn starting_as<'a>(start: Option<&[f32]>, out: &'a mut [u8], len: usize) -> &'a mut [f32] {
    let out = &mut floats_mut(out)[..len];
    if let Some(start) = start {
        let len = len.min(start.len());
        out[..len].copy_from_slice(&start[..len]);
    }
    out
}

/// Gives each thread a part of `out` that has whole `unit`s, and where it starts.
fn share(
    thread_pool: &mut ThreadPool,
    out: &mut [f32],
    unit: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let len = out.len().div_ceil(thread_pool.threads()).max(LEAST_SHARE).next_multiple_of(unit);
    thread_pool.for_each(out.chunks_mut(len).enumerate(), |(nth, part)| work(nth * len, part));
}

/// What `part` of an output is computed from, unless the step works in place.
fn within<'a>(input: Option<&'a [f32]>, start: usize, part: &[f32]) -> Option<&'a [f32]> {
    input.map(|input| &input[start..][..part.len()])
}
