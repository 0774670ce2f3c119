//! A folder. Replicas on one machine can share it, since a lock covers each compare-and-swap.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use cloister_vault::{Access, AtomicFile, Error as VaultError, open_regular};

use super::{Condition, Fetched, Storage, Tag};
use crate::prover::blocking;
use crate::{Error, Fingerprint};

const MAX_BYTES: u64 = 32 << 20;

pub(super) struct Folder(PathBuf);

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        fs::create_dir_all(path).map_err(VaultError::io("create", path))?;
        let folder = File::open(path).map_err(VaultError::io("open", path))?;
        if let Err(fs::TryLockError::Error(_)) = folder.try_lock() {
            tracing::warn!("{} cannot be locked, so only one replica may use it", path.display());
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
        let path = self.0.join(name);
        Ok(match blocking(move || read(&path)).await? {
            None => Fetched::Missing,
            Some((_, tag)) if Some(&tag) == known => Fetched::Unchanged,
            Some((bytes, tag)) => Fetched::Found(bytes, tag),
        })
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
                // `open` has warned if there are no locks.
                let _ = lock.lock();
                read(&path).map(|found| found.map(|(_, tag)| tag))
            };
            let holds = match condition {
                Condition::Always => true,
                Condition::Absent => current()?.is_none(),
                Condition::Still(tag) => current()? == Some(tag),
            };
            holds.then(|| AtomicFile::save(&path, Access::Usual, &bytes)).transpose()?;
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
