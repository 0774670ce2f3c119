//! Files on their way in and out. A party's paths follow no link.

use std::sync::Arc;

use cloister_protocol::job::Error;
use cloister_protocol::job::compiler::{self, Cost};
use cloister_protocol::job::messages::{Entry, Uploaded};
use cloister_protocol::job::policy::{
    JobPath, MAX_PATH_BYTES, PolicySpec, QUOTA_COST, RECORDS, Sha256,
};
use ring::digest::{Context, SHA256};

use super::run::tail;
use super::{Caller, Job, State, make_folders, require};
use crate::files::{Account, Body, Errno, Id, Node, Tree};
use crate::lock;

const WASM: &[u8] = b"\0asm\x01\0\0\0";

/// The file appears whole when this is finished, or not at all. To put the same bytes again always
/// succeeds, and changes nothing.
pub struct Upload {
    job: Arc<Job>,
    caller: Caller,
    place: JobPath,
    node: Option<Id>,
    /// A later run has dropped the node.
    started: u32,
    hash: Context,
    len: u64,
    /// Of the file that was put here before.
    former_len: Option<u64>,
    /// It stands unless these turn out to be that file's bytes.
    refusal: Option<Error>,
}

/// It fails rather than mix two states of a file.
pub struct Download {
    job: Arc<Job>,
    node: Id,
    version: (u32, u64),
    position: u64,
    pub len: u64,
}

impl Job {
    pub fn put(self: &Arc<Self>, caller: &Caller, place: JobPath) -> Result<Upload, Error> {
        if place.is_folder() {
            return Err(Error::Invalid(format!("{place} is a folder; name a file in it")));
        }
        let is_allowed =
            self.party(caller).write.cover(place.path()) && !place.path().starts_with(RECORDS);
        require(is_allowed, caller, format_args!("write {place}"))?;
        if let Some(input) = self.inputs.iter().find(|it| place.lies_in(it.path())) {
            return Err(Error::Invalid(format!("{input} is a file of the job, and no folder")));
        }
        let mut state = self.idle()?;
        let mut tree = lock(&self.files);
        let former = tree.find(place.path()).map(|id| &tree[id]);
        let former_len = former.filter(|node| node.digest.is_some()).map(Node::len);
        let made = self.replaced(&tree, &state, caller, &place).and_then(|_| {
            let made = tree.make(Body::file(), self.account(caller));
            made.map_err(|errno| self.failure(caller, &place, errno))
        });
        let (node, refusal) = match made {
            Ok(node) => (Some(node), None),
            Err(refusal) if former_len.is_some() => (None, Some(refusal)),
            Err(refusal) => return Err(refusal),
        };
        state.arriving.extend(node);
        let (job, caller, hash) = (self.clone(), caller.clone(), Context::new(&SHA256));
        let started = state.started;
        Ok(Upload { job, caller, place, node, started, hash, len: 0, former_len, refusal })
    }

    pub fn get(self: &Arc<Self>, caller: &Caller, place: &JobPath) -> Result<Download, Error> {
        require(self.party(caller).read.cover(place.path()), caller, format_args!("read {place}"))?;
        self.take_out(place)
    }

    /// Whatever the rights.
    pub(super) fn take_out(self: &Arc<Self>, place: &JobPath) -> Result<Download, Error> {
        let (state, tree) = (self.idle()?, lock(&self.files));
        match tree.find(place.path()).map(|id| (id, &tree[id].body)) {
            Some((node, Body::File(content))) => Ok(Download {
                job: self.clone(),
                node,
                version: state.version(),
                position: 0,
                len: content.len(),
            }),
            Some((_, Body::Folder(_))) => {
                Err(Error::Invalid(format!("{place} is a folder; end its path with /")))
            }
            Some((_, Body::Link(_))) => {
                Err(Error::Invalid(format!("{place} is a link, and only programs follow those")))
            }
            None if state.started == 0 => {
                Err(Error::Absent(format!("there is no file {place}, and the job has not run yet")))
            }
            None => Err(Error::Absent(format!("there is no file {place}"))),
        }
    }

