//! Files on their way in and out. A party's paths follow no link.

use std::sync::Arc;

use ring::digest::{Context, SHA256};

use super::{Caller, Job, State, make_folders, require};
use crate::files::{Account, Body, Errno, Id, Tree};
use crate::policy::{MAX_PATH_BYTES, Place, RECORDS, Sha256, Terms};
use crate::protocol::Entry;
use crate::{Error, lock};

const WASM: &[u8] = b"\0asm\x01\0\0\0";
/// Compiling takes time and memory that no limit counts.
const MAX_MODULE_BYTES: u64 = 64 << 20;

/// The file appears whole when this is finished, or not at all.
pub struct Upload {
    job: Arc<Job>,
    caller: Caller,
    place: Place,
    node: Id,
    /// A later run has dropped the node.
    started: u32,
    hash: Context,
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
    pub fn put(self: &Arc<Self>, caller: &Caller, place: Place) -> Result<Upload, Error> {
        if place.is_folder() {
            return Err(Error::Invalid(format!("{place} is a folder; name a file in it")));
        }
        let is_allowed =
            self.party(caller).write.cover(place.path()) && !place.path().starts_with(RECORDS);
        require(is_allowed, caller, format_args!("write {place}"))?;
        if let Some(input) = self.terms().inputs().iter().find(|it| place.lies_in(it.path())) {
            return Err(Error::Invalid(format!("{input} is a file of the job, and no folder")));
        }
        let mut state = self.idle()?;
        let mut tree = lock(&self.files);
        self.replaced(&tree, &state, caller, &place)?;
        let node = tree
            .make(Body::file(), self.account(caller))
            .map_err(|errno| self.failure(caller, &place, errno))?;
        state.arriving.push(node);
        let (job, caller, hash) = (self.clone(), caller.clone(), Context::new(&SHA256));
        Ok(Upload { job, caller, place, node, started: state.started, hash })
    }

    pub fn get(self: &Arc<Self>, caller: &Caller, place: &Place) -> Result<Download, Error> {
        require(self.party(caller).read.cover(place.path()), caller, format_args!("read {place}"))?;
        self.take_out(place)
    }

    /// Whatever the rights.
    pub(super) fn take_out(self: &Arc<Self>, place: &Place) -> Result<Download, Error> {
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
    pub fn list(&self, caller: &Caller, folder: &Place) -> Result<Vec<Entry>, Error> {
        let readable = &self.party(caller).read;
        require(readable.touch(folder), caller, format_args!("read {folder}"))?;
        self.entries(folder, |path, _| readable.cover(path))
    }

    pub(super) fn entries(
        &self,
        folder: &Place,
        is_wanted: impl Fn(&str, Account) -> bool,
    ) -> Result<Vec<Entry>, Error> {
        let (_state, tree) = (self.idle()?, lock(&self.files));
        let (mut entries, mut pending) = (
            Vec::new(),
            Vec::from_iter(tree.find(folder.path()).map(|id| (folder.path().to_owned(), id))),
        );
        while let Some((path, id)) = pending.pop() {
            match &tree[id].body {
                Body::File(content) if is_wanted(&path, tree[id].account) => {
                    entries.push(Entry { path, bytes: content.len() })
                }
                Body::Folder(folder) => {
                    let inner =
                        folder.entries(0).map(|(_, name, id)| (format!("{path}/{name}"), id));
                    // What no party could name is left out, so that it does not hide the rest.
                    pending.extend(inner.filter(|(path, _)| {
                        path.len() < MAX_PATH_BYTES && path.parse::<Place>().is_ok()
                    }));
                }
                _ => {}
            }
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// Whether a put would replace a file. It refuses one that may not.
    fn replaced(
        &self,
        tree: &Tree,
        state: &State,
        caller: &Caller,
        place: &Place,
    ) -> Result<bool, Error> {
        if state.started == self.terms().limits.runs {
            return Err(Error::Untimely(
                "the job has had all its runs, and takes no more input; start another instance"
                    .into(),
            ));
        }
        let Some(node) = tree.find(place.path()).map(|id| &tree[id]) else { return Ok(false) };
        let is_own = node.account == self.account(caller) && !node.is_folder();
        if is_own && self.terms().holds(place.path(), |file| file.rewritable) {
            return Ok(true);
        }
        Err(Error::Untimely(format!("{place} is there already, and is written only once")))
    }

    fn account(&self, caller: &Caller) -> Account {
        Account(
            Account::PROGRAMS.0
                + self.terms().parties.keys().take_while(|name| **name <= caller.0).count(),
        )
    }

    fn failure(&self, caller: &Caller, place: &Place, errno: Errno) -> Error {
        let (name, quota, files) =
            (caller.name(), self.party(caller).quota, self.terms().limits.files);
        match errno {
            Errno::NoSpace => Error::TooLarge(format!(
                "{place} does not fit: the policy gives {name} a `quota` of {quota}, in at most {files} `files`"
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
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hash.update(bytes);
        let (_state, mut tree) = (self.current()?, lock(&self.job.files));
        let end = tree[self.node].len();
        tree.write(self.node, end, bytes)
            .map_err(|errno| self.job.failure(&self.caller, &self.place, errno))
    }

    /// Checks the digest of the very bytes that were taken in.
    pub fn finish(self) -> Result<Entry, Error> {
        let (Self { job, caller, place, node, .. }, found) =
            (&self, Sha256::from(self.hash.clone().finish()));
        if let Some(pinned) = job.pins.get(place).filter(|&&pinned| pinned != found) {
            return Err(Error::Mismatch(format!(
                "{place} has sha256 {found}, but the policy pins {pinned}"
            )));
        }
        let (mut state, mut tree) = (self.current()?, lock(&job.files));
        if job.terms().programs.keys().any(|name| Terms::module(name) == *place) {
            check_module(&tree, *node, place)?;
        }
        let replaces = job.replaced(&tree, &state, caller, place)?;
        let failure = |errno| job.failure(caller, place, errno);
        let (folder, name) =
            make_folders(&mut tree, place.path(), job.account(caller)).map_err(failure)?;
        state.replaced += u64::from(replaces);
        tree.unlink(folder, name);
        tree.link(folder, name, *node).map_err(failure)?;
        tree[*node].is_fixed = true;
        Ok(Entry { path: place.to_string(), bytes: tree[*node].len() })
    }

    fn current(&self) -> Result<std::sync::MutexGuard<'_, State>, Error> {
        let state = Some(lock(&self.job.state)).filter(|state| state.started == self.started);
        state.ok_or_else(|| Error::Untimely(format!("a run began before {} was whole", self.place)))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Ok(mut state) = self.current() {
            state.arriving.retain(|node| *node != self.node);
            lock(&self.job.files).release(self.node);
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

fn check_module(tree: &Tree, node: Id, place: &Place) -> Result<(), Error> {
    let mut start = [0; WASM.len()];
    if tree.read(node, 0, &mut start) != Ok(WASM.len()) || start != WASM {
        Err(Error::Invalid(format!(
            "{place} is not a Wasm core module; build it for wasm32-wasip1. Components, text and precompiled code are not taken"
        )))
    } else if tree[node].len() > MAX_MODULE_BYTES {
        Err(Error::TooLarge(format!(
            "a module has at most {} MiB; strip {place}",
            MAX_MODULE_BYTES >> 20
        )))
    } else {
        Ok(())
    }
}
