//! A run from its start or its last commit to its end.

mod bookkeeping;
mod job;
mod learner;
mod storing;

use std::path::PathBuf;
use std::time::Instant;

use cloister_graph::Bytes;
use cloister_kernels::Isa;
use cloister_vault::file::Output;
use cloister_vault::{Access, Key, Kind};
use learner::Planned;
use serde::Serialize;

use crate::state::State;
use crate::{Error, Report, Score};

pub use job::{Job, Source};
pub use learner::Learner;

const RESULT: Output = Output::Sealed(Kind::Model);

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
    learner: Learner,
    host: Host,
    state: State,
}

impl Trainer {
    /// Plans, takes the state's folder, and restores what is there. A refusal changes nothing.
    pub fn open(job: Job, state_key: Key, host: Host) -> Result<Self, Error> {
        // An output that cannot be written is refused now, and not after the last step.
        RESULT.check(&host.output)?;
        if host.output.parent() != Some(&host.state) {
            drop(RESULT.create(&host.output, Access::Usual)?);
        }
        let planned = Planned::new(job, (host.memory, host.threads, host.isa), Some(&host.state))?;
        let (run, sections) = (planned.job.binding()?, planned.job.state_sections());
        let mut state = State::hold(&host.state, state_key, run, sections)?;
        let (start, last) = (Instant::now(), state.last()?);
        let mut learner = planned.start(last.as_ref())?;
        if let Some(reader) = &last
            && !learner.restore_report(reader)?
        {
            return Err(state.damaged("its progress cannot be read"));
        }
        learner.spent.restoring = start.elapsed().as_secs_f64();
        if last.is_none() && host.mirror_every > 0 {
            learner.save(&mut state)?;
        }
        Ok(Self { learner, host, state })
    }

    pub fn report(&self) -> &Report {
        &self.learner.report
    }

    /// Does the steps that are left, and seals the model under `key`. `observe` sees each step before
    /// it is mirrored, and ends the run with an error.
    pub fn run<E: From<Error>>(
        self,
        key: &Key,
        mut observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
    ) -> Result<Outcome, E> {
        let Self { mut learner, host, mut state } = self;
        let ([resumed_at, steps], every) = (learner.report.steps, host.mirror_every);
        while let Some(progress) = learner.step()? {
            observe(&progress, &learner.report)?;
            if every > 0 && (progress.step % every == 0 || progress.step == steps) {
                let start = Instant::now();
                learner.save(&mut state)?;
                if progress.step == steps {
                    state.wait()?;
                }
                learner.spent.mirroring += start.elapsed().as_secs_f64();
            }
        }
        learner.spent.steps += learner.spent.mirroring;
        let file = RESULT.create(&host.output, Access::Usual).map_err(Error::from)?;
        learner.export(file, &host.output, key)?.commit_sealed(key).map_err(Error::from)?;
        Ok(Outcome { report: learner.report, resumed_at, spent: learner.spent })
    }
}
