//! Uploads and downloads. A party's paths never follow symbolic links.

use std::sync::Arc;

use cloister_protocol::job::Error;
use cloister_protocol::job::compiler::{self, Cost};
use cloister_protocol::job::messages::{Entry, Uploaded};
use cloister_protocol::job::policy::{
    JobPath, MAX_PATH_BYTES, PolicySpec, QUOTA_COST, RECORDS, Sha256,
};
use ring::digest::{Context, SHA256};

use super::run::tail;
use super::{Job, JobState, VerifiedParty, make_folders, require};
use crate::files::{Account, Errno, Node, NodeData, NodeId, Tree};
use crate::lock;

const WASM: &[u8] = b"\0asm\x01\0\0\0";

/// A file that is being uploaded. It appears atomically on [`Upload::finish`], or not at all.
/// Uploading the same bytes again always succeeds, and changes nothing.
pub struct Upload {
    job: Arc<Job>,
    caller: VerifiedParty,
    job_path: JobPath,
    node: Option<NodeId>,
    /// The number of runs that had started when the upload began. A later run frees `node`.
    runs_started: u32,
    hash: Context,
    len: u64,
    /// The length of the file that was uploaded to this path before, if any.
    former_len: Option<u64>,
    /// An error that is held back, since it does not apply if the bytes turn out to equal that
    /// file's.
    refusal: Option<Error>,
}

/// A file that is being downloaded. If the job's files change meanwhile, reading fails rather than
/// mix two versions.
pub struct Download {
    job: Arc<Job>,
    node: NodeId,
    version: (u32, u64),
    position: u64,
    /// The file's size in bytes.
    pub len: u64,
}

impl Job {
    pub(crate) fn put(
        self: &Arc<Self>,
        caller: &VerifiedParty,
        job_path: JobPath,
    ) -> Result<Upload, Error> {
        if job_path.is_folder() {
            return Err(Error::Invalid(format!("{job_path} is a folder; name a file in it")));
        }
        let is_allowed = self.party(caller).write.cover(job_path.path())
            && !job_path.path().starts_with(RECORDS);
        require(is_allowed, caller, format_args!("write {job_path}"))?;
        if let Some(input) = self.inputs.iter().find(|it| job_path.lies_in(it.path())) {
            return Err(Error::Invalid(format!(
                "{input} is an input file of the job, so no folder can have that path"
            )));
        }
        let mut state = self.idle()?;
        let mut tree = lock(&self.files);
        let former = tree.find(job_path.path()).map(|id| &tree[id]);
        let former_len = former.filter(|node| node.digest.is_some()).map(Node::len);
        let made = self.replaced(&tree, &state, caller, &job_path).and_then(|_| {
            let made = tree.make(NodeData::file(), self.account(caller));
            made.map_err(|errno| self.failure(caller, &job_path, errno))
        });
        let (node, refusal) = match made {
            Ok(node) => (Some(node), None),
            Err(refusal) if former_len.is_some() => (None, Some(refusal)),
            Err(refusal) => return Err(refusal),
        };
        state.pending_uploads.extend(node);
        let (job, caller, hash) = (self.clone(), caller.clone(), Context::new(&SHA256));
        let runs_started = state.runs_started;
        Ok(Upload { job, caller, job_path, node, runs_started, hash, len: 0, former_len, refusal })
    }

    pub(crate) fn get(
        self: &Arc<Self>,
        caller: &VerifiedParty,
        job_path: &JobPath,
    ) -> Result<Download, Error> {
        require(
            self.party(caller).read.cover(job_path.path()),
            caller,
            format_args!("read {job_path}"),
        )?;
        self.download(job_path)
    }

