//! A run's state: a sealed container inside a mirror, in a folder that one process holds.
//!
//! Each commit has a fresh salt and so a key of its own. No nonce repeats, whatever state the host
//! puts back.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cloister_mirror::{Mirror, Replacement, Staged};
use cloister_vault::{Blob, Error as VaultError, Form, Key, Kind, Reader, Status, Writer};
use serde_json::{Map, Value};

use crate::{ARITHMETIC, Error};

const VERSION: u32 = 1;
/// A process that was killed a moment ago may still be waiting for its disk.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct State {
    folder: PathBuf,
    path: PathBuf,
    key: Key,
    /// What the state is bound to.
    run: Map<String, Value>,
    description: Vec<u8>,
    sections: Vec<u64>,
    mirror: Option<Shared>,
    committing: Option<JoinHandle<io::Result<()>>>,
    _lock: File,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Mirror>>);

pub(crate) type Sink<'a> = Writer<Replacement<'a>>;

impl State {
    pub fn hold(
        folder: &Path,
        key: Key,
        run: Map<String, Value>,
        sections: Vec<u64>,
    ) -> Result<Self, Error> {
        if folder.exists() && !folder.is_dir() {
            return Err(
                VaultError::unsuitable(folder, "is a file; name a folder for the state").into()
            );
        }
        fs::create_dir_all(folder).map_err(VaultError::io("make", folder))?;
        let versions = [VERSION, ARITHMETIC].map(u32::to_le_bytes);
        let description =
            [versions.as_flattened(), Value::from(run.clone()).to_string().as_bytes()].concat();
        let (_lock, path, folder) = (lock(folder)?, folder.join("state"), folder.into());
        Ok(Self {
            folder,
            path,
            key,
            run,
            description,
            sections,
            mirror: None,
            committing: None,
            _lock,
        })
    }

