//! A job on plain files, for debugging. One person plays every party, and all else is as it would be.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use cloister_protocol::job::policy::{JobPath, Party, RECORDS};
use cloister_protocol::job::{Error, Exit};
use cloister_vault::cancel;

use super::{Caller, Download, Job, Upload};

/// How soon a run is stopped if its caller is cancelled.
const POLL: Duration = Duration::from_millis(50);

pub struct LocalJob(pub Arc<Job>);

impl LocalJob {
    /// `None` if it is nobody's to put in.
    pub fn put(&self, place: JobPath) -> Option<Result<Upload, Error>> {
        let caller = self
            .anyone(|party| party.write.cover(place.path()))
            .filter(|_| !place.path().starts_with(RECORDS))?;
        Some(self.0.put(&caller, place))
    }

    pub fn run(&self, name: &str) -> Result<Vec<(String, Exit)>, Error> {
        let caller = self.anyone(|party| party.run.iter().any(|run| run == name));
        let caller =
            caller.ok_or_else(|| Error::Denied(format!("the policy lets nobody run {name:?}")))?;
        let root = "/".parse().map_err(Error::Invalid)?;
        for (name, _) in self.0.terms().parties.iter().filter(|it| it.1.write.touch(&root)) {
            self.0.complete(&Caller(name.clone()), &root)?;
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

    /// All that the programs have written, and their records.
    pub fn results(&self) -> Result<Vec<(JobPath, Download)>, Error> {
        let root = "/".parse().map_err(Error::Invalid)?;
        let entries =
            self.0.entries(&root, |entry, node| node.digest.is_none().then_some(entry))?;
        let places = entries.into_iter().filter_map(|entry| entry.path.parse().ok());
        places.map(|place| self.0.take_out(&place).map(|file| (place, file))).collect()
    }

    fn anyone(&self, may: impl Fn(&Party) -> bool) -> Option<Caller> {
        self.0
            .terms()
            .parties
            .iter()
            .find(|(_, party)| may(party))
            .map(|(name, _)| Caller(name.clone()))
    }
}