    /// Opens a file for download without checking permissions.
    pub(super) fn download(self: &Arc<Self>, job_path: &JobPath) -> Result<Download, Error> {
        let (state, tree) = (self.idle()?, lock(&self.files));
        match tree.find(job_path.path()).map(|id| (id, &tree[id].body)) {
            Some((node, NodeData::File(content))) => Ok(Download {
                job: self.clone(),
                node,
                version: state.version(),
                position: 0,
                len: content.len(),
            }),
            Some((_, NodeData::Folder(_))) => {
                Err(Error::Invalid(format!("{job_path} is a folder; end its path with /")))
            }
            Some((_, NodeData::Link(_))) => {
                Err(Error::Invalid(format!("{job_path} is a link, and only programs follow those")))
            }
            None if state.runs_started == 0 => Err(Error::Absent(format!(
                "there is no file {job_path}, and the job has not run yet"
            ))),
            None => Err(Error::Absent(format!("there is no file {job_path}"))),
        }
    }

    /// The files at or below `folder` that the caller may read.
    pub(crate) fn list(
        &self,
        caller: &VerifiedParty,
        folder: &JobPath,
    ) -> Result<Vec<Entry>, Error> {
        let readable = &self.party(caller).read;
        require(readable.touch(folder), caller, format_args!("read {folder}"))?;
        self.entries(folder, |entry, _| readable.cover(&entry.path).then_some(entry))
    }

    /// The files at or below `folder` that the caller has already uploaded.
    pub(crate) fn uploaded(
        &self,
        caller: &VerifiedParty,
        folder: &JobPath,
    ) -> Result<Vec<Uploaded>, Error> {
        self.check_folder(caller, folder)?;
        self.entries(folder, |entry, node| {
            let sha256 = node.digest.filter(|_| self.party(caller).write.cover(&entry.path))?;
            Some(Uploaded { entry, sha256 })
        })
    }

