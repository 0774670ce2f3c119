//! A run's checkpoint: a sealed container inside a crash-consistent mirror, in a folder that one
//! process locks.
//!
//! It needs no random state: shuffling and dropout are derived from the seed and the step number.
//! Each save has a fresh salt and so a key of its own. No nonce repeats, even if the host restores
//! an older checkpoint.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cloister_mirror::{Mirror, Replacement, Staged};
use cloister_vault::{Blob, BlobStatus, Error as VaultError, Key, Reader, Writer};

use crate::Error;
use crate::state::StateLayout;

/// The checkpoint's name in its folder.
pub(crate) const FILE: &str = "state";
/// How long to wait for the lock. A process that was just killed may still hold it while its writes
/// finish.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Checkpoint {
    folder: PathBuf,
    path: PathBuf,
    key: Key,
    layout: StateLayout,
    mirror: Option<SharedMirror>,
    committing: Option<JoinHandle<io::Result<()>>>,
    _lock: File,
}

#[derive(Clone)]
struct SharedMirror(Arc<Mutex<Mirror>>);

pub(crate) type Sink<'a> = Writer<Replacement<'a>>;

impl Checkpoint {
    /// Creates and locks `folder`.
    pub fn lock(folder: &Path, key: Key, layout: StateLayout) -> Result<Self, Error> {
        if folder.exists() && !folder.is_dir() {
            return Err(VaultError::unsuitable(
                folder,
                "is a file; name a folder for the checkpoint",
            )
            .into());
        }
        fs::create_dir_all(folder).map_err(VaultError::io("make", folder))?;
        let (_lock, path, folder) = (lock(folder)?, folder.join(FILE), folder.into());
        Ok(Self { folder, path, key, layout, mirror: None, committing: None, _lock })
    }

    /// Opens the last checkpoint, if there is one, and checks that it belongs to this run, or to
    /// a shorter one that this continues. Writes nothing.
    pub fn last(&mut self) -> Result<Option<Reader>, Error> {
        self.wait()?;
        self.mirror = None;
        let file = match File::options().read(true).write(true).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(VaultError::io("open", &self.path))?,
        };
        let mirror =
            SharedMirror::new(Mirror::open_file(file).map_err(|error| match error.kind() {
                ErrorKind::InvalidData => self.damaged(error),
                ErrorKind::Unsupported => {
                    VaultError::unsuitable(&self.path, format!("cannot be read: {error}")).into()
                }
                _ => VaultError::io("read", &self.path)(error).into(),
            })?);
        let (reader, is_shorter) =
            self.layout.open(Box::new(mirror.clone()), &self.path, &self.key)?;
        // A shorter run's file is replaced as a whole by the first save.
        self.mirror = (!is_shorter).then_some(mirror);
        Ok(Some(reader))
    }

    /// Saves a checkpoint. Returns once `write` has supplied all sections; another thread then
    /// waits for the disk.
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

    /// Waits until the last save is durable.
    pub fn wait(&mut self) -> Result<(), Error> {
        let outcome = self
            .committing
            .take()
            .map_or(Ok(()), |commit| commit.join().expect("a commit does not panic"));
        Ok(outcome.map_err(VaultError::io("write", &self.path))?)
    }

    /// The length of each section.
    pub fn sections(&self) -> &[u64] {
        &self.layout.sections
    }

    pub fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), cause: cause.to_string() }
    }

    /// Writes the first checkpoint. The file gets its final name only once that is complete.
    fn create(&mut self, write: impl FnOnce(&mut Sink) -> Result<(), Error>) -> Result<(), Error> {
        let (new, failed) = (self.folder.join("state.new"), || VaultError::io("write", &self.path));
        let len = self.layout.file_len();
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
        self.mirror = Some(SharedMirror::new(make().inspect_err(|_| _ = fs::remove_file(&new))?));
        Ok(())
    }

    fn stage(
        &self,
        mirror: &mut Mirror,
        write: impl FnOnce(&mut Sink) -> Result<(), Error>,
    ) -> Result<Staged, Error> {
        let failed = || VaultError::io("write", &self.path);
        let mut writer =
            self.layout.writer(mirror.replace().map_err(failed())?, &self.path, &self.key)?;
        write(&mut writer)?;
        Ok(writer.into_sink().finish().map_err(failed())?)
    }
}

impl Drop for Checkpoint {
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
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                thread::sleep(LOCK_TIMEOUT / 100)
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

impl SharedMirror {
    fn new(mirror: Mirror) -> Self {
        Self(Arc::new(Mutex::new(mirror)))
    }

    fn lock(&self) -> MutexGuard<'_, Mirror> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Blob for SharedMirror {
    fn status(&self) -> io::Result<BlobStatus> {
        Ok(BlobStatus { len: self.lock().content_len(), stamp: 0 })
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
