//! Finding the deployed models among the host's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloister_engine::{Bytes, Model, Runner};
use cloister_keys::DeployedModel;
use cloister_vault::{Digest, Error as VaultError, Key, Shelf, Status, digest_of};
use tokio::sync::watch;

use crate::Error;

#[derive(Clone)]
pub(crate) struct Catalog {
    pub shelf: Arc<dyn Shelf>,
    pub budget: Bytes,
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
    Failed(String, Option<Status>),
}

pub(crate) struct Served {
    pub name: String,
    pub version: u64,
    pub model: Model,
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
    pub async fn opened(&self) -> Result<Arc<Served>, String> {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, State::Opening)).await;
        match state.as_deref() {
            Ok(State::Open(served)) => Ok(served.clone()),
            Ok(State::Failed(problem, _)) => Err(problem.clone()),
            _ => unreachable!("the sender is in `self`"),
        }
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
    /// Also makes `runner` ready for the first.
    pub fn open_all(&self, slots: &[Arc<Slot>], runner: &mut Runner) -> Result<(), Error> {
        for (position, slot) in slots.iter().enumerate() {
            let path = self.find(slot, slots)?;
            self.open(slot, &path, Some(&mut *runner).filter(|_| position == 0))?;
        }
        Ok(())
    }

    /// A failure is this model's alone, and is logged once.
    pub fn retry(&self, slot: &Slot, all: &[Arc<Slot>]) {
        let (before, mut status) = (slot.state.borrow().clone(), None);
        let opened = self.find(slot, all).and_then(|path| {
            status = self.shelf.open(&path)?.status().ok();
            match before {
                State::Failed(_, refused @ Some(_)) if refused == status => Ok(()),
                _ => self.open(slot, &path, None),
            }
        });
        let Err(error) = opened else { return };
        let (problem, may_pass) =
            (error.to_string(), matches!(error, Error::Vault(VaultError::Io { .. })));
        if !matches!(before, State::Failed(said, _) if said == problem) {
            tracing::error!("{problem}");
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

    fn open(&self, slot: &Slot, path: &Path, runner: Option<&mut Runner>) -> Result<(), Error> {
        let DeployedModel { name, version, digest } = slot.deployed.clone();
        let redacted = |error| Error::redacted(&name, error);
        let model = Model::of(self.shelf.open(path)?, path, &slot.key).map_err(redacted)?;
        // The host could have swapped the file since it was listed.
        if model.digest().0 != digest {
            return Err(mismatch(slot, path));
        }
        if let Some(shapes) = model.description().sample().certain() {
            let checked = match runner {
                Some(runner) => runner.prepare(&model, &shapes).map(drop),
                None => model.outline().plan(&shapes, self.budget, 1).map(drop),
            };
            checked.map_err(redacted)?;
        }
        slot.state.send_replace(State::Open(Arc::new(Served {
            name,
            version,
            model,
            ready: true.into(),
        })));
        Ok(())
    }
}

fn mismatch(slot: &Slot, path: &Path) -> Error {
    let DeployedModel { name, digest, .. } = &slot.deployed;
    Error::NotDeployed { model: name.clone(), path: path.into(), deployed: Digest(*digest) }
}