    /// Applies `choose` to the files at or below `folder`, in the order of their paths.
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
                NodeData::File(content) => entries.push((Entry { path, bytes: content.len() }, id)),
                NodeData::Folder(folder) => {
                    let inner =
                        folder.entries(0).map(|(_, name, id)| (format!("{path}/{name}"), id));
                    // Skip paths that no party could name, so that they do not break the whole
                    // listing.
                    pending.extend(inner.filter(|(path, _)| {
                        path.len() < MAX_PATH_BYTES && path.parse::<JobPath>().is_ok()
                    }));
                }
                NodeData::Link(_) => {}
            }
        }
        entries.sort_by(|a, b| a.0.path.cmp(&b.0.path));
        Ok(entries.into_iter().filter_map(|(entry, id)| choose(entry, &tree[id])).collect())
    }

    pub(super) fn check_takes_input(&self, state: &JobState) -> Result<(), Error> {
        if state.runs_started == self.terms().limits.runs {
            return Err(Error::Untimely(
                "the job has had all its runs, and takes no more input; start another instance"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Whether an upload would replace an existing file. Fails if that is not allowed.
    fn replaced(
        &self,
        tree: &Tree,
        state: &JobState,
        caller: &VerifiedParty,
        job_path: &JobPath,
    ) -> Result<bool, Error> {
        self.check_takes_input(state)?;
        let Some(node) = tree.find(job_path.path()).map(|id| &tree[id]) else { return Ok(false) };
        let is_own = node.account == self.account(caller) && !node.is_folder();
        if is_own && self.terms().holds(job_path.path(), |file| file.rewritable) {
            return Ok(true);
        }
        Err(Error::Untimely(format!(
            "{job_path} is there already with other content, and is written only once"
        )))
    }

    fn account(&self, caller: &VerifiedParty) -> Account {
        Account(self.terms().parties.keys().take_while(|name| **name <= caller.0).count())
    }

    fn failure(&self, caller: &VerifiedParty, job_path: &JobPath, errno: Errno) -> Error {
        let (name, quota, files) =
            (caller.name(), self.party(caller).quota, self.terms().limits.files);
        match errno {
            Errno::NoSpace => Error::TooLarge(format!(
                "{job_path} does not fit: the policy gives {name} a `quota` of {quota}, in at most {files} `files`; {QUOTA_COST}"
            )),
            _ => Error::Untimely(format!(
                "cannot write {job_path}: a part of its path is not a folder"
            )),
        }
    }
}

impl JobState {
    fn version(&self) -> (u32, u64) {
        (self.runs_started, self.replaced)
    }
}

impl Upload {
    /// Appends `bytes`. After an error, drop the upload.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hash.update(bytes);
        if let (Some(node), None) = (self.node, &self.refusal) {
            let written = self.current().and_then(|_state| {
                let written = lock(&self.job.files).write(node, self.len, bytes);
                written.map_err(|errno| self.job.failure(&self.caller, &self.job_path, errno))
            });
            self.refusal = written.err();
        }
        self.len += bytes.len() as u64;
        let is_new = self.former_len.is_none_or(|former| self.len > former);
        self.refusal.take_if(|_| is_new).map_or(Ok(()), Err)
    }

    /// Checks the received bytes against the policy's pinned digest, and makes the file visible.
    pub fn finish(mut self) -> Result<Entry, Error> {
        let (refusal, found) = (self.refusal.take(), Sha256::from(self.hash.clone().finish()));
        let Self { job, caller, job_path, .. } = &self;
        let entry = Entry { path: job_path.to_string(), bytes: self.len };
        let (mut state, mut tree) = (lock(&job.state), lock(&job.files));
        if tree.find(job_path.path()).is_some_and(|id| tree[id].digest == Some(found)) {
            return Ok(entry);
        }
        refusal.map_or(Ok(()), Err)?;
        if let Some(pinned) = job.pins.get(job_path).filter(|&&pinned| pinned != found) {
            return Err(Error::Mismatch(format!(
                "{job_path} has sha256 {found}, but the policy pins {pinned}"
            )));
        }
        let node = self
            .node
            .filter(|_| state.runs_started == self.runs_started)
            .ok_or_else(|| self.late())?;
        if job.terms().programs.keys().any(|name| PolicySpec::module(name) == *job_path) {
            let cost = module_cost(&tree, node, job_path, job.terms())?;
            let others = state.costs.iter().filter(|(other, _)| *other != job_path);
            job.terms()
                .check_compile_cost(others.map(|(_, cost)| *cost).chain([cost]), job_path)?;
            state.costs.insert(job_path.clone(), cost);
        }
        let replaces = job.replaced(&tree, &state, caller, job_path)?;
        let failure = |errno| job.failure(caller, job_path, errno);
        let (folder, name) =
            make_folders(&mut tree, job_path.path(), job.account(caller)).map_err(failure)?;
        state.replaced += u64::from(replaces);
        tree.unlink(folder, name);
        tree.link(folder, name, node).map_err(failure)?;
        (tree[node].is_immutable, tree[node].digest) = (true, Some(found));
        Ok(entry)
    }

    fn late(&self) -> Error {
        Error::Untimely(format!("a run began before the upload of {} had finished", self.job_path))
    }

    fn current(&self) -> Result<std::sync::MutexGuard<'_, JobState>, Error> {
        let state =
            Some(lock(&self.job.state)).filter(|state| state.runs_started == self.runs_started);
        state.ok_or_else(|| self.late())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(own), Ok(mut state)) = (self.node, self.current()) {
            state.pending_uploads.retain(|node| *node != own);
            lock(&self.job.files).release(own);
        }
    }
}

impl Download {
    /// Reads the next bytes into `out`, and returns their number. Returns 0 only at the end.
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

fn module_cost(
    tree: &Tree,
    node: NodeId,
    job_path: &JobPath,
    terms: &PolicySpec,
) -> Result<Cost, Error> {
    let mut start = [0; WASM.len()];
    if tree.read(node, 0, &mut start) != Ok(WASM.len()) || start != WASM {
        Err(Error::Invalid(format!(
            "{job_path} is not a Wasm core module; build it for wasm32-wasip1. Components, text and precompiled code are not taken"
        )))
    } else if tree[node].len() > compiler::MAX_MODULE.0 as u64 {
        Err(Error::TooLarge(format!(
            "a module has at most {}; strip {job_path}",
            compiler::MAX_MODULE
        )))
    } else {
        // Estimating the cost copies the module, so first check that the copy fits.
        terms
            .check_compile_cost([Cost::minimum(tree[node].len() as usize)].into_iter(), job_path)?;
        Ok(Cost::of(&tail(tree, Some(node), usize::MAX)))
    }
}
