//! A whole run, from its start or its last checkpoint to the sealed result.

mod export;
mod job;
mod learner;
mod overhead;
mod weights;

use std::path::PathBuf;
use std::time::Instant;

use cloister_graph::Bytes;
use cloister_kernels::Isa;
use cloister_vault::file::Output;
use cloister_vault::{Access, Key, Kind};
use serde::Serialize;

use self::learner::Planned;
use crate::checkpoint::Checkpoint;
use crate::{Error, Report, Score};

pub use job::TrainJob;
pub use learner::Learner;

const RESULT: Output = Output::Sealed(Kind::Model);

/// The options that the host chooses. None of them changes the result.
pub struct HostOptions {
    /// The folder for the checkpoint and for spilled tensors.
    pub state: PathBuf,
    /// Where the trained model is written.
    pub output: PathBuf,
    /// The memory budget.
    pub memory: Bytes,
    /// The number of threads that compute.
    pub threads: usize,
    /// The instruction set that the kernels use.
    pub isa: Isa,
    /// The number of steps between checkpoints. With 0, none is saved.
    pub mirror_every: u64,
}

/// The result of one step.
#[derive(Clone, Copy, Serialize)]
pub struct Progress {
    /// The step's number, counted from 1.
    pub step: u64,
    /// The loss and accuracy on the step's batch.
    #[serde(flatten)]
    pub score: Score,
    /// The learning rate that the step used.
    pub lr: f64,
    /// The score on the validation set, if this step was validated.
    pub validation: Option<Score>,
}

/// Where this process has spent its time, in seconds.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Timings {
    /// Loading the checkpoint or the initial weights.
    pub restoring: f64,
    /// All training steps, including `loading` and `mirroring`.
    pub steps: f64,
    /// Reading and decrypting training batches.
    pub loading: f64,
    /// Saving checkpoints.
    pub mirroring: f64,
    /// Scoring the validation set.
    pub validating: f64,
}

/// The result of a finished run.
pub struct TrainOutcome {
    /// The scores of the whole run.
    pub report: Report,
    /// The number of steps that earlier processes had done.
    pub resumed_at: u64,
    /// This process's timings.
    pub spent: Timings,
}

/// Trains a job to its end with checkpoints, resuming from the last one if there is any.
pub struct Trainer {
    learner: Learner,
    host: HostOptions,
    checkpoint: Checkpoint,
}

impl Trainer {
    /// Plans the job, locks the checkpoint's folder, and restores the checkpoint that is there. If
    /// that is refused, it is left unchanged.
    pub fn open(job: TrainJob, state_key: Key, host: HostOptions) -> Result<Self, Error> {
        // An output that cannot be written is refused now, and not after the last step.
        RESULT.check(&host.output)?;
        if host.output.parent() != Some(&host.state) {
            drop(RESULT.create(&host.output, Access::Usual)?);
        }
        let planned = Planned::new(
            job,
            (host.memory, host.threads, host.isa),
            crate::Worker::ALONE,
            Some(&host.state),
        )?;
        let (run, sections) = (planned.job.binding()?, planned.job.checkpoint_sections());
        let mut checkpoint = Checkpoint::lock(&host.state, state_key, run, sections)?;
        let (start, last) = (Instant::now(), checkpoint.last()?);
        let mut learner = planned.start(last.as_ref())?;
        if let Some(reader) = &last
            && !learner.restore_report(reader)?
        {
            return Err(checkpoint.damaged("its progress cannot be read"));
        }
        learner.spent.restoring = start.elapsed().as_secs_f64();
        if last.is_none() && host.mirror_every > 0 {
            learner.save(&mut checkpoint)?;
        }
        Ok(Self { learner, host, checkpoint })
    }

    /// The progress so far, including that of earlier processes.
    pub fn report(&self) -> &Report {
        &self.learner.report
    }

    /// Takes the remaining steps, and seals the trained model under `key`. `observe` sees each step
    /// before it is checkpointed, and can stop the run by returning an error.
    pub fn run<E: From<Error>>(
        self,
        key: &Key,
        observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
    ) -> Result<TrainOutcome, E> {
        self.run_with(key, observe, |_| Ok(()))
    }

    /// Like [`Self::run`], and calls `saved` after each checkpoint but the last.
    pub(crate) fn run_with<E: From<Error>>(
        self,
        key: &Key,
        mut observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
        mut saved: impl FnMut(&mut Checkpoint) -> Result<(), E>,
    ) -> Result<TrainOutcome, E> {
        let Self { mut learner, host, mut checkpoint } = self;
        let ([resumed_at, steps], every) = (learner.report.steps, host.mirror_every);
        while let Some(progress) = learner.step(None)? {
            observe(&progress, &learner.report)?;
            if every > 0 && (progress.step % every == 0 || progress.step == steps) {
                let start = Instant::now();
                learner.save(&mut checkpoint)?;
                if progress.step == steps {
                    checkpoint.wait()?;
                } else {
                    saved(&mut checkpoint)?;
                }
                learner.spent.mirroring += start.elapsed().as_secs_f64();
            }
        }
        learner.spent.steps += learner.spent.mirroring;
        let file = RESULT.create(&host.output, Access::Usual).map_err(Error::from)?;
        learner.export(file, &host.output, key)?.commit_sealed(key).map_err(Error::from)?;
        Ok(TrainOutcome { report: learner.report, resumed_at, spent: learner.spent })
    }
}
