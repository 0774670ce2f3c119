//! Finding the deployed models among the host's files.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cloister_engine::Model;
use cloister_protocol::DeployedModel;
use cloister_protocol::inference::Refusal;
use cloister_vault::{BlobStore, Digest, Error as VaultError, Key, Status, digest_of};
use serde_json::json;
use tokio::sync::watch;

use crate::Error;
use crate::scheduler::Scheduler;

pub(crate) struct Catalog {
    shelf: Arc<dyn BlobStore>,
    scheduler: Arc<Scheduler>,
    /// Of the files, when they were last listed.
    digests: HashMap<PathBuf, (Status, Digest)>,
}

struct File {
    path: PathBuf,
    /// `None` if it cannot be read as a sealed file.
    found: Option<(Status, Digest)>,
}

/// A deployed model, which may not be open yet.
pub(crate) struct Slot {
    pub deployed: DeployedModel,
    key: Key,
    state: watch::Sender<State>,
    /// Files with its digest that did not open, so that they are not read again and again.
    refused: Mutex<Vec<(PathBuf, Status)>>,
}

#[derive(Clone)]
enum State {
    Opening,
    Open(Arc<Served>),
    Failed(Refusal),
}

pub(crate) struct Served {
    pub name: String,
    pub version: u64,
    pub model: Arc<Model>,
    /// The bytes of its longest label, in JSON.
    pub longest_label: usize,
    /// False while its file is found damaged.
    pub ready: AtomicBool,
    /// As it was when it was opened.
    file: (PathBuf, Status),
}

impl Slot {
    pub fn new(deployed: DeployedModel, key: Key) -> Arc<Self> {
        let state = watch::Sender::new(State::Opening);
        Arc::new(Self { deployed, key, state, refused: Mutex::default() })
    }

    pub fn served(&self) -> Option<Arc<Served>> {
        if let State::Open(served) = &*self.state.borrow() { Some(served.clone()) } else { None }
    }

    /// Waits for the first attempt to open it. The model that it replaces never answers in its
    /// place, or a host could keep that one in service by holding the new file back.
    pub async fn opened(&self) -> Result<Arc<Served>, Refusal> {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, State::Opening)).await;
        match state.as_deref() {
            Ok(State::Open(served)) => Ok(served.clone()),
            Ok(State::Failed(problem)) => Err(problem.clone()),
            _ => unreachable!("the sender is in `self`"),
        }
    }

    /// As Triton calls it.
    pub fn state_name(&self) -> &'static str {
        if self.is_ready() { "READY" } else { "UNAVAILABLE" }
    }

    /// One that is being opened counts, since its requests only wait.
    pub fn is_ready(&self) -> bool {
        match &*self.state.borrow() {
            State::Opening => true,
            State::Open(served) => served.ready.load(Ordering::Relaxed),
            State::Failed(..) => false,
        }
    }

    fn fail(&self, error: Error) {
        self.refuse(match error {
            Error::Vault(error) if error.is_integrity() => Refusal::damaged(error),
            other => Refusal::unavailable(other),
        });
    }

    /// Each problem is logged once. A model that is open stays so, since each run checks its file.
    fn refuse(&self, problem: Refusal) {
        self.state.send_if_modified(|state| match state {
            State::Open(_) => false,
            State::Failed(said) if said.message == problem.message => false,
            _ => {
                tracing::error!(model = self.deployed.name, "{}", problem.message);
                *state = State::Failed(problem);
                true
            }
        });
    }
}

impl Catalog {
    pub fn new(shelf: Arc<dyn BlobStore>, scheduler: Arc<Scheduler>) -> Self {
        Self { shelf, scheduler, digests: HashMap::new() }
    }

    /// A missing or damaged file fails the start only if no model can be served.
    pub fn open_all(&mut self, slots: &[Arc<Slot>]) -> Result<(), Error> {
        let (files, mut failures) = (self.list()?, Vec::new());
        for slot in slots {
            match self.open_any(slot, &files, slots) {
                Ok(()) => {}
                Err(error @ (Error::Budget { .. } | Error::Unrunnable(_))) => return Err(error),
                Err(error) => failures.push((slot, error)),
            }
        }
        if failures.len() == slots.len() {
            return failures.into_iter().try_for_each(|(_, error)| Err(error));
        }
        failures.into_iter().for_each(|(slot, error)| slot.fail(error));
        Ok(())
    }

