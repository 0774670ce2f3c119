//! Finding the deployed models among the host's files.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cloister_engine::Model;
use cloister_generate::Generator;
use cloister_protocol::DeployedModel;
use cloister_protocol::inference::Refusal;
use cloister_protocol::inference::receipt::InputRecipe;
use cloister_vault::{BlobStatus, BlobStore, Digest, Error as VaultError, Key, digest_of};
use serde_json::json;
use tokio::sync::watch;

use crate::Error;
use crate::scheduler::{RunError, Scheduler};

/// Matches the host's files to deployed models by digest, and opens them.
pub(crate) struct Catalog {
    store: Arc<dyn BlobStore>,
    scheduler: Arc<Scheduler>,
    /// Each file's digest, with the status that the file had when it was read.
    digests: HashMap<PathBuf, (BlobStatus, Digest)>,
}

struct ListedFile {
    path: PathBuf,
    /// `None` if it cannot be read as a sealed file.
    found: Option<(BlobStatus, Digest)>,
}

/// A deployed model, which may not be open yet.
pub(crate) struct ModelSlot {
    pub deployed: DeployedModel,
    key: Key,
    state: watch::Sender<SlotState>,
    refused: Mutex<RefusedFiles>,
}

/// Files that have a model's digest but failed to open. They are not read again until they change,
/// or until another model leaves more of the budget.
#[derive(Default)]
struct RefusedFiles {
    files: Vec<(PathBuf, BlobStatus)>,
    room: usize,
}

#[derive(Clone)]
enum SlotState {
    Opening,
    Open(Arc<LoadedModel>),
    Failed(Refusal),
}

/// A model whose file has been authenticated.
pub(crate) struct LoadedModel {
    pub name: String,
    pub version: u64,
    pub model: Arc<Model>,
    /// Present if it is a language model.
    pub generator: Option<Arc<Generator>>,
    /// The size of its longest label, as a JSON string.
    pub longest_label: usize,
    /// What its receipts say about preparing inputs.
    pub recipe: Option<Arc<InputRecipe>>,
    /// False while its file is found damaged.
    pub ready: AtomicBool,
    /// Its file, with the status that the file had when it was opened.
    file: (PathBuf, BlobStatus),
}

impl LoadedModel {
    /// Notes whether a run has found its file sound.
    pub fn note_outcome(&self, failure: Option<&RunError>) {
        match failure {
            None => self.ready.store(true, Ordering::Relaxed),
            Some(RunError::Engine(error))
                if matches!(**error, cloister_engine::Error::Vault(_)) =>
            {
                self.ready.store(false, Ordering::Relaxed)
            }
            Some(_) => {}
        }
    }
}

impl ModelSlot {
    pub fn new(deployed: DeployedModel, key: Key) -> Arc<Self> {
        let state = watch::Sender::new(SlotState::Opening);
        Arc::new(Self { deployed, key, state, refused: Mutex::default() })
    }

    pub fn loaded(&self) -> Option<Arc<LoadedModel>> {
        if let SlotState::Open(loaded) = &*self.state.borrow() {
            Some(loaded.clone())
        } else {
            None
        }
    }

    /// Waits for the first attempt to open the model. The version that it replaces never answers in
    /// its place, or a host could keep that version in service by withholding the new file.
    pub async fn opened(&self) -> Result<Arc<LoadedModel>, Refusal> {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, SlotState::Opening)).await;
        match state.as_deref() {
            Ok(SlotState::Open(loaded)) => Ok(loaded.clone()),
            Ok(SlotState::Failed(problem)) => Err(problem.clone()),
            _ => unreachable!("the sender is in `self`"),
        }
    }

    /// Why the model could not be opened, if that has failed.
    pub fn problem(&self) -> Option<String> {
        let SlotState::Failed(problem) = &*self.state.borrow() else { return None };
        Some(problem.message.clone())
    }

    /// The state in the words of Triton's repository index.
    pub fn state_name(&self) -> &'static str {
        if self.is_ready() { "READY" } else { "UNAVAILABLE" }
    }

    /// A model that is being opened counts as ready, since its requests only have to wait.
    pub fn is_ready(&self) -> bool {
        match &*self.state.borrow() {
            SlotState::Opening => true,
            SlotState::Open(loaded) => loaded.ready.load(Ordering::Relaxed),
            SlotState::Failed(..) => false,
        }
    }

    fn fail(&self, error: Error) {
        self.refuse(match error {
            Error::Vault(error) if error.is_integrity() => Refusal::damaged(error),
            other => Refusal::unavailable(other),
        });
    }

    /// Marks the model as failed, and logs each problem once. A model that is open stays open,
    /// since each run checks its file.
    fn refuse(&self, problem: Refusal) {
        self.state.send_if_modified(|state| match state {
            SlotState::Open(_) => false,
            SlotState::Failed(logged) if logged.message == problem.message => false,
            _ => {
                tracing::error!(model = self.deployed.name, "{}", problem.message);
                *state = SlotState::Failed(problem);
                true
            }
        });
    }
}

impl Catalog {
    pub fn new(store: Arc<dyn BlobStore>, scheduler: Arc<Scheduler>) -> Self {
        Self { store, scheduler, digests: HashMap::new() }
    }

