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
use crate::{Error, Report, Ring, Score, Worker};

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
    pub(crate) host: HostOptions,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) worker: Worker,
    /// Whether the learner was loaded from a checkpoint.
    is_resumed: bool,
}

impl Trainer {
    /// Plans the job, locks the checkpoint's folder, and restores the checkpoint that is there. If
    /// that is refused, it is left unchanged.
    pub fn open(job: TrainJob, state_key: Key, host: HostOptions) -> Result<Self, Error> {
        Self::open_as(Worker::ALONE, job, state_key, host)
    }

    /// The progress so far, including that of earlier processes.
    pub fn report(&self) -> &Report {
        &self.learner.report
    }

    /// Takes the remaining steps, and seals the trained model under `key`. `observe` sees each step
    /// before it is checkpointed, and can stop the run by returning an error.
    pub fn run<E: From<Error>>(
        mut self,
        key: &Key,
        observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
    ) -> Result<TrainOutcome, E> {
        let resumed_at = self.report().steps[0];
        self.take_steps(None, observe, |_| Ok(()))?;
        self.export(key)?;
        Ok(TrainOutcome { spent: self.spent(), report: self.learner.report, resumed_at })
    }

    /// Like [`Self::open`], for one of several workers.
    pub(crate) fn open_as(
        worker: Worker,
        job: TrainJob,
        state_key: Key,
        host: HostOptions,
    ) -> Result<Self, Error> {
        // An output that cannot be written is refused now, and not after the last step.
        RESULT.check(&host.output)?;
        if host.output.parent() != Some(&host.state) {
            drop(RESULT.create(&host.output, Access::Usual)?);
        }
        let planned = host.plan(job, worker)?;
        let mut checkpoint = Checkpoint::lock(&host.state, state_key, planned.job.state_layout()?)?;
        let (learner, is_resumed) = load(planned, &mut checkpoint)?;
        let mut trainer = Self { learner, host, checkpoint, worker, is_resumed };
        if !is_resumed && trainer.host.mirror_every > 0 {
            trainer.save()?;
        }
        Ok(trainer)
    }

    /// Discards all that is in memory, which a broken step may have left in any state, and goes on
    /// from the last checkpoint as `worker`.
    pub(crate) fn reload(self, worker: Worker) -> Result<Self, Error> {
        let Self { learner, host, mut checkpoint, .. } = self;
        let spent = learner.spent;
        let planned = host.plan(into_job(learner), worker)?;
        let (mut learner, is_resumed) = load(planned, &mut checkpoint)?;
        learner.spent = Timings { restoring: spent.restoring + learner.spent.restoring, ..spent };
        Ok(Self { learner, host, checkpoint, worker, is_resumed })
    }

    /// Orders trainers by their progress. One that has resumed at step 0 is ahead of a new one,
    /// since its report will count a restart.
    pub(crate) fn position(&self) -> u64 {
        let done = self.report().steps[0];
        done + u64::from(self.is_resumed || done > 0)
    }

    /// Takes the remaining steps, and calls `saved` after each checkpoint but the last.
    pub(crate) fn take_steps<E: From<Error>>(
        &mut self,
        mut ring: Option<&mut dyn Ring>,
        mut observe: impl FnMut(&Progress, &Report) -> Result<(), E>,
        mut saved: impl FnMut(&mut Checkpoint) -> Result<(), E>,
    ) -> Result<(), E> {
        let (steps, every) = (self.report().steps[1], self.host.mirror_every);
        while let Some(progress) = self.learner.step(ring.as_mut().map(|ring| &mut **ring as _))? {
            observe(&progress, self.report())?;
            if every > 0 && (progress.step % every == 0 || progress.step == steps) {
                let start = Instant::now();
                self.save()?;
                if progress.step == steps {
                    self.checkpoint.wait()?;
                } else {
                    saved(&mut self.checkpoint)?;
                }
                self.learner.spent.mirroring += start.elapsed().as_secs_f64();
            }
        }
        Ok(())
    }

    pub(crate) fn save(&mut self) -> Result<(), Error> {
        self.learner.save(&mut self.checkpoint)
    }

    /// Seals the model with its current weights under `key`.
    pub(crate) fn export(&mut self, key: &Key) -> Result<(), Error> {
        let file = RESULT.create(&self.host.output, Access::Usual)?;
        Ok(self.learner.export(file, &self.host.output, key)?.commit_sealed(key)?)
    }

    pub(crate) fn spent(&self) -> Timings {
        let spent = self.learner.spent;
        Timings { steps: spent.steps + spent.mirroring, ..spent }
    }
}

impl HostOptions {
    fn plan(&self, job: TrainJob, worker: Worker) -> Result<Planned<'_>, Error> {
        Planned::new(job, (self.memory, self.threads, self.isa), worker, Some(&self.state))
    }
}

/// Starts from the last checkpoint, and also returns whether there is one.
fn load(planned: Planned, checkpoint: &mut Checkpoint) -> Result<(Learner, bool), Error> {
    let (start, last) = (Instant::now(), checkpoint.last()?);
    let mut learner = planned.start(last.as_ref())?;
    if let Some(reader) = &last
        && !learner.restore_report(reader)?
    {
        return Err(checkpoint.damaged("its progress cannot be read"));
    }
    learner.spent.restoring = start.elapsed().as_secs_f64();
    Ok((learner, last.is_some()))
}

/// Frees the learner's pool, so that the next one fits the budget.
fn into_job(learner: Learner) -> TrainJob {
    learner.job
}
