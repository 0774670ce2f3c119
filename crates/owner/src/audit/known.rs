//! The logs that earlier audits have learnt of. A key service lists only recent logs, and its host
//! can restore an older store, so the owner remembers them too.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use cloister_protocol::reports::{RegisteredLog, ServerId};
use cloister_protocol::{decode, encode};
use cloister_vault::{Access, AtomicFile, Error, read_bytes};

const MAGIC: &[u8; 10] = b"CLOISLEN\x01\x00";
const FILE_NAME: &str = "audit.seen";
/// About a million logs.
const MAX_BYTES: usize = 64 << 20;

/// The furthest that each of a service's logs is known to have got.
pub(super) struct KnownLogs {
    folder: PathBuf,
    pub logs: BTreeMap<ServerId, RegisteredLog>,
}

impl KnownLogs {
    pub fn load(folder: PathBuf) -> Result<Self, Error> {
        let (path, mut known) = (folder.join(FILE_NAME), Self { folder, logs: BTreeMap::new() });
        if path.exists() {
            let bytes = read_bytes(&path, MAX_BYTES, "a list of audit logs")?;
            let logs = bytes.strip_prefix(MAGIC).and_then(|it| decode::<Vec<_>>(it).ok());
            known.add(&logs.ok_or_else(|| {
                Error::unsuitable(&path, "is damaged, or is from a newer release; remove it")
            })?);
        }
        Ok(known)
    }

    pub fn add(&mut self, logs: &[RegisteredLog]) {
        for log in logs {
            let known = self.logs.entry(log.server).or_insert_with(|| log.clone());
            (known.position, known.time) =
                (known.position.max(log.position), known.time.max(log.time));
        }
    }

    pub fn save(&self) -> Result<(), Error> {
        fs::create_dir_all(&self.folder).map_err(Error::io("create", &self.folder))?;
        let bytes = [&MAGIC[..], &encode(&Vec::from_iter(self.logs.values()))].concat();
        AtomicFile::save(&self.folder.join(FILE_NAME), Access::Usual, &bytes)
    }
}