    /// Opens the models at the start. A missing or damaged file is an error only if no model can be
    /// served.
    pub fn open_all(&mut self, slots: &[Arc<ModelSlot>]) -> Result<(), Error> {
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
    pub fn refresh(&mut self, slots: &[Arc<ModelSlot>]) {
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

    /// Whether the model is ready and its file is unchanged. A file that was only removed stays in
    /// use.
    fn is_current(&self, slot: &ModelSlot) -> bool {
        let is_untouched = |(path, status): &(PathBuf, BlobStatus)| {
            let now = self.store.open(path).ok().and_then(|blob| blob.status().ok());
            now.is_none_or(|now| now == *status)
        };
        slot.is_ready() && slot.loaded().is_some_and(|loaded| is_untouched(&loaded.file))
    }

    /// Lists the files, and reads the digest of each that is new or has changed.
    fn list(&mut self) -> Result<Vec<ListedFile>, VaultError> {
        let known = std::mem::take(&mut self.digests);
        let mut files = Vec::new();
        for path in self.store.list()? {
            let found = self.store.open(&path).ok().and_then(|blob| {
                let status = blob.status().ok()?;
                let same = known.get(&path).filter(|(before, _)| *before == status).copied();
                same.or_else(|| Some((status, digest_of(blob, &path).ok()?)))
            });
            self.digests.extend(found.map(|found| (path.clone(), found)));
            files.push(ListedFile { path, found });
        }
        Ok(files)
    }

    /// Tries each file with the model's digest, unless it was refused and has not changed since.
    fn open_any(
        &self,
        slot: &ModelSlot,
        files: &[ListedFile],
        all: &[Arc<ModelSlot>],
    ) -> Result<(), Error> {
        let mut refused = slot.refused.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut before, mut failure) = (std::mem::take(&mut *refused), None);
        refused.room = self.scheduler.room();
        before.files.retain(|_| refused.room <= before.room);
        for ListedFile { path, found } in files {
            let Some((status, _)) = found.filter(|(_, found)| found.0 == slot.deployed.digest)
            else {
                continue;
            };
            let file = (path.clone(), status);
            if !before.files.contains(&file) {
                let Err(error) = self.open(slot, &file) else { return Ok(()) };
                let is_transient = matches!(error, Error::Vault(VaultError::Io { .. }));
                failure = Some(error);
                if is_transient {
                    continue;
                }
            }
            refused.files.push(file);
        }
        match failure {
            Some(error) => Err(error),
            None if refused.files.is_empty() => Err(self.blame(slot, files, all)),
            None => Ok(()),
        }
    }

    /// Explains why no file has the model's digest. The error names the file that was most likely
    /// meant: one with the model's name, or else any that belongs to no deployed model.
    fn blame(&self, slot: &ModelSlot, files: &[ListedFile], all: &[Arc<ModelSlot>]) -> Error {
        let deployed = HashSet::<_>::from_iter(all.iter().map(|other| other.deployed.digest));
        let is_unclaimed =
            |file: &&ListedFile| file.found.is_none_or(|(_, digest)| !deployed.contains(&digest.0));
        let (name, suspects) = (&slot.deployed.name, files.iter().filter(is_unclaimed));
        let Some(ListedFile { path, found }) =
            suspects.min_by_key(|ListedFile { path, .. }| {
                (
                    path.file_stem() != Some(name.as_ref()),
                    path.extension() != Some("sealed".as_ref()),
                )
            })
        else {
            return Error::Missing(name.clone());
        };
        let reread = || digest_of(self.store.open(path)?, path);
        match found.map_or_else(reread, |(_, digest)| Ok(digest)) {
            Ok(_) | Err(VaultError::NotSealed { .. }) => mismatch(slot, path),
            Err(error) => error.into(),
        }
    }

    fn open(&self, slot: &ModelSlot, file: &(PathBuf, BlobStatus)) -> Result<(), Error> {
        let (DeployedModel { name, version, digest, .. }, path) = (slot.deployed.clone(), &file.0);
        let redacted = |error| Error::redacted(&name, error);
        let model = Model::of(self.store.open(path)?, path, &slot.key).map_err(redacted)?;
        // The host could have swapped the file since it was listed.
        if model.digest().0 != digest {
            return Err(mismatch(slot, path));
        }
        let model = Arc::new(model);
        let generator = self.scheduler.register(&model).map_err(redacted)?;
        let labels = model.description().labels.iter();
        let longest_label = labels.map(|label| json!(label).to_string().len()).max().unwrap_or(0);
        slot.state.send_replace(SlotState::Open(Arc::new(LoadedModel {
            name,
            version,
            recipe: InputRecipe::of(model.description()).map(Arc::new),
            model,
            generator,
            longest_label,
            ready: true.into(),
            file: file.clone(),
        })));
        Ok(())
    }
}

fn mismatch(slot: &ModelSlot, path: &Path) -> Error {
    let DeployedModel { name, digest, .. } = &slot.deployed;
    Error::NotDeployed { model: name.clone(), path: path.into(), deployed: Digest(*digest) }
}
