//! The training loop's steps, without checkpoints.

use std::path::Path;
use std::time::Instant;

use cloister_engine::trim_heap;
use cloister_graph::Bytes;
use cloister_kernels::{Isa, LANES, ThreadPool};
use cloister_vault::Reader;

use super::overhead::HeapOverhead;
use super::{Progress, Timings, TrainJob};
use crate::executor::Executor;
use crate::plan::{Plan, Residency};
use crate::program::{Program, Task};
use crate::tasks::{self, Pass, Totals};
use crate::{Error, Report, Ring, Worker};

/// The most heap that planning and storing one action take.
const ACTION_BYTES: usize = 720;
/// This much of the actions and the scratch memory is covered by the process's fixed allowance, and
/// is not charged to the budget.
const FREE_BYTES: usize = 2 << 20;

/// Trains a job one step at a time. [`Trainer`](super::Trainer) adds checkpoints.
pub struct Learner {
    pub(super) job: TrainJob,
    pub(super) executor: Executor,
    pub(super) isa: Isa,
    thread_pool: ThreadPool,
    pub(super) scratch: Vec<f32>,
    worker: Worker,
    pub(super) report: Report,
    /// Set when resuming from a checkpoint, and cleared by the next step.
    is_resumed: bool,
    pub(super) spent: Timings,
}

/// A job whose plans fit the budget. Nothing has been written to disk yet.
pub(super) struct Planned<'a> {
    pub job: TrainJob,
    programs: Vec<(Program, Plan)>,
    residency: Residency,
    isa: Isa,
    thread_pool: ThreadPool,
    scratch: usize,
    worker: Worker,
    spill: Option<&'a Path>,
}

impl<'a> Planned<'a> {
    pub fn new(
        job: TrainJob,
        (memory, threads, isa): (Bytes, usize, Isa),
        worker: Worker,
        spill: Option<&'a Path>,
    ) -> Result<Self, Error> {
        trim_heap();
        let HeapOverhead { loading, held } = job.overhead;
        let (programs, thread_pool) = (job.programs(worker)?, ThreadPool::new(threads));
        let needs = programs
            .iter()
            .flat_map(|it| &it.actions)
            .map(|it| tasks::scratch_len(&job.network, it));
        let scratch = thread_pool.threads()
            * needs.fold(job.merging_scratch(), usize::max).next_multiple_of(LANES);
        let actions: usize = programs.iter().map(|program| program.actions.len()).sum();
        let beside = held + (4 * scratch + actions * ACTION_BYTES).saturating_sub(FREE_BYTES);
        let plan = if spill.is_some() { Plan::for_all } else { Plan::unspilled };
        // If even loading does not fit, plan with no room, so that the error has the pool's
        // smallest size too.
        let room = if loading > memory.0 { 0 } else { memory.0.saturating_sub(beside) / 4 };
        let (plans, residency) = plan(&programs, &job.persistent, room).map_err(|needed| {
            Error::Budget { budget: memory, needed: Bytes(loading.max(4 * needed + beside)) }
        })?;
        trim_heap();
        let programs = programs.into_iter().zip(plans).collect();
        Ok(Self { job, programs, residency, isa, thread_pool, scratch, worker, spill })
    }

    /// Allocates the pool, and loads the `last` checkpoint, or else the model's initial weights.
    pub fn start(self, last: Option<&Reader>) -> Result<Learner, Error> {
        let Self { job, programs, residency, isa, thread_pool, scratch, worker, spill } = self;
        let mut learner = Learner {
            executor: Executor::new(programs, (&job.persistent, &job.start), residency, spill)?,
            report: Report::new(job.settings.steps),
            job,
            isa,
            thread_pool,
            scratch: vec![0.0; scratch],
            worker,
            is_resumed: last.is_some(),
            spent: Timings::default(),
        };
        learner.restore(last).map(|()| learner)
    }
}

impl Learner {
    /// Prepares to train on one thread and without a disk: nothing is spilled or checkpointed.
    pub fn in_memory(job: TrainJob, memory: Bytes, isa: Isa) -> Result<Self, Error> {
        Planned::new(job, (memory, 1, isa), Worker::ALONE, None)?.start(None)
    }

    /// Takes one optimizer step, and validates if that is due. Returns `None` once all steps are
    /// done. One of several workers needs their `ring`.
    pub fn step(&mut self, mut ring: Option<&mut dyn Ring>) -> Result<Option<Progress>, Error> {
        let [done, steps] = self.report.steps;
        if done >= steps {
            return Ok(None);
        }
        let (step, start) = (done + 1, Instant::now());
        let totals = self.passes(0, self.job.settings.batches(), &mut ring)?;
        self.spent.steps += start.elapsed().as_secs_f64();
        self.spent.loading += totals.loading.as_secs_f64();
        let (score, mut validation) = (totals.scores.score(), None);
        if let Some(loader) = self.job.loaders.get(1)
            && (step % self.job.settings.validate_every == 0 || step == steps)
        {
            let (start, batches) =
                (Instant::now(), loader.set.count.div_ceil(self.job.settings.batch as u64));
            validation = Some(self.passes(1, batches, &mut ring)?.scores.score());
            self.spent.validating += start.elapsed().as_secs_f64();
        }
        self.report.add(score, validation, std::mem::take(&mut self.is_resumed));
        Ok(Some(Progress { step, score, lr: self.job.settings.rate(done), validation }))
    }

    /// Runs program `number` on so many `batches`.
    fn passes(
        &mut self,
        number: usize,
        batches: u64,
        ring: &mut Option<&mut dyn Ring>,
    ) -> Result<Totals, Error> {
        let TrainJob { start, network, persistent, settings, loss, loaders, .. } = &self.job;
        let mut pass = Pass {
            network,
            persistent,
            settings,
            loss: *loss,
            loader: &loaders[number],
            done: self.report.steps[0],
            batch: 0,
            is_training: number == 0,
            isa: self.isa,
            thread_pool: &mut self.thread_pool,
            scratch: &mut self.scratch,
            totals: Totals::default(),
        };
        let Program { actions, updates, share, .. } = self.executor.program(number);
        let (all, updates, share) = (actions.len(), *updates, share.clone());
        for batch in 0..batches {
            pass.batch = batch;
            let count = updates.filter(|_| batch + 1 < batches).unwrap_or(all);
            self.executor.run((number, count), start, |action, writes, reads| {
                match action.task {
                    Task::Exchange(message) => {
                        let (ring, [written, ..]) =
                            (ring.as_deref_mut().expect("workers have a ring"), writes);
                        tasks::exchange(message, (ring, self.worker, &share), written, reads[0])
                    }
                    _ => pass.work(action, writes, reads),
                }
            })?;
        }
        Ok(pass.totals)
    }
}
