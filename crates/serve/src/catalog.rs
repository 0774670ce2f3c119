//! Finding the deployed models among the host's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloister_engine::{Model, Scheduler};
use cloister_keys::DeployedModel;
use cloister_vault::{Digest, Error as VaultError, Key, Shelf, Status, digest_of};
use tokio::sync::watch;

use crate::Error;
use crate::refusal::Refusal;

#[derive(Clone)]
pub(crate) struct Catalog {
    pub shelf: Arc<dyn Shelf>,
    pub scheduler: Arc<Scheduler>,
}

/// A deployed model, which may not be open yet.
pub(crate) struct Slot {
    pub deployed: DeployedModel,
    key: Key,
    state: watch::Sender<State>,
}

#[derive(Clone)]
enum State {
    Opening,
    Open(Arc<Served>),
    /// With the file that was refused, if there is one, so that it is not read again and again.
    Failed(Refusal, Option<Status>),
}

pub(crate) struct Served {
    pub name: String,
    pub version: u64,
    pub model: Arc<Model>,
    /// False while its file is found damaged.
    pub ready: AtomicBool,
}

impl Slot {
    pub fn new(deployed: DeployedModel, key: Key) -> Arc<Self> {
        Arc::new(Self { deployed, key, state: watch::Sender::new(State::Opening) })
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
            Ok(State::Failed(problem, _)) => Err(problem.clone()),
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
}

impl Catalog {
    /// A missing or damaged file fails the start only if no model can be served.
    pub fn open_all(&self, slots: &[Arc<Slot>]) -> Result<(), Error> {
        let mut failures = Vec::new();
        for slot in slots {
            match self.find(slot, slots).and_then(|path| self.open(slot, &path)) {
                Ok(()) => {}
                Err(error @ (Error::Budget { .. } | Error::Unrunnable(_))) => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        if failures.len() == slots.len() {
            return failures.into_iter().try_for_each(Err);
        }
        slots
            .iter()
            .filter(|slot| slot.served().is_none())
            .for_each(|slot| self.retry(slot, slots));
        Ok(())
    }

    /// A failure is this model's alone, and is logged once.
    pub fn retry(&self, slot: &Slot, all: &[Arc<Slot>]) {
        let (before, mut status) = (slot.state.borrow().clone(), None);
        let opened = self.find(slot, all).and_then(|path| {
            status = self.shelf.open(&path)?.status().ok();
            match before {
                State::Failed(_, refused @ Some(_)) if refused == status => Ok(()),
                _ => self.open(slot, &path),
            }
        });
        let Err(error) = opened else { return };
        let may_pass = matches!(error, Error::Vault(VaultError::Io { .. }));
        let problem = match error {
            Error::Vault(error) if error.is_integrity() => Refusal::damaged(error),
            other => Refusal::unavailable(other),
        };
        if !matches!(before, State::Failed(said, _) if said.message == problem.message) {
            tracing::error!(model = slot.deployed.name, "{}", problem.message);
        }
        slot.state.send_replace(State::Failed(problem, status.filter(|_| !may_pass)));
    }

    fn find(&self, slot: &Slot, all: &[Arc<Slot>]) -> Result<PathBuf, Error> {
        let digest = |path: &Path| digest_of(self.shelf.open(path)?, path);
        let (DeployedModel { name, digest: wanted, .. }, mut suspects) =
            (&slot.deployed, Vec::new());
        for path in self.shelf.list()? {
            match digest(&path) {
                Ok(found) if found.0 == *wanted => return Ok(path),
                Ok(found) if all.iter().any(|other| other.deployed.digest == found.0) => {}
                found => suspects.push((path, found)),
            }
        }
        // Blame the file that was most likely meant: one of that name, or any that is unclaimed.
        let suspect =
            suspects.into_iter().min_by_key(|(path, _)| path.file_stem() != Some(name.as_ref()));
        Err(match suspect.ok_or_else(|| Error::Missing(name.clone()))? {
            (path, Ok(_) | Err(VaultError::NotSealed { .. })) => mismatch(slot, &path),
            (_, Err(error)) => error.into(),
        })
    }

    fn open(&self, slot: &Slot, path: &Path) -> Result<(), Error> {
        let DeployedModel { name, version, digest } = slot.deployed.clone();
        let redacted = |error| Error::redacted(&name, error);
        let model = Model::of(self.shelf.open(path)?, path, &slot.key).map_err(redacted)?;
        // The host could have swapped the file since it was listed.
        if model.digest().0 != digest {
            return Err(mismatch(slot, path));
        }
        self.scheduler.admit(&model).map_err(redacted)?;
        slot.state.send_replace(State::Open(Arc::new(Served {
            name,
            version,
            model: Arc::new(model),
            ready: true.into(),
        })));
        Ok(())
    }
}

fn mismatch(slot: &Slot, path: &Path) -> Error {
    let DeployedModel { name, digest, .. } = &slot.deployed;
    Error::NotDeployed { model: name.clone(), path: path.into(), deployed: Digest(*digest) }
}
