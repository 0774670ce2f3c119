//! A run's steps, whatever keeps its state.

use std::path::Path;
use std::time::Instant;

use cloister_engine::trim_heap;
use cloister_graph::Bytes;
use cloister_kernels::{Isa, LANES, ThreadPool};
use cloister_vault::Reader;

use super::bookkeeping::Bookkeeping;
use super::{Job, Progress, Spent};
use crate::machine::Machine;
use crate::plan::{Keeping, Plan};
use crate::program::Program;
use crate::tasks::{Pass, Tally};
use crate::{Error, Report, Score};

/// What planning and holding one action take at most, and how much of that the allowance beside
/// the budget has room for.
const ACTION_BYTES: usize = 640;
const FREE_BYTES: usize = 2 << 20;

pub struct Learner {
    pub(super) job: Job,
    pub(super) machine: Machine,
    isa: Isa,
    thread_pool: ThreadPool,
    scratch: Vec<f32>,
    pub(super) report: Report,
    /// Until the first step after a restart.
    is_resumed: bool,
    pub(super) spent: Spent,
}

/// A job that fits, and has not touched a disk yet.
pub(super) struct Planned<'a> {
    pub job: Job,
    programs: Vec<(Program, Plan)>,
    keeping: Keeping,
    isa: Isa,
    thread_pool: ThreadPool,
    scratch: usize,
    spill: Option<&'a Path>,
}

impl<'a> Planned<'a> {
    pub fn new(
        job: Job,
        (memory, threads, isa): (Bytes, usize, Isa),
        spill: Option<&'a Path>,
    ) -> Result<Self, Error> {
        trim_heap();
        let Bookkeeping { loading, held } = job.bookkeeping;
        let (programs, thread_pool, batch) =
            (job.programs()?, ThreadPool::new(threads), job.settings.batch);
        let products =
            (0..job.network.layers.len()).filter_map(|layer| job.network.convolution(layer, batch));
        let tables =
            products.map(|layer| layer.scratch_len().max(layer.transposed().scratch_len()));
        let scratch =
            thread_pool.threads() * tables.fold(LANES, usize::max).next_multiple_of(LANES);
        let actions: usize = programs.iter().map(|program| program.actions.len()).sum();
        let beside = held + (4 * scratch + actions * ACTION_BYTES).saturating_sub(FREE_BYTES);
        let plan = if spill.is_some() { Plan::for_all } else { Plan::unspilled };
        // Planning in no room at all finds the least that the pool needs.
        let room = if loading > memory.0 { 0 } else { memory.0.saturating_sub(beside) / 4 };
        let (plans, keeping) = plan(&programs, &job.kept, room).map_err(|needed| {
            Error::Budget { budget: memory, needed: Bytes(loading.max(4 * needed + beside)) }
        })?;
        trim_heap();
        let programs = programs.into_iter().zip(plans).collect();
        Ok(Self { job, programs, keeping, isa, thread_pool, scratch, spill })
    }

    /// From the `last` commit, or else from the model.
    pub fn start(self, last: Option<&Reader>) -> Result<Learner, Error> {
        let Self { job, programs, keeping, isa, thread_pool, scratch, spill } = self;
        let mut learner = Learner {
            machine: Machine::new(programs, &job.kept, keeping, spill)?,
            report: Report::new(job.settings.steps),
            job,
            isa,
            thread_pool,
            scratch: vec![0.0; scratch],
            is_resumed: last.is_some(),
            spent: Spent::default(),
        };
        learner.restore(last).map(|()| learner)
    }
}

impl Learner {
    /// On one thread and without a disk: nothing is spilled or mirrored.
    pub fn in_memory(job: Job, memory: Bytes, isa: Isa) -> Result<Self, Error> {
        Planned::new(job, (memory, 1, isa), None)?.start(None)
    }

    /// `None` once all are done.
    pub fn step(&mut self) -> Result<Option<Progress>, Error> {
        let [done, steps] = self.report.steps;
        if done >= steps {
            return Ok(None);
        }
        let (step, start, mut tally) = (done + 1, Instant::now(), Tally::default());
        self.pass(0, done, &mut tally)?;
        self.spent.steps += start.elapsed().as_secs_f64();
        let is_due = step % self.job.settings.validate_every == 0 || step == steps;
        let validation =
            (self.job.feeds.len() > 1 && is_due).then(|| self.validate()).transpose()?;
        self.report.add(tally.score(), validation, std::mem::take(&mut self.is_resumed));
        Ok(Some(Progress {
            step,
            score: tally.score(),
            lr: self.job.settings.rate(done),
            validation,
        }))
    }

    fn validate(&mut self) -> Result<Score, Error> {
        let (start, mut tally) = (Instant::now(), Tally::default());
        for done in 0..self.job.feeds[1].set.count.div_ceil(self.job.settings.batch as u64) {
            self.pass(1, done, &mut tally)?;
        }
        self.spent.validating += start.elapsed().as_secs_f64();
        Ok(tally.score())
    }

    /// One batch of the training set, which is number 0, or of the validation set.
    fn pass(&mut self, number: usize, done: u64, tally: &mut Tally) -> Result<(), Error> {
        let Job { network, settings, feeds, loss, .. } = &self.job;
        let mut pass = Pass {
            network,
            settings,
            loss: *loss,
            feed: &feeds[number],
            done,
            learns: number == 0,
            isa: self.isa,
            thread_pool: &mut self.thread_pool,
            scratch: &mut self.scratch,
            tally: *tally,
            loading: Default::default(),
        };
        self.machine.run(number, |action, operands| pass.work(action, operands))?;
        *tally = pass.tally;
        self.spent.loading += if pass.learns { pass.loading.as_secs_f64() } else { 0.0 };
        Ok(())
    }
}
