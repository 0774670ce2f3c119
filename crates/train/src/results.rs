//! What an attested run leaves for its owner: reports along the way, and the trained model.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cloister_vault::Key;

use crate::{AttestedRun, Error, HostOptions, Report, Ring, Trainer};

const REPORT_EVERY: Duration = Duration::from_secs(5);
/// The least time between two uploads of the checkpoint. Training waits for each, so it also gets
/// this many times as long as the last one took.
const UPLOAD_EVERY: Duration = Duration::from_secs(5);
const UPLOAD_SHARE: u32 = 9;

/// Copies a file of the checkpoint's folder to lasting storage.
pub(crate) type Upload<'a> = &'a dyn Fn(&Path) -> Result<(), Error>;

/// Writes a run's results, and uploads them if its folder does not last.
pub(crate) struct Results<'a> {
    key: Key,
    checkpoint: PathBuf,
    model: PathBuf,
    report: PathBuf,
    upload: Option<Upload<'a>>,
}

impl<'a> Results<'a> {
    /// `key` seals the reports and the trained model.
    pub fn new(key: Key, host: &HostOptions, upload: Option<Upload<'a>>) -> Self {
        Self {
            key,
            checkpoint: host.state.join(AttestedRun::CHECKPOINT),
            model: host.output.clone(),
            report: host.state.join(AttestedRun::REPORT),
            upload,
        }
    }

    /// Takes the remaining steps, and saves a report now and then. Of several workers, only the
    /// first uploads it, with the checkpoint.
    pub fn take_steps(
        &self,
        trainer: &mut Trainer,
        ring: Option<&mut dyn Ring>,
    ) -> Result<(), Error> {
        let ([done, steps], mut last) = (trainer.report().steps, None::<Instant>);
        tracing::info!("training from step {done} of {steps}");
        // The run continues even if the loss diverges, since stopping would reveal that to the
        // host.
        let report = |_: &_, report: &Report| {
            if last.is_none_or(|last| last.elapsed() > REPORT_EVERY) {
                report.save(&self.report, &self.key)?;
                last = Some(Instant::now());
            }
            Ok(())
        };
        let upload = self.upload.filter(|_| trainer.worker.rank == 0);
        let mut due = Instant::now() + UPLOAD_EVERY;
        trainer.take_steps(ring, report, |checkpoint| {
            if let Some(upload) = upload.filter(|_| Instant::now() >= due) {
                let started = Instant::now();
                checkpoint.wait()?;
                upload(&self.checkpoint).and_then(|()| upload(&self.report))?;
                due = Instant::now() + UPLOAD_EVERY.max(UPLOAD_SHARE * started.elapsed());
            }
            Ok(())
        })
    }

    /// Writes the trained model and the final report.
    pub fn save(&self, trainer: &mut Trainer) -> Result<(), Error> {
        trainer.export(&self.key)?;
        Ok(trainer.report().save(&self.report, &self.key)?)
    }

    /// Uploads the results of a finished run.
    pub fn upload(&self) -> Result<(), Error> {
        let Some(upload) = self.upload else { return Ok(()) };
        // The report is last, so that one that says "done" has its model beside it.
        let paths = [&self.checkpoint, &self.model, &self.report];
        paths.into_iter().filter(|path| path.exists()).try_for_each(|path| upload(path))
    }
}