    /// Opens each model that is not open, is damaged, or whose file has been replaced. A failure is
    /// that model's alone.
    pub fn refresh(&mut self, slots: &[Arc<Slot>]) {
        let stale = Vec::from_iter(slots.iter().filter(|slot| !self.is_current(slot)));
        if stale.is_empty() {
            return;
        }
        match self.list() {
            Ok(files) => stale.iter().for_each(|slot| {
                self.open_any(slot, &files, slots).unwrap_or_else(|error| slot.fail(error))
            }),
            Err(error) => {
                let problem = Refusal::unavailable(error);
                stale.iter().for_each(|slot| slot.refuse(problem.clone()));
            }
        }
    }

    /// A file that was only removed stays in use.
    fn is_current(&self, slot: &Slot) -> bool {
        let is_untouched = |(path, status): &(PathBuf, Status)| {
            let now = self.shelf.open(path).ok().and_then(|blob| blob.status().ok());
            now.is_none_or(|now| now == *status)
        };
        slot.is_ready() && slot.served().is_some_and(|served| is_untouched(&served.file))
    }

    /// It reads a file's digest only if the file is new or has changed.
    fn list(&mut self) -> Result<Vec<File>, VaultError> {
        let known = std::mem::take(&mut self.digests);
        let mut files = Vec::new();
        for path in self.shelf.list()? {
            let found = self.shelf.open(&path).ok().and_then(|blob| {
                let status = blob.status().ok()?;
                let same = known.get(&path).filter(|(before, _)| *before == status).copied();
                same.or_else(|| Some((status, digest_of(blob, &path).ok()?)))
            });
            self.digests.extend(found.map(|found| (path.clone(), found)));
            files.push(File { path, found });
        }
        Ok(files)
    }

    /// Tries each file with the model's digest, unless it was refused and has not changed since.
    fn open_any(&self, slot: &Slot, files: &[File], all: &[Arc<Slot>]) -> Result<(), Error> {
        let mut refused = slot.refused.lock().unwrap_or_else(PoisonError::into_inner);
        let (before, mut failure) = (std::mem::take(&mut *refused), None);
        for File { path, found } in files {
            let Some((status, _)) = found.filter(|(_, found)| found.0 == slot.deployed.digest)
            else {
                continue;
            };
            let file = (path.clone(), status);
            if !before.contains(&file) {
                let Err(error) = self.open(slot, &file) else { return Ok(()) };
                let may_pass = matches!(error, Error::Vault(VaultError::Io { .. }));
                failure = Some(error);
                if may_pass {
                    continue;
                }
            }
            refused.push(file);
        }
        match failure {
            Some(error) => Err(error),
            None if refused.is_empty() => Err(self.blame(slot, files, all)),
            None => Ok(()),
        }
    }

    /// Blames the file that was most likely meant: one of that name, or any that is unclaimed.
    fn blame(&self, slot: &Slot, files: &[File], all: &[Arc<Slot>]) -> Error {
        let deployed = HashSet::<_>::from_iter(all.iter().map(|other| other.deployed.digest));
        let is_unclaimed =
            |file: &&File| file.found.is_none_or(|(_, digest)| !deployed.contains(&digest.0));
        let (name, suspects) = (&slot.deployed.name, files.iter().filter(is_unclaimed));
        let Some(File { path, found }) =
            suspects.min_by_key(|file| file.path.file_stem() != Some(name.as_ref()))
        else {
            return Error::Missing(name.clone());
        };
        let reread = || digest_of(self.shelf.open(path)?, path);
        match found.map_or_else(reread, |(_, digest)| Ok(digest)) {
            Ok(_) | Err(VaultError::NotSealed { .. }) => mismatch(slot, path),
            Err(error) => error.into(),
        }
    }

    fn open(&self, slot: &Slot, file: &(PathBuf, Status)) -> Result<(), Error> {
        let (DeployedModel { name, version, digest, .. }, path) = (slot.deployed.clone(), &file.0);
        let redacted = |error| Error::redacted(&name, error);
        let model = Model::of(self.shelf.open(path)?, path, &slot.key).map_err(redacted)?;
        // The host could have swapped the file since it was listed.
        if model.digest().0 != digest {
            return Err(mismatch(slot, path));
        }
        self.scheduler.admit(&model).map_err(redacted)?;
        let labels = model.description().labels.iter();
        let longest_label = labels.map(|label| json!(label).to_string().len()).max().unwrap_or(0);
        slot.state.send_replace(State::Open(Arc::new(Served {
            name,
            version,
            model: Arc::new(model),
            longest_label,
            ready: true.into(),
            file: file.clone(),
        })));
        Ok(())
    }
}

fn mismatch(slot: &Slot, path: &Path) -> Error {
    let DeployedModel { name, digest, .. } = &slot.deployed;
    Error::NotDeployed { model: name.clone(), path: path.into(), deployed: Digest(*digest) }
}
