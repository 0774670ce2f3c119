//! Runs a job without a server, for debugging. One person acts as every party; all else works as in
//! a real instance.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use cloister_protocol::job::policy::{JobPath, Party, RECORDS};
use cloister_protocol::job::{Error, Exit};
use cloister_vault::cancel;

use super::{Download, Job, Upload, VerifiedParty};

/// How often a run checks whether its caller has been cancelled.
const POLL: Duration = Duration::from_millis(50);

/// A job whose owner acts as every party.
pub struct LocalJob(pub Arc<Job>);

impl LocalJob {
    /// Starts an upload as the first party that may write `job_path`. Returns `None` if no party
    /// may.
    pub fn put(&self, job_path: JobPath) -> Option<Result<Upload, Error>> {
        let caller = self
            .find_party(|party| party.write.cover(job_path.path()))
            .filter(|_| !job_path.path().starts_with(RECORDS))?;
        Some(self.0.put(&caller, job_path))
    }

    /// Marks all folders complete, runs the program or pipeline `name` to its end, and returns each
    /// program's exit status.
    pub fn run(&self, name: &str) -> Result<Vec<(String, Exit)>, Error> {
        let caller = self.find_party(|party| party.run.iter().any(|run| run == name));
        let caller =
            caller.ok_or_else(|| Error::Denied(format!("the policy lets nobody run {name:?}")))?;
        let root = "/".parse().map_err(Error::Invalid)?;
        for (name, _) in self.0.terms().parties.iter().filter(|it| it.1.write.touch(&root)) {
            self.0.complete(&VerifiedParty(name.clone()), &root)?;
        }
        let (sender, exits) = mpsc::channel();
        self.0.start(&caller, name, move |ended| _ = sender.send(ended))?;
        let exits = loop {
            match exits.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) if cancel::check().is_ok() => {}
                Err(RecvTimeoutError::Timeout) => self.0.sandbox.interrupt(),
                ended => break ended,
            }
        };
        cancel::check().map_err(|error| Error::System(error.to_string()))?;
        exits.map_err(|_| Error::System("an internal fault ended the run".into()))
    }

    /// Every file that the programs have written, including their records.
    pub fn results(&self) -> Result<Vec<(JobPath, Download)>, Error> {
        let root = "/".parse().map_err(Error::Invalid)?;
        let entries =
            self.0.entries(&root, |entry, node| node.digest.is_none().then_some(entry))?;
        let paths = entries.into_iter().filter_map(|entry| entry.path.parse().ok());
        paths.map(|job_path| self.0.download(&job_path).map(|file| (job_path, file))).collect()
    }

    fn find_party(&self, may: impl Fn(&Party) -> bool) -> Option<VerifiedParty> {
        self.0
            .terms()
            .parties
            .iter()
            .find(|(_, party)| may(party))
            .map(|(name, _)| VerifiedParty(name.clone()))
    }
}
