//! Checking what a host hands back from an attested run.

use std::path::{Path, PathBuf};

use cloister_client::ErrorKind;
use cloister_train::{Report, TrainOrder};
use cloister_vault::{Error as VaultError, Key, KeyFile, Kind as Content, Reader, Writer};

use crate::Error;
use crate::local::check_distinct;

/// Checks a run's results against the owner's key and run file.
pub struct RunVerifier {
    key: Key,
    key_path: PathBuf,
    order_path: PathBuf,
}

/// A trained model that has passed the checks.
pub struct Collected {
    /// The run's final report.
    pub report: Report,
    /// The owner's copy of the model.
    pub sealed: PathBuf,
    /// False for a run file of version 1, whose results do not name their run.
    pub is_bound: bool,
}

impl RunVerifier {
    /// Loads the key. The run file is `order`, or else beside the key.
    pub fn new(key_path: PathBuf, order: Option<PathBuf>) -> Result<Self, Error> {
        let order_path = order.unwrap_or_else(|| key_path.with_extension(&TrainOrder::SUFFIX[1..]));
        Ok(Self { key: KeyFile::Sealing.load(&key_path)?, key_path, order_path })
    }

    /// Opens a report from any run under this key.
    pub fn any_report(&self, path: &Path) -> Result<Report, Error> {
        Ok(Report::open(path, &self.key)?.0)
    }

    /// Opens a report, and checks that it is from the run that the run file describes.
    pub fn report(&self, path: &Path) -> Result<(Report, TrainOrder), Error> {
        let (report, run) = Report::open(path, &self.key)?;
        let order = TrainOrder::open(&self.order_path, &self.key).map_err(|error| match error {
            missing if missing.is_not_found() => Error::input(format!(
                "there is no run file {} to check the report against; name it with --order",
                self.order_path.display()
            )),
            other => other.into(),
        })?;
        if run != order.run() || report.steps[1] != order.settings.steps {
            return Err(self.foreign(path));
        }
        Ok((report, order))
    }

    /// Checks that the run has finished with the model at `trained`, and seals a copy into
    /// `output`.
    pub fn collect(
        &self,
        report_path: &Path,
        trained: &Path,
        output: Option<PathBuf>,
    ) -> Result<Collected, Error> {
        let (report, order) = self.report(report_path)?;
        let [done, steps] = report.steps;
        let Some(weights) = report.weights_sha256.filter(|_| done == steps) else {
            return Err(refuse(format!(
                "{} is from step {done} of {steps}, before the run's end; have the host finish the \
                 run, and hand back its last report",
                report_path.display()
            )));
        };
        let (model, description) =
            Reader::open(trained, &self.key, Content::Model).map_err(|error| match error {
                VaultError::WrongKey { .. } => self.foreign(trained),
                other => other.into(),
            })?;
        if model.run() != order.run() {
            return Err(self.foreign(trained));
        }

        let sealed = output.map_or_else(|| self.usual_output(&weights), Ok)?;
        check_distinct(&sealed, trained)?;
        let (form, lens) = ((Content::Model, model.cipher()), Vec::from_iter(model.section_lens()));
        let mut copy = Writer::create(&sealed, &self.key, form, &description, &lens)?;
        if Report::hash_weights(&model, |bytes| copy.write(bytes))? != weights {
            return Err(refuse(format!(
                "{} does not have the weights that the run has ended with; ask the host for the \
                 run's own file",
                trained.display()
            )));
        }
        copy.finish()?;
        Ok(Collected { report, sealed, is_bound: order.run().is_some() })
    }

    /// The default output is beside the key, where other commands will find the key. The user has
    /// not named this path, so a different model there is never replaced.
    fn usual_output(&self, weights: &[u8; 32]) -> Result<PathBuf, Error> {
        let path = self.key_path.with_extension("sealed");
        let found = Reader::open(&path, &self.key, Content::Model)
            .and_then(|(model, _)| Report::hash_weights(&model, |_| Ok(())));
        match found {
            Err(error) if error.is_not_found() => Ok(path),
            Ok(found) if found == *weights => Ok(path),
            _ => Err(Error::input(format!("{} exists; name the output with -o", path.display()))),
        }
    }

    fn foreign(&self, path: &Path) -> Error {
        refuse(format!(
            "{} is not from the run that {} describes; ask the host for that run's own files",
            path.display(),
            self.order_path.display()
        ))
    }
}

fn refuse(message: String) -> Error {
    Error::new(ErrorKind::Integrity, message)
}