    /// The files at or below `folder` that the caller may read.
    pub fn list(&self, caller: &Caller, folder: &JobPath) -> Result<Vec<Entry>, Error> {
        let readable = &self.party(caller).read;
        require(readable.touch(folder), caller, format_args!("read {folder}"))?;
        self.entries(folder, |entry, _| readable.cover(&entry.path).then_some(entry))
    }

    /// The files at or below `folder` that the caller need not put in again.
    pub fn uploaded(&self, caller: &Caller, folder: &JobPath) -> Result<Vec<Uploaded>, Error> {
        self.check_folder(caller, folder)?;
        self.entries(folder, |entry, node| {
            let sha256 = node.digest.filter(|_| self.party(caller).write.cover(&entry.path))?;
            Some(Uploaded { entry, sha256 })
        })
    }

    /// What `choose` makes of the files at or below `folder`, in the order of their paths.
    pub(super) fn entries<T>(
        &self,
        folder: &JobPath,
        choose: impl Fn(Entry, &Node) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let (_state, tree) = (self.idle()?, lock(&self.files));
        let (mut entries, mut pending) = (
            Vec::new(),
            Vec::from_iter(tree.find(folder.path()).map(|id| (folder.path().to_owned(), id))),
        );
        while let Some((path, id)) = pending.pop() {
            match &tree[id].body {
                Body::File(content) => entries.push((Entry { path, bytes: content.len() }, id)),
                Body::Folder(folder) => {
                    let inner =
                        folder.entries(0).map(|(_, name, id)| (format!("{path}/{name}"), id));
                    // What no party could name is left out, so that it does not hide the rest.
                    pending.extend(inner.filter(|(path, _)| {
                        path.len() < MAX_PATH_BYTES && path.parse::<JobPath>().is_ok()
                    }));
                }
                Body::Link(_) => {}
            }
        }
        entries.sort_by(|a, b| a.0.path.cmp(&b.0.path));
        Ok(entries.into_iter().filter_map(|(entry, id)| choose(entry, &tree[id])).collect())
    }

