//! The worker threads, one for each core. Each plans or runs whatever the queue gives it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use cloister_engine::{
    ALIGN, BatchRequest, Error, Model, Plan, Pool, TensorType, load_resident_weights, run_batch,
};
use cloister_generate::StepResources;
use cloister_graph::{Tensor, View};
use cloister_kernels::ThreadPool;

use super::allocations::SLOW;
use super::memory::{RunWeights, Weights};
use super::queue::{Batch, Job, Step, Work};
use super::{Outcome, Outputs, RunError, SchedulerState, plans};

/// Outputs up to this size are copied, which frees their pool for the next request.
const COPIED_BYTES: usize = 64 << 10;
/// Pools shrink in multiples of this.
const GRAIN: usize = 64 << 10;

pub(super) fn work(shared: &SchedulerState) {
    let mut alone = ThreadPool::default();
    let all_cores = || shared.thread_pool.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        let mut queue = shared.lock();
        let work = loop {
            let work = queue.next();
            queue.grant();
            shared.observers.notify_waiters();
            match work {
                Some(work) => break work,
                None if queue.is_closed => return,
                None if queue.is_blocked() => {
                    let woken = shared.changed.wait_timeout(queue, SLOW / 2);
                    queue = woken.unwrap_or_else(PoisonError::into_inner).0;
                }
                None => queue = shared.changed.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        };
        let room = queue.memory.room();
        drop(queue);
        match work {
            Work::Plan { ticket, model, shapes, threads } => {
                let made = catching_panics(|| {
                    plans::make(
                        &model,
                        &shapes,
                        (shared.limits.isa, threads),
                        (shared.limits.budget, room),
                    )
                });
                shared.change(|queue| {
                    let failure =
                        made.map(|plan| queue.insert_plan(model.digest(), threads, plan)).err();
                    queue.end_planning(ticket, failure);
                });
            }
            Work::Run(batch) if batch.threads == 1 => run(shared, &mut alone, batch),
            Work::Run(batch) => run(shared, &mut all_cores(), batch),
            Work::Step(next) if next.threads == 1 => step(shared, &mut alone, next),
            Work::Step(next) => step(shared, &mut all_cores(), next),
        }
    }
}

fn catching_panics<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, RunError> {
    Ok(catch_unwind(AssertUnwindSafe(work)).map_err(|_| RunError::Internal)??)
}

fn run(
    shared: &SchedulerState,
    thread_pool: &mut ThreadPool,
    Batch { plan, threads, mut members, weights }: Batch,
) {
    let (started, model, batch) = (Instant::now(), members[0].0.model.clone(), members.len());
    let weights = ready(shared, &model, weights);
    let mut faults = catching_panics(|| {
        model.check_unchanged()?;
        let spare = if model.description().is_dynamic() { plan.working.0 / 2 } else { 0 };
        members
            .iter_mut()
            .try_for_each(|(_, pool)| pool.extend(plan.working.0, spare).map(drop))?;
        let (jobs, pools): (Vec<&Job>, Vec<_>) =
            members.iter_mut().map(|(job, pool)| (&*job, pool.bytes())).unzip();
        let checks: Vec<_> = jobs.iter().map(|job| || !job.reply.is_closed()).collect();
        let mut running: Vec<BatchRequest> = (jobs.iter().zip(pools).zip(&checks))
            .map(|((job, working), is_wanted)| BatchRequest {
                inputs: &job.inputs,
                working,
                is_wanted,
                fault: None,
            })
            .collect();
        let resident = &weights.pool.view()[..weights.loaded];
        run_batch((shared.limits.isa, thread_pool), (&model, resident), &plan, &mut running)?;
        Ok(Vec::from_iter(running.into_iter().map(|member| member.fault)).into_iter())
    });
    drop(weights);

    let (ran, mut spare) = (started.elapsed(), None);
    let finish = |(Job { ticket, since, reply, inputs, .. }, pool): (Job, Pool)| {
        let is_worth_keeping =
            |input: &Tensor| (GRAIN..=shared.limits.reserve.0 / 16).contains(&input.bytes().len());
        if let Some(mut words) = inputs.into_iter().find(is_worth_keeping).map(Tensor::into_words) {
            words.fill(0);
            spare = Some(words);
        }
        // A run with a fault ends like any other, so that the host cannot tell them apart.
        let (outcome, pool) = match &mut faults {
            Ok(faults) => match faults.next().flatten() {
                _ if reply.is_closed() => (Err(RunError::Internal), Some(pool)),
                fault => {
                    let ((outputs, pool), waited) = (collect(&plan, pool), started - since);
                    (Ok(Outcome { outputs, fault, waited, ran, batch }), pool)
                }
            },
            Err(failure) => (Err(failure.clone()), None),
        };
        (ticket, reply, outcome, pool)
    };
    let finished: Vec<_> = members.into_iter().map(finish).collect();
    shared.change(|queue| {
        queue.end_run(&plan, threads, batch);
        if let Some(words) = spare {
            queue.memory.spare = words;
        }
        for (ticket, reply, outcome, pool) in finished {
            if let Ok(Outcome { outputs, .. }) = &outcome {
                queue.hold_outputs(ticket, outputs.bytes());
            }
            pool.into_iter().for_each(|pool| queue.memory.take_back(model.digest(), pool));
            let _ = reply.send(outcome);
        }
        // Copies of outputs have come on top of their pools.
        queue.memory.make_room(0, queue.memory.available());
    });
}

