//! The key service's folder. `docs/formats.md` specifies it.
//!
//! ```text
//! root.sealed            the storage key, under the platform's sealing key
//! service-<hex>.sealed   one service's record, under a key derived from the storage key and its ID
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use cloister_vault::{Cipher, Error as VaultError, Key, Kind, Reader, Writer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::grant::Record;
use crate::protocol::{Secret, decode, encode};
use crate::{Error, ServiceId};

const VERSION: u16 = 1;

pub(super) struct Store {
    folder: PathBuf,
    key: Key,
    /// Two replicas on one folder could each accept the same version.
    _lock: File,
}

impl Store {
    pub fn open(folder: &Path, sealing_key: &Key) -> Result<Self, Error> {
        fs::create_dir_all(folder).map_err(VaultError::io("create", folder))?;
        let lock = File::open(folder).map_err(VaultError::io("open", folder))?;
        // Some file systems have no locks; that is no reason not to run.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let problem = "is in use by another key service; stop it, or use another folder";
            return Err(VaultError::unsuitable(folder, problem).into());
        }
        let root = folder.join("root.sealed");
        let wrapping = sealing_key.derive("cloister/store/v1/root", &[]);
        let key = match load::<Secret>(&root, &wrapping) {
            Ok(Some(secret)) => secret.to_key()?,
            Ok(None) => Self::start(folder, &root, &wrapping)?,
            Err(Error::Vault(VaultError::WrongKey { .. })) => {
                return Err(Error::Untrusted(format!(
                    "{} was sealed by a key service with another measurement or on another \
                     platform; run that one, or use a new folder and deploy again",
                    root.display()
                )));
            }
            Err(error) => return Err(error),
        };
        Ok(Self { folder: folder.to_owned(), key, _lock: lock })
    }

    fn start(folder: &Path, root: &Path, wrapping: &Key) -> Result<Key, Error> {
        let entries = fs::read_dir(folder).map_err(VaultError::io("read", folder))?;
        if entries
            .flatten()
            .any(|entry| entry.file_name().to_string_lossy().starts_with("service-"))
        {
            return Err(Error::Untrusted(format!(
                "{} is missing, but the folder has services; restore it, or use a new folder",
                root.display()
            )));
        }
        let key = Key::generate();
        save(root, wrapping, &Secret(key.expose().to_vec())).map(|()| key)
    }

    pub fn get(&self, service: &ServiceId) -> Result<Option<Record>, Error> {
        let (path, key) = self.place(service);
        load(&path, &key)
    }

    /// Durable when it returns.
    pub fn put(&self, service: &ServiceId, record: &Record) -> Result<(), Error> {
        let (path, key) = self.place(service);
        save(&path, &key, record)
    }

    /// Each record has its own key, so one moved to another's name does not open.
    fn place(&self, service: &ServiceId) -> (PathBuf, Key) {
        let derive = |label| self.key.derive(label, service.to_string().as_bytes());
        let name = hex::encode(&derive("cloister/store/v1/name").expose()[..16]);
        (self.folder.join(format!("service-{name}.sealed")), derive("cloister/store/v1/record"))
    }
}

fn save(path: &Path, key: &Key, value: &impl Serialize) -> Result<(), Error> {
    let bytes = Zeroizing::new([&VERSION.to_le_bytes()[..], &encode(value)].concat());
    Ok(Writer::create(path, key, (Kind::KeyService, Cipher::default()), &bytes, &[])?.finish()?)
}

fn load<T: DeserializeOwned>(path: &Path, key: &Key) -> Result<Option<T>, Error> {
    let (_, bytes) = match Reader::open(path, key, Kind::KeyService) {
        Err(error) if error.is_not_found() => return Ok(None),
        opened => opened?,
    };
    let (version, cbor) = bytes.split_first_chunk().unwrap_or((&[0; 2], &[]));
    match u16::from_le_bytes(*version) {
        VERSION => decode(cbor).map(Some),
        found => Err(VaultError::TooNew { path: path.into(), what: "state format", found }.into()),
    }
}
