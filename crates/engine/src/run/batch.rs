//! Several requests that go through one plan in step. Each has its own inputs and working memory,
//! and computes just what it would alone. They share nothing but the decryption of the weights.

use arrayvec::ArrayVec;
use cloister_graph::Tensor;
use cloister_kernels::{Isa, ThreadPool};

use super::lookup::{self, Seeker};
use super::products::Layer;
use super::steps::{Context, FirstFault, Loan};
use super::weights::Store;
use crate::plan::Placement;
use crate::step::{Step, Task, Weights};
use crate::{Error, Model, Plan};

pub const MAX_BATCH: usize = 8;

pub struct Member<'a> {
    pub inputs: &'a [Tensor],
    pub working: &'a mut [u8],
    /// Asked before each step.
    pub is_wanted: &'a dyn Fn() -> bool,
    /// What is wrong with this one's values. It takes every step all the same.
    pub fault: Option<cloister_graph::Error>,
}

/// An error is that of all. With more than one member, `plan` is for one thread.
pub fn run_batch(
    (isa, thread_pool): (Isa, &mut ThreadPool),
    (model, resident): (&Model, &[u8]),
    plan: &Plan,
    members: &mut [Member],
) -> Result<(), Error> {
    let mut context = Context { isa, thread_pool, store: Store { model, resident, meter: None } };
    let mut faults: [FirstFault; MAX_BATCH] = Default::default();
    assert!(members.len() <= MAX_BATCH);
    for (step, placement) in &plan.steps {
        let active = members.iter_mut().zip(&mut faults).filter(|(member, _)| (member.is_wanted)());
        let loans = active
            .map(|(member, fault)| (Loan::new(placement, member.inputs, member.working), fault));
        let loans: ArrayVec<_, MAX_BATCH> = loans.collect();
        if loans.is_empty() {
            break;
        }
        context.run_all(step, placement, loans)?;
    }
    for (member, fault) in members.iter_mut().zip(faults) {
        member.fault = fault.into_error(model);
    }
    Ok(())
}

impl Context<'_> {
    fn run_all(
        &mut self,
        step: &Step,
        placement: &Placement,
        mut loans: ArrayVec<(Loan, &mut FirstFault), MAX_BATCH>,
    ) -> Result<(), Error> {
        let (isa, store, cut) = (self.isa, self.store, &placement.cut);
        let is_shared = loans.len() > 1 && !placement.write.is_empty();
        match &step.task {
            Task::Product(product)
                if is_shared && matches!(product.weights, Weights::Stored { .. }) =>
            {
                Layer { isa, store, product, cut }
                    .run_together(self.thread_pool, loans.into_iter().map(|(loan, _)| loan))
            }
            Task::Load { section } if is_shared => {
                let ((first, _), others) = loans.split_first_mut().expect("there are several");
                store.copy(self.thread_pool, *section, first.out)?;
                let loaded = &first.out[..store.len(*section)];
                others
                    .iter_mut()
                    .for_each(|(loan, _)| loan.out[..loaded.len()].copy_from_slice(loaded));
                Ok(())
            }
            Task::Lookup(lookup) if is_shared => {
                let (mut seekers, mut window) = (ArrayVec::<_, MAX_BATCH>::new(), &mut [][..]);
                for (Loan { out, room, reads }, fault) in loans {
                    let decoy;
                    (decoy, window) = room.split_at_mut(cut.scratch);
                    let seeker = Seeker::new(lookup, reads, decoy, out);
                    fault.note(step, seeker.fault(lookup));
                    seekers.push(seeker);
                }
                lookup::scan(lookup, store.stream(lookup.section, window), cut.blocks, &mut seekers)
            }
            _ => loans
                .into_iter()
                .try_for_each(|(loan, fault)| self.run(step, placement, loan, fault)),
        }
    }
}