fn step(
    shared: &SchedulerState,
    thread_pool: &mut ThreadPool,
    Step { generator, threads, mut members, mut pool, weights }: Step,
) {
    let (started, weights) = (Instant::now(), ready(shared, generator.model(), weights));
    let stepped = catching_panics(|| {
        pool.extend(generator.footprint().working.0, 0)?;
        let resources = StepResources {
            isa: shared.limits.isa,
            thread_pool,
            resident: &weights.pool.view()[..weights.loaded],
            working: pool.bytes(),
            memory: shared.limits.memory.as_ref(),
        };
        generator.step(resources, members.iter_mut().map(|member| &mut member.conversation))
    });
    drop(weights);
    let outcome = (started.elapsed(), stepped.err());
    shared.change(|queue| queue.end_step((&generator, threads, pool), members, outcome));
}

/// The resident weights of a run, once it has loaded those that it was told to.
fn ready(shared: &SchedulerState, model: &Model, weights: RunWeights) -> Arc<Weights> {
    match weights {
        RunWeights::Shared(weights) => weights,
        RunWeights::Growing(mut weights, end) => {
            // If loading fails, the run streams all its weights, and reports any damage itself.
            if catching_panics(|| grow(model, &mut weights, end)).is_err() {
                weights.loaded = weights.pool.shrink(0);
            }
            let weights = Arc::new(weights);
            shared.change(|queue| queue.memory.store_weights(model, weights.clone()));
            weights
        }
    }
}

/// Decrypts more of the model's weights, until the first `end` bytes are resident.
fn grow(model: &Model, Weights { pool, loaded }: &mut Weights, end: usize) -> Result<(), Error> {
    let kept = pool.extend(end, end.min(model.outline().residency.end() - end))?;
    load_resident_weights(model, &mut pool.bytes()[..end], kept.min(*loaded))?;
    *loaded = end;
    Ok(())
}

/// Takes the outputs of a run. Also returns the pool, unless the outputs stay in it.
fn collect(plan: &Plan, mut pool: Pool) -> (Outputs, Option<Pool>) {
    if plan.outputs.iter().map(|(range, _)| range.len()).sum::<usize>() <= COPIED_BYTES {
        let copy = |(range, (dtype, shape)): &(Range<usize>, TensorType)| -> Tensor {
            View { dtype: *dtype, shape, bytes: &pool.view()[range.clone()] }.to_tensor()
        };
        return (Outputs::Copied(plan.outputs.iter().map(copy).collect()), Some(pool));
    }
    // The outputs move to the front, so that a slow client holds no more memory than they take.
    // Some of them may overlap.
    let mut places = plan.outputs.clone();
    let mut order: Vec<&mut Range<usize>> = places.iter_mut().map(|(range, _)| range).collect();
    order.sort_by_key(|range| range.start);
    let (mut moved, mut shift) = (0, 0);
    for range in order {
        shift += range.start.saturating_sub(moved) / ALIGN * ALIGN;
        let rest = range.start.max(moved)..range.end.max(moved);
        moved = rest.end;
        pool.bytes().copy_within(rest.clone(), rest.start - shift);
        *range = range.start - shift..range.end - shift;
    }
    pool.shrink((moved - shift).next_multiple_of(GRAIN));
    (Outputs::Pooled(pool, places), None)
}
