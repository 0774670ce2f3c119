//! Whether each party has finished its folders. No run starts on a part of one.
//!
//! A file is whole when it is there. Of a folder only its writer knows, and says so by `complete`, or
//! by starting the run itself. After `begin`, only `complete` will do.

use std::collections::BTreeSet;

use cloister_protocol::job::Error;
use cloister_protocol::job::policy::{JobPath, Supply};

use super::{Caller, Job, State, require};
use crate::files::Tree;
use crate::lock;

/// What one party has said. Both sets hold only parts of its supplies.
#[derive(Default)]
pub(super) struct Progress {
    complete: BTreeSet<JobPath>,
    begun: BTreeSet<JobPath>,
}

impl Job {
    /// From now on, no run that reads the caller's files in `folder` starts before [`Job::complete`].
    pub fn begin(&self, caller: &Caller, folder: &JobPath) -> Result<(), Error> {
        self.check_folder(caller, folder)?;
        let mut state = self.idle()?;
        self.check_takes_input(&state)?;
        let begun = &mut state.progress.entry(caller.0.clone()).or_default().begun;
        let most = self.terms().limits.files + self.supplies_of(caller).count();
        if begun.len() >= most {
            return Err(Error::TooLarge(format!(
                "{} has begun {most} folders; complete some first",
                caller.0
            )));
        }
        begun.extend(self.supplies_of(caller).filter_map(|place| place.overlap(folder)).cloned());
        Ok(())
    }

    /// The caller has put in all that it has for `folder`, and for the folders below it.
    pub fn complete(&self, caller: &Caller, folder: &JobPath) -> Result<(), Error> {
        self.check_folder(caller, folder)?;
        let mut state = lock(&self.state);
        let Progress { complete, begun } = state.progress.entry(caller.0.clone()).or_default();
        begun.retain(|place| !folder.covers(place.path()));
        complete.extend(self.supplies_of(caller).filter(|it| folder.covers(it.path())).cloned());
        Ok(())
    }

    /// Whether a run has to wait for `supply`. Files that the policy names are waited for besides.
    pub(super) fn awaits(
        &self,
        (state, tree): (&State, &Tree),
        Supply { writer, place, .. }: &Supply,
        is_writers_run: bool,
    ) -> bool {
        let said = state.progress.get(writer);
        if said.is_some_and(|said| said.begun.iter().any(|it| it.overlap(place).is_some())) {
            return true;
        }
        let is_settled_file = !place.is_folder()
            && (tree.find(place.path()).is_some() || self.inputs.cover(place.path()));
        !(is_writers_run
            || is_settled_file
            || said.is_some_and(|said| said.complete.contains(place))
            || self.terms().holds(place.path(), |file| file.optional))
    }

    /// The supplies that some party's run would wait for.
    pub(super) fn awaited<'a>(
        &'a self,
        now: (&'a State, &'a Tree),
    ) -> impl Iterator<Item = &'a JobPath> {
        let is_awaited = move |supply: &&Supply| {
            let mut others =
                self.terms().parties.iter().filter(|(name, _)| **name != supply.writer);
            let is_shared =
                others.any(|(_, party)| party.run.iter().any(|run| supply.runs.contains(run)));
            self.awaits(now, supply, !is_shared)
        };
        self.supplies.iter().filter(is_awaited).map(|supply| &supply.place)
    }

    pub(super) fn check_folder(&self, caller: &Caller, folder: &JobPath) -> Result<(), Error> {
        if !folder.is_folder() {
            return Err(Error::Invalid(format!("{folder} is no folder; end its path with /")));
        }
        require(self.party(caller).write.touch(folder), caller, format_args!("write {folder}"))
    }

    fn supplies_of<'a>(&'a self, caller: &'a Caller) -> impl Iterator<Item = &'a JobPath> {
        self.supplies.iter().filter(|it| it.writer == caller.0).map(|supply| &supply.place)
    }
}
