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
use crate::program::Program;
use crate::tasks::{Pass, ScoreSums};
use crate::{Error, Report, Ring, Score, Worker};

/// The most heap that planning and storing one action take.
const ACTION_BYTES: usize = 640;
/// This much of the actions and the scratch memory is covered by the process's fixed allowance, and
/// is not charged to the budget.
const FREE_BYTES: usize = 2 << 20;

/// Trains a job one step at a time. [`Trainer`](super::Trainer) adds checkpoints.
pub struct Learner {
    pub(super) job: TrainJob,
    pub(super) executor: Executor,
    isa: Isa,
    thread_pool: ThreadPool,
    scratch: Vec<f32>,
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
    spill: Option<&'a Path>,
}

impl<'a> Planned<'a> {
    pub fn new(
        job: TrainJob,
        (memory, threads, isa): (Bytes, usize, Isa),
        _worker: Worker,
        spill: Option<&'a Path>,
    ) -> Result<Self, Error> {
        trim_heap();
        let HeapOverhead { loading, held } = job.overhead;
        let (programs, thread_pool, batch) =
            (job.programs()?, ThreadPool::new(threads), job.settings.batch);
        let convolutions =
            (0..job.network.layers.len()).filter_map(|layer| job.network.convolution(layer, batch));
        let tables =
            convolutions.map(|layer| layer.scratch_len().max(layer.transposed().scratch_len()));
        let scratch =
            thread_pool.threads() * tables.fold(LANES, usize::max).next_multiple_of(LANES);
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
        Ok(Self { job, programs, residency, isa, thread_pool, scratch, spill })
    }

    /// Allocates the pool, and loads the `last` checkpoint, or else the model's initial weights.
    pub fn start(self, last: Option<&Reader>) -> Result<Learner, Error> {
        let Self { job, programs, residency, isa, thread_pool, scratch, spill } = self;
        let mut learner = Learner {
            executor: Executor::new(programs, &job.persistent, residency, spill)?,
            report: Report::new(job.settings.steps),
            job,
            isa,
            thread_pool,
            scratch: vec![0.0; scratch],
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
    /// done.
    pub fn step(&mut self, _ring: Option<&mut dyn Ring>) -> Result<Option<Progress>, Error> {
        let [done, steps] = self.report.steps;
        if done >= steps {
            return Ok(None);
        }
        let (step, start, mut score_sums) = (done + 1, Instant::now(), ScoreSums::default());
        self.pass(0, done, &mut score_sums)?;
        self.spent.steps += start.elapsed().as_secs_f64();
        let is_due = step % self.job.settings.validate_every == 0 || step == steps;
        let validation =
            (self.job.loaders.len() > 1 && is_due).then(|| self.validate()).transpose()?;
        self.report.add(score_sums.score(), validation, std::mem::take(&mut self.is_resumed));
        Ok(Some(Progress {
            step,
            score: score_sums.score(),
            lr: self.job.settings.rate(done),
            validation,
        }))
    }

    fn validate(&mut self) -> Result<Score, Error> {
        let (start, mut score_sums) = (Instant::now(), ScoreSums::default());
        for done in 0..self.job.loaders[1].set.count.div_ceil(self.job.settings.batch as u64) {
            self.pass(1, done, &mut score_sums)?;
        }
        self.spent.validating += start.elapsed().as_secs_f64();
        Ok(score_sums.score())
    }

    /// Runs one batch. `number` is 0 for the training set, and 1 for the validation set.
    fn pass(&mut self, number: usize, done: u64, score_sums: &mut ScoreSums) -> Result<(), Error> {
        let TrainJob { network, settings, loaders, loss, .. } = &self.job;
        let mut pass = Pass {
            network,
            settings,
            loss: *loss,
            loader: &loaders[number],
            done,
            is_training: number == 0,
            isa: self.isa,
            thread_pool: &mut self.thread_pool,
            scratch: &mut self.scratch,
            score_sums: *score_sums,
            loading: Default::default(),
        };
        self.executor.run(number, |action, operands| pass.work(action, operands))?;
        *score_sums = pass.score_sums;
        self.spent.loading += if pass.is_training { pass.loading.as_secs_f64() } else { 0.0 };
        Ok(())
    }
}
