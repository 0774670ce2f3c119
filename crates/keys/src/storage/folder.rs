//! A folder. Replicas on one machine can share it, since a lock covers each compare-and-swap.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use cloister_net::Fingerprint;
use cloister_protocol::{Error, blocking};
use cloister_vault::{Access, AtomicFile, Error as VaultError, open_regular};

use super::{Condition, Fetched, Storage, Tag};

const MAX_BYTES: u64 = 32 << 20;

pub(super) struct Folder(PathBuf);

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut builder = fs::DirBuilder::new();
        // On the simulated platform, whoever can read the store has its keys.
        builder.recursive(true).mode(0o700).create(path).map_err(VaultError::io("create", path))?;
        let whole = path.canonicalize().map_err(VaultError::io("open", path))?;
        let unfit = |action: &str, error: io::Error| {
            Error::Invalid(format!(
                "{} cannot be {action} ({error}), so a change that was acknowledged could be lost; \
                 use s3://BUCKET/PREFIX, or a folder on a local disk outside Gramine",
                path.display()
            ))
        };
        let folder = File::open(path).map_err(VaultError::io("open", path))?;
        if let Err(fs::TryLockError::Error(error)) = folder.try_lock() {
            return Err(unfit("locked", error));
        }
        folder.sync_all().map_err(|error| unfit("synced", error))?;
        // The folder itself may be new. One that cannot be opened was not made here.
        for parent in whole.ancestors().skip(1).map_while(|parent| File::open(parent).ok()) {
            let _ = parent.sync_all();
        }
        Ok(Self(path.into()))
    }
}

#[async_trait]
impl Storage for Folder {
    fn place(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    async fn get(&self, name: &str, known: Option<&Tag>) -> Result<Fetched, Error> {
        let (folder, path, known) = (self.0.clone(), self.0.join(name), known.cloned());
        blocking(move || match read(&path)? {
            None => Ok(Fetched::Missing),
            Some((_, tag)) if Some(&tag) == known.as_ref() => Ok(Fetched::Unchanged),
            // Its writer may have failed before the sync, and what is read counts as stored.
            Some((bytes, tag)) => {
                let synced = File::open(&folder).and_then(|folder| folder.sync_all());
                synced.map_err(VaultError::io("sync", &folder))?;
                Ok(Fetched::Found(bytes, tag))
            }
        })
        .await
    }

    async fn put(
        &self,
        name: &str,
        bytes: &[u8],
        condition: Condition,
    ) -> Result<Option<Tag>, Error> {
        let (folder, path, bytes) = (self.0.clone(), self.0.join(name), bytes.to_vec());
        blocking(move || {
            let lock = File::open(&folder).map_err(VaultError::io("open", &folder))?;
            let current = || {
                lock.lock().map_err(VaultError::io("lock", &folder))?;
                read(&path).map(|found| found.map(|(_, tag)| tag))
            };
            let holds = match condition {
                Condition::Always => true,
                Condition::Absent => current()?.is_none(),
                Condition::Still(tag) => current()? == Some(tag),
            };
            holds.then(|| AtomicFile::save(&path, Access::Owner, &bytes)).transpose()?;
            Ok(holds.then(|| tag(&bytes)))
        })
        .await
    }

    async fn delete(&self, name: &str) -> Result<(), Error> {
        let path = self.0.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(VaultError::io("remove", &path)(error).into())
            }
            _ => Ok(()),
        }
    }

    async fn list(&self) -> Result<Vec<String>, Error> {
        let entries = fs::read_dir(&self.0).map_err(VaultError::io("read", &self.0))?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }
}

fn read(path: &Path) -> Result<Option<(Vec<u8>, Tag)>, Error> {
    let file = match open_regular(path) {
        Err(error) if error.is_not_found() => return Ok(None),
        opened => opened?,
    };
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(VaultError::io("read", path))?;
    let tag = tag(&bytes);
    Ok(Some((bytes, tag)))
}

fn tag(bytes: &[u8]) -> Tag {
    Tag(Fingerprint::of(bytes).to_string())
}
