//! A run from its start or its last commit to its end.

mod job;
mod storing;

use std::path::PathBuf;
use std::time::Instant;

use cloister_engine::{Bytes, trim_heap};
use cloister_kernels::{Crew, Isa, LANES};
use cloister_vault::{Access, AtomicFile, Key};
pub use job::{Job, Source};
use serde::Serialize;

use crate::machine::Machine;
use crate::plan::Plan;
use crate::state::State;
use crate::tasks::{Pass, Tally};
use crate::{Error, Report, Score};

/// What planning and holding one action take at most, and how much of that the allowance beside
/// the budget has room for.
const ACTION_BYTES: usize = 640;
const FREE_BYTES: usize = 2 << 20;

/// The host's choices. None changes the result.
pub struct Host {
    pub state: PathBuf,
    pub output: PathBuf,
    pub memory: Bytes,
    pub threads: usize,
    pub isa: Isa,
    /// Zero is never.
    pub mirror_every: u64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Progress {
    /// From 1 on.
    pub step: u64,
    #[serde(flatten)]
    pub score: Score,
    pub lr: f64,
    pub validation: Option<Score>,
}

/// This process's seconds. Loading and mirroring are parts of the steps' time.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Spent {
    pub restoring: f64,
    pub steps: f64,
    pub loading: f64,
    pub mirroring: f64,
    pub validating: f64,
}

pub struct Outcome {
    pub report: Report,
    /// The steps that earlier processes had done.
    pub resumed_at: u64,
    pub spent: Spent,
}

pub struct Trainer {
    job: Job,
    host: Host,
    machine: Machine,
    state: State,
    crew: Crew,
    scratch: Vec<f32>,
    report: Report,
    is_resumed: bool,
    spent: Spent,
}

impl Trainer {
    /// Plans, takes the state's folder, and restores what is there. A refusal changes nothing.
    pub fn open(job: Job, state_key: Key, host: Host) -> Result<Self, Error> {
        // An output that cannot be written is refused now, and not after the last step.
        if host.output.parent() != Some(&host.state) {
            drop(AtomicFile::create(&host.output, Access::Usual)?);
        }
        let (programs, crew, batch) =
            (job.programs()?, Crew::new(host.threads), job.settings.batch);
        let products =
            (0..job.network.layers.len()).filter_map(|layer| job.network.convolution(layer, batch));
        let tables =
            products.map(|layer| layer.scratch_len().max(layer.transposed().scratch_len()));
        let scratch = crew.threads() * tables.fold(LANES, usize::max).next_multiple_of(LANES);
        let actions: usize = programs.iter().map(|program| program.actions.len()).sum();
        let beside = (4 * scratch + actions * ACTION_BYTES).saturating_sub(FREE_BYTES);
        let (plans, keeping) =
            Plan::for_all(&programs, &job.kept, host.memory.0.saturating_sub(beside) / 4).map_err(
                |needed| Error::Budget { budget: host.memory, needed: Bytes(4 * needed + beside) },
            )?;
        trim_heap();

        let mut state = State::hold(&host.state, state_key, job.binding()?, job.state_sections())?;
        let (start, last) = (Instant::now(), state.last()?);
        let machine = Machine::new(
            programs.into_iter().zip(plans).collect(),
            &job.kept,
            keeping,
            &host.state,
        )?;
        let (report, scratch, spent) =
            (Report::new(job.settings.steps), vec![0.0; scratch], Spent::default());
        let mut trainer = Self {
            job,
            host,
            machine,
            state,
            crew,
            scratch,
            report,
            is_resumed: last.is_some(),
            spent,
        };
        trainer.restore(last.as_ref())?;
        trainer.spent.restoring = start.elapsed().as_secs_f64();
        if last.is_none() && trainer.host.mirror_every > 0 {
            trainer.save()?;
        }
        Ok(trainer)
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Does the steps that are left, and seals the model under `key`. `observe` sees each step before
    /// it is mirrored, and ends the run with an error.
    pub fn run<E: From<Error>>(
        mut self,
        key: &Key,
        mut observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
    ) -> Result<Outcome, E> {
        let ([resumed_at, steps], every) = (self.report.steps, self.host.mirror_every);
        for step in resumed_at + 1..=steps {
            let (start, mut tally) = (Instant::now(), Tally::default());
            self.pass(0, step - 1, &mut tally)?;
            self.spent.steps += start.elapsed().as_secs_f64();
            let is_due = |every: u64| step % every == 0 || step == steps;
            let validates = self.job.feeds.len() > 1 && is_due(self.job.settings.validate_every);
            let validation = validates.then(|| self.validate()).transpose()?;
            self.report.add(tally.score(), validation, self.is_resumed && step == resumed_at + 1);
            let lr = self.job.settings.rate(step - 1);
            observe(&Progress { step, score: tally.score(), lr, validation }, &self.report)?;
            if every > 0 && is_due(every) {
                let start = Instant::now();
                self.save()?;
                if step == steps {
                    self.state.wait()?;
                }
                self.spent.mirroring += start.elapsed().as_secs_f64();
            }
        }
        self.spent.steps += self.spent.mirroring;
        let output = self.host.output.clone();
        self.report.weights_sha256 = Some(self.export(&output, key)?);
        Ok(Outcome { report: self.report, resumed_at, spent: self.spent })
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
            isa: self.host.isa,
            crew: &mut self.crew,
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