    /// The last commit, if there is one. It writes nothing.
    pub fn last(&mut self) -> Result<Option<Reader>, Error> {
        let file = match File::options().read(true).write(true).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(VaultError::io("open", &self.path))?,
        };
        let mirror = Shared::new(Mirror::open_file(file).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => self.damaged(error),
            ErrorKind::Unsupported => {
                VaultError::unsuitable(&self.path, format!("cannot be read: {error}")).into()
            }
            _ => VaultError::io("read", &self.path)(error).into(),
        })?);
        let (reader, description) = match Reader::of(
            Box::new(mirror.clone()),
            &self.path,
            &self.key,
            Kind::TrainingState,
        ) {
            Err(VaultError::WrongKey { .. }) => {
                return Err(self.other_run("other data, or another key".into()));
            }
            Err(VaultError::NotSealed { .. }) => {
                return Err(self.damaged("it holds no sealed state"));
            }
            opened => opened?,
        };
        let Some(text) = description.strip_prefix(&self.description[..8]) else {
            return Err(VaultError::unsuitable(
                &self.path,
                "is from a newer release; upgrade Cloister",
            )
            .into());
        };
        let stored: Value = serde_json::from_slice(text)
            .map_err(|_| self.damaged("its description cannot be read"))?;
        // Causes before effects: the seed draws a new model's weights, and a cfg brings settings.
        let rank = |name: &str| (name != "seed", name != "model");
        let differences = self.run.iter().filter(|(name, now)| stored[name] != **now);
        if let Some((name, now)) = differences.min_by_key(|(name, _)| rank(name)) {
            return Err(self.other_run(match &name[..] {
                "model" => "another model".into(),
                "data" => "other data".into(),
                "validation" => "other validation data".into(),
                flag => format!("--{flag} {}, not {now}", stored[flag]),
            }));
        }
        if !reader.section_lens().eq(self.sections.iter().copied()) {
            return Err(self.damaged("its sections do not fit the model"));
        }
        (self.description, self.mirror) = (description.to_vec(), Some(mirror));
        Ok(Some(reader))
    }

    /// Returns once `write` has given all sections. The disk is waited for on another thread.
    pub fn save(
        &mut self,
        write: impl FnOnce(&mut Sink) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.wait()?;
        let Some(mirror) = self.mirror.clone() else { return self.create(write) };
        let staged = self.stage(&mut mirror.lock(), write)?;
        let commit = thread::Builder::new()
            .name("mirror".into())
            .spawn(move || mirror.lock().commit(staged));
        self.committing = Some(commit.map_err(VaultError::io("start a thread for", &self.path))?);
        Ok(())
    }

    /// Until the last save is durable.
    pub fn wait(&mut self) -> Result<(), Error> {
        let outcome = self
            .committing
            .take()
            .map_or(Ok(()), |commit| commit.join().expect("a commit does not panic"));
        Ok(outcome.map_err(VaultError::io("write", &self.path))?)
    }

    pub fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), cause: cause.to_string() }
    }

    /// The file gets its name only with a whole commit in it.
    fn create(&mut self, write: impl FnOnce(&mut Sink) -> Result<(), Error>) -> Result<(), Error> {
        let (new, failed) = (self.folder.join("state.new"), || VaultError::io("write", &self.path));
        let len = Form::from(Kind::TrainingState).file_len(&self.description, &self.sections);
        let len = len.ok_or_else(|| VaultError::unsuitable(&self.path, "would be too large"))?;
        let make = || -> Result<Mirror, Error> {
            let file =
                File::options().read(true).write(true).create(true).truncate(true).open(&new);
            let mut mirror =
                file.and_then(|file| Mirror::format_file(file, len)).map_err(failed())?;
            let staged = self.stage(&mut mirror, write)?;
            let named = mirror.commit(staged).and_then(|()| fs::rename(&new, &self.path));
            named.and_then(|()| File::open(&self.folder)?.sync_all()).map_err(failed())?;
            Ok(mirror)
        };
        self.mirror = Some(Shared::new(make().inspect_err(|_| _ = fs::remove_file(&new))?));
        Ok(())
    }

    fn stage(
        &self,
        mirror: &mut Mirror,
        write: impl FnOnce(&mut Sink) -> Result<(), Error>,
    ) -> Result<Staged, Error> {
        let failed = || VaultError::io("write", &self.path);
        let (sink, form) = (mirror.replace().map_err(failed())?, Kind::TrainingState.into());
        let mut writer =
            Writer::start(sink, &self.path, &self.key, form, &self.description, &self.sections)?;
        write(&mut writer)?;
        Ok(writer.into_sink().finish().map_err(failed())?)
    }

    fn other_run(&self, difference: String) -> Error {
        Error::OtherRun { folder: self.folder.clone(), difference }
    }
}

impl Drop for State {
    // The lock must outlast the commit.
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

fn lock(folder: &Path) -> Result<File, Error> {
    let (path, start) = (folder.join("lock"), Instant::now());
    let file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .map_err(VaultError::io("write", &path))?;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                thread::sleep(LOCK_PATIENCE / 100)
            }
            Err(TryLockError::WouldBlock) => return Err(Error::Busy(folder.into())),
            // Gramine has no locks between processes.
            Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                return Err(VaultError::io("lock", &path)(error).into());
            }
            _ => return Ok(file),
        }
    }
}

impl Shared {
    fn new(mirror: Mirror) -> Self {
        Self(Arc::new(Mutex::new(mirror)))
    }

    fn lock(&self) -> MutexGuard<'_, Mirror> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Blob for Shared {
    fn status(&self) -> io::Result<Status> {
        Ok(Status { len: self.lock().content_len(), stamp: 0 })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let mirror = self.lock();
        let Some(part) = parts.iter_mut().find(|part| !part.is_empty()) else { return Ok(0) };
        match mirror.content_len().saturating_sub(offset).min(part.len() as u64) as usize {
            0 => Ok(0),
            len => mirror.read(offset, &mut part[..len]).map(|()| len),
        }
    }
}
