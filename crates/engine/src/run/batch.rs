//! Runs several requests through one plan in lockstep. Each has its own inputs and working memory,
//! and computes exactly what it would alone. They share only the decryption of the weights.

use arrayvec::ArrayVec;
use cloister_graph::Tensor;
use cloister_kernels::{Isa, ThreadPool};

use super::MAX_BATCH;
use super::buffers::StepBuffers;
use super::convolution::ConvStep;
use super::lookup::{self, LookupRequest};
use super::steps::{Executor, FirstFault};
use super::weights::WeightStore;
use crate::plan::Placement;
use crate::step::{ConvWeights, Step, Task};
use crate::{Error, Model, Plan};

/// One request of a batch.
pub struct BatchRequest<'a> {
    /// Its inputs, in the model's order.
    pub inputs: &'a [Tensor],
    /// Its working memory, of [`Plan::working`] bytes. The outputs are left in it.
    pub working: &'a mut [u8],
    /// Called before each step. Once it returns false, the request's steps are skipped.
    pub is_wanted: &'a dyn Fn() -> bool,
    /// Set by the run if the request has a bad value. Such a request still takes every step.
    pub fault: Option<cloister_graph::Error>,
}

/// Runs `plan` for up to [`MAX_BATCH`] `members`. `resident` holds the model's resident weights.
///
/// An error fails all members. With more than one member, `plan` must be for one thread.
pub fn run_batch(
    (isa, thread_pool): (Isa, &mut ThreadPool),
    (model, resident): (&Model, &[u8]),
    plan: &Plan,
    members: &mut [BatchRequest],
) -> Result<(), Error> {
    let mut executor =
        Executor { isa, thread_pool, store: WeightStore { model, resident, timer: None } };
    let mut faults: [FirstFault; MAX_BATCH] = Default::default();
    assert!(members.len() <= MAX_BATCH);
    for (step, placement) in &plan.steps {
        let active = members.iter_mut().zip(&mut faults).filter(|(member, _)| (member.is_wanted)());
        let batch = active.map(|(member, fault)| {
            (StepBuffers::new(placement, member.inputs, member.working), fault)
        });
        let batch: ArrayVec<_, MAX_BATCH> = batch.collect();
        if batch.is_empty() {
            break;
        }
        executor.run_all(step, placement, batch)?;
    }
    for (member, fault) in members.iter_mut().zip(faults) {
        member.fault = fault.into_error(model);
    }
    Ok(())
}

impl Executor<'_> {
    fn run_all(
        &mut self,
        step: &Step,
        placement: &Placement,
        mut batch: ArrayVec<(StepBuffers, &mut FirstFault), MAX_BATCH>,
    ) -> Result<(), Error> {
        let (isa, store, tiling) = (self.isa, self.store, &placement.tiling);
        let is_shared = batch.len() > 1 && !placement.write.is_empty();
        match &step.task {
            Task::Conv(conv) if is_shared && matches!(conv.weights, ConvWeights::Stored { .. }) => {
                ConvStep { isa, store, conv, tiling }
                    .run_together(self.thread_pool, batch.into_iter().map(|(buffers, _)| buffers))
            }
            Task::Load { section } if is_shared => {
                let ((first, _), others) =
                    batch.split_first_mut().expect("the batch has several members");
                store.copy(self.thread_pool, *section, first.out)?;
                let loaded = &first.out[..store.len(*section)];
                others
                    .iter_mut()
                    .for_each(|(buffers, _)| buffers.out[..loaded.len()].copy_from_slice(loaded));
                Ok(())
            }
            Task::Lookup(lookup) if is_shared => {
                let (mut requests, mut window) = (ArrayVec::<_, MAX_BATCH>::new(), &mut [][..]);
                for (StepBuffers { out, workspace, reads }, fault) in batch {
                    let decoy;
                    (decoy, window) = workspace.split_at_mut(tiling.scratch);
                    let request = LookupRequest::new(lookup, reads, decoy, out);
                    fault.note(step, request.fault(lookup));
                    requests.push(request);
                }
                lookup::scan(
                    lookup,
                    store.stream(lookup.section, window),
                    tiling.blocks,
                    &mut requests,
                )
            }
            _ => batch
                .into_iter()
                .try_for_each(|(buffers, fault)| self.run(step, placement, buffers, fault)),
        }
    }
}