    pub(super) fn check_takes_input(&self, state: &State) -> Result<(), Error> {
        if state.started == self.terms().limits.runs {
            return Err(Error::Untimely(
                "the job has had all its runs, and takes no more input; start another instance"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Whether a put would replace a file. It refuses one that may not.
    fn replaced(
        &self,
        tree: &Tree,
        state: &State,
        caller: &Caller,
        place: &JobPath,
    ) -> Result<bool, Error> {
        self.check_takes_input(state)?;
        let Some(node) = tree.find(place.path()).map(|id| &tree[id]) else { return Ok(false) };
        let is_own = node.account == self.account(caller) && !node.is_folder();
        if is_own && self.terms().holds(place.path(), |file| file.rewritable) {
            return Ok(true);
        }
        Err(Error::Untimely(format!(
            "{place} is there already with other content, and is written only once"
        )))
    }

    fn account(&self, caller: &Caller) -> Account {
        Account(self.terms().parties.keys().take_while(|name| **name <= caller.0).count())
    }

    fn failure(&self, caller: &Caller, place: &JobPath, errno: Errno) -> Error {
        let (name, quota, files) =
            (caller.name(), self.party(caller).quota, self.terms().limits.files);
        match errno {
            Errno::NoSpace => Error::TooLarge(format!(
                "{place} does not fit: the policy gives {name} a `quota` of {quota}, in at most {files} `files`; {QUOTA_COST}"
            )),
            _ => {
                Error::Untimely(format!("cannot write {place}: a part of its path is not a folder"))
            }
        }
    }
}

impl State {
    fn version(&self) -> (u32, u64) {
        (self.started, self.replaced)
    }
}

impl Upload {
    /// After an error, the upload is to be dropped.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hash.update(bytes);
        if let (Some(node), None) = (self.node, &self.refusal) {
            let written = self.current().and_then(|_state| {
                let written = lock(&self.job.files).write(node, self.len, bytes);
                written.map_err(|errno| self.job.failure(&self.caller, &self.place, errno))
            });
            self.refusal = written.err();
        }
        self.len += bytes.len() as u64;
        let is_new = self.former_len.is_none_or(|former| self.len > former);
        self.refusal.take_if(|_| is_new).map_or(Ok(()), Err)
    }

    /// Checks the digest of the very bytes that were taken in.
    pub fn finish(mut self) -> Result<Entry, Error> {
        let (refusal, found) = (self.refusal.take(), Sha256::from(self.hash.clone().finish()));
        let Self { job, caller, place, .. } = &self;
        let entry = Entry { path: place.to_string(), bytes: self.len };
        let (mut state, mut tree) = (lock(&job.state), lock(&job.files));
        if tree.find(place.path()).is_some_and(|id| tree[id].digest == Some(found)) {
            return Ok(entry);
        }
        refusal.map_or(Ok(()), Err)?;
        if let Some(pinned) = job.pins.get(place).filter(|&&pinned| pinned != found) {
            return Err(Error::Mismatch(format!(
                "{place} has sha256 {found}, but the policy pins {pinned}"
            )));
        }
        let node =
            self.node.filter(|_| state.started == self.started).ok_or_else(|| self.late())?;
        if job.terms().programs.keys().any(|name| PolicySpec::module(name) == *place) {
            let cost = module_cost(&tree, node, place, job.terms())?;
            let others = state.costs.iter().filter(|(other, _)| *other != place);
            compiler::check(others.map(|(_, cost)| *cost).chain([cost]), place, job.terms())?;
            state.costs.insert(place.clone(), cost);
        }
        let replaces = job.replaced(&tree, &state, caller, place)?;
        let failure = |errno| job.failure(caller, place, errno);
        let (folder, name) =
            make_folders(&mut tree, place.path(), job.account(caller)).map_err(failure)?;
        state.replaced += u64::from(replaces);
        tree.unlink(folder, name);
        tree.link(folder, name, node).map_err(failure)?;
        (tree[node].is_fixed, tree[node].digest) = (true, Some(found));
        Ok(entry)
    }

    fn late(&self) -> Error {
        Error::Untimely(format!("a run began before {} was whole", self.place))
    }

    fn current(&self) -> Result<std::sync::MutexGuard<'_, State>, Error> {
        let state = Some(lock(&self.job.state)).filter(|state| state.started == self.started);
        state.ok_or_else(|| self.late())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(own), Ok(mut state)) = (self.node, self.current()) {
            state.arriving.retain(|node| *node != own);
            lock(&self.job.files).release(own);
        }
    }
}

impl Download {
    /// Gives 0 only at the end.
    pub fn read(&mut self, out: &mut [u8]) -> Result<usize, Error> {
        let state = lock(&self.job.state);
        if state.version() != self.version {
            return Err(Error::Busy(
                "the job's files have changed meanwhile; get this one again".into(),
            ));
        }
        let len = lock(&self.job.files).read(self.node, self.position, out).expect("it is a file");
        self.position += len as u64;
        Ok(len)
    }
}

fn module_cost(tree: &Tree, node: Id, place: &JobPath, terms: &PolicySpec) -> Result<Cost, Error> {
    let mut start = [0; WASM.len()];
    if tree.read(node, 0, &mut start) != Ok(WASM.len()) || start != WASM {
        Err(Error::Invalid(format!(
            "{place} is not a Wasm core module; build it for wasm32-wasip1. Components, text and precompiled code are not taken"
        )))
    } else if tree[node].len() > compiler::MAX_MODULE.0 as u64 {
        Err(Error::TooLarge(format!(
            "a module has at most {}; strip {place}",
            compiler::MAX_MODULE
        )))
    } else {
        // Even the copy that is measured must fit.
        compiler::check([Cost::least(tree[node].len() as usize)].into_iter(), place, terms)?;
        Ok(Cost::of(&tail(tree, Some(node), usize::MAX)))
    }
}
