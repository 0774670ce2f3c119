//! Tracks whether each party has finished uploading its folders, so that no run reads half of one.
//!
//! A file is complete once it exists. Only a folder's writer knows when the folder is complete, and
//! says so by calling `complete` or by starting the run itself. After `begin`, only `complete`
//! counts.

use std::collections::BTreeSet;

use cloister_protocol::job::Error;
use cloister_protocol::job::policy::{JobPath, SuppliedInput};

use super::{Job, JobState, VerifiedParty, require};
use crate::files::Tree;
use crate::lock;

/// The folders that one party has declared begun or complete. Both sets hold only paths within the
/// party's supplied inputs.
#[derive(Default)]
pub(super) struct FolderProgress {
    complete: BTreeSet<JobPath>,
    begun: BTreeSet<JobPath>,
}

impl Job {
    /// Blocks every run that reads the caller's files in `folder`, until [`Job::complete`] is
    /// called.
    pub(crate) fn begin(&self, caller: &VerifiedParty, folder: &JobPath) -> Result<(), Error> {
        self.check_folder(caller, folder)?;
        let mut state = self.idle()?;
        self.check_takes_input(&state)?;
        let begun = &mut state.progress.entry(caller.0.clone()).or_default().begun;
        let most = self.terms().limits.files + self.inputs_supplied_by(caller).count();
        if begun.len() >= most {
            return Err(Error::TooLarge(format!(
                "{} has begun {most} folders; complete some first",
                caller.0
            )));
        }
        begun.extend(
            self.inputs_supplied_by(caller)
                .filter_map(|job_path| job_path.overlap(folder))
                .cloned(),
        );
        Ok(())
    }

    /// Records that the caller has uploaded all of its files in `folder` and below.
    pub(crate) fn complete(&self, caller: &VerifiedParty, folder: &JobPath) -> Result<(), Error> {
        self.check_folder(caller, folder)?;
        let mut state = lock(&self.state);
        let FolderProgress { complete, begun } =
            state.progress.entry(caller.0.clone()).or_default();
        begun.retain(|job_path| !folder.covers(job_path.path()));
        complete
            .extend(self.inputs_supplied_by(caller).filter(|it| folder.covers(it.path())).cloned());
        Ok(())
    }

    /// Whether a run has to wait for this input. Files that the policy names individually are
    /// checked separately.
    pub(super) fn awaits(
        &self,
        (state, tree): (&JobState, &Tree),
        SuppliedInput { writer, job_path, .. }: &SuppliedInput,
        is_writers_run: bool,
    ) -> bool {
        let progress = state.progress.get(writer);
        if progress
            .is_some_and(|progress| progress.begun.iter().any(|it| it.overlap(job_path).is_some()))
        {
            return true;
        }
        let is_settled_file = !job_path.is_folder()
            && (tree.find(job_path.path()).is_some() || self.inputs.cover(job_path.path()));
        !(is_writers_run
            || is_settled_file
            || progress.is_some_and(|progress| progress.complete.contains(job_path))
            || self.terms().holds(job_path.path(), |file| file.optional))
    }

    /// The inputs that some party's run would have to wait for.
    pub(super) fn awaited<'a>(
        &'a self,
        now: (&'a JobState, &'a Tree),
    ) -> impl Iterator<Item = &'a JobPath> {
        let is_awaited = move |supply: &&SuppliedInput| {
            let mut others =
                self.terms().parties.iter().filter(|(name, _)| **name != supply.writer);
            let is_shared =
                others.any(|(_, party)| party.run.iter().any(|run| supply.runs.contains(run)));
            self.awaits(now, supply, !is_shared)
        };
        self.supplied_inputs.iter().filter(is_awaited).map(|supply| &supply.job_path)
    }

    pub(super) fn check_folder(
        &self,
        caller: &VerifiedParty,
        folder: &JobPath,
    ) -> Result<(), Error> {
        if !folder.is_folder() {
            return Err(Error::Invalid(format!("{folder} is not a folder; end its path with /")));
        }
        require(self.party(caller).write.touch(folder), caller, format_args!("write {folder}"))
    }

    fn inputs_supplied_by<'a>(
        &'a self,
        caller: &'a VerifiedParty,
    ) -> impl Iterator<Item = &'a JobPath> {
        self.supplied_inputs
            .iter()
            .filter(|it| it.writer == caller.0)
            .map(|supply| &supply.job_path)
    }
}
