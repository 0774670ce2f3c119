//! What the store holds. `docs/formats.md` specifies it.
//!
//! ```text
//! head            the join policy in the clear, then the sealed index: for each service, the
//!                 digest and the key of its record. It is the only object ever replaced.
//! record-<hex>    one version of one service, named by its digest
//! history-<hex>   one past deployment, and the digest and key of the one before
//! servers-<hex>   the servers that are connected to one replica
//! sealed-<hex>    the storage key, under one chip's sealing key
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use cloister_attest::Time;
use cloister_net::Fingerprint;
use cloister_protocol::messages::{Listing, ModelKeys, Secret, decode, encode};
use cloister_protocol::reports::{HistoryLink, LogRegistry};
use cloister_protocol::{Error, JoinPolicy, ServiceId, SignedDeployment};
use cloister_vault::{Error as VaultError, Key, Kind, Reader};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::authority::Authority;
use crate::staging::StagedRecord;
use crate::succession::EarlierAuthority;

pub(crate) const HEAD: &str = "head";
pub(crate) const RECORD_PREFIX: &str = "record-";
const MAGIC: &[u8; 8] = b"CLOISKEY";
/// Version 3 adds optional fields, and the objects `history-` and `servers-`.
const VERSION: u16 = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Index {
    /// Rises with each write.
    pub generation: u64,
    /// A service that has ended stays, so that its old versions cannot come back.
    pub services: BTreeMap<ServiceId, Entry>,
    /// Always null. Released stores have this field, and unknown fields are refused.
    remainder: (),
    /// A TCB evaluation of Intel's that is above the floor, and when it was first seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<(u32, Time)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Entry {
    pub version: u64,
    /// The join policy's epoch when the service's authority was made.
    pub epoch: u32,
    /// Rises with each record of the service, also within one version.
    #[serde(default)]
    pub revision: u64,
    /// The ID of the record's staged change, and when that expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<(u64, Time)>,
    pub digest: Fingerprint,
    key: Secret,
}

/// All that the key service keeps of a service.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Record {
    pub deployment: SignedDeployment,
    /// Those of the deployment's files, and then those of earlier files, the latest first.
    pub keys: ModelKeys,
    /// The service's certificate authority. A deleted or moved service has none.
    pub authority: Option<Authority>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<EarlierAuthority>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<StagedRecord>,
    /// Leads to this deployment's entry in the history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<HistoryLink>,
    #[serde(default)]
    pub logs: LogRegistry,
}

/// The head as it is read: nothing of it is authenticated yet.
pub(crate) struct Head<'a> {
    pub join_policy: JoinPolicy,
    sealed: &'a [u8],
    place: &'a str,
}

impl<'a> Head<'a> {
    pub fn encode(join_policy: &JoinPolicy, key: &Key, index: &Index) -> Result<Vec<u8>, Error> {
        let (len, sealed) =
            (join_policy.bytes.len() as u32, seal(&index_key(join_policy, key), index)?);
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &len.to_le_bytes(), &join_policy.bytes, &sealed]
            .concat())
    }

    pub fn parse(bytes: &'a [u8], place: &'a str) -> Result<Self, Error> {
        let rest = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let (version, rest) = rest.ok_or_else(|| edited(place))?;
        match u16::from_le_bytes(*version) {
            2..=VERSION => {}
            found => {
                return Err(
                    VaultError::TooNew { path: place.into(), what: "state format", found }.into()
                );
            }
        }
        let parts = rest
            .split_first_chunk()
            .and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
        let (join_policy, sealed) = parts.ok_or_else(|| edited(place))?;
        Ok(Self {
            join_policy: JoinPolicy::parse(join_policy).map_err(|_| edited(place))?,
            sealed,
            place,
        })
    }

    pub fn open(&self, key: &Key) -> Result<Index, Error> {
        unseal(self.sealed, self.place, &index_key(&self.join_policy, key))
    }
}

impl Index {
    /// Detects a rollback: fails unless this index could have come after `seen`, which is from
    /// another head.
    pub fn check_follows(&self, seen: &Self) -> Result<(), String> {
        if self.generation <= seen.generation {
            return Err(format!(
                "it is at write {}, and was at {}",
                self.generation, seen.generation
            ));
        }
        let is_kept = |(service, old): (&ServiceId, &Entry)| {
            let new = self.services.get(service);
            new.is_some_and(|new| new.rank() > old.rank() || new.digest == old.digest)
        };
        seen.services
            .iter()
            .all(is_kept)
            .then_some(())
            .ok_or_else(|| "it lacks a change that it had".into())
    }
}

impl Entry {
    /// Encrypts `record`, and returns its entry and the bytes to store. Each record has its own
    /// key, so a new storage key needs no new records.
    pub fn seal(record: &Record, epoch: u32, revision: u64) -> Result<(Self, Vec<u8>), Error> {
        let (key, version) = (Key::generate(), record.deployment.open()?.version);
        let bytes = seal(&key, record)?;
        let staged = record.staged.as_ref().map(|staged| (staged.id, staged.until));
        let (digest, key) = (Fingerprint::of(&bytes), Secret::of(&key));
        Ok((Self { version, epoch, revision, staged, digest, key }, bytes))
    }

    /// Each record of a service ranks above the one that it replaces.
    pub fn rank(&self) -> (u64, u32, u64) {
        (self.version, self.epoch, self.revision)
    }

    pub fn object(&self) -> String {
        format!("{RECORD_PREFIX}{}", self.digest)
    }

    pub fn open(&self, bytes: &[u8], place: &str) -> Result<Record, Error> {
        if Fingerprint::of(bytes) != self.digest {
            return Err(edited(place));
        }
        unseal(bytes, place, &self.key.to_key()?)
    }
}

impl Record {
    pub fn listing(&self) -> Listing {
        let authority = self.authority.as_ref().map_or(&[][..], Authority::certificate);
        let earlier = self.earlier.as_ref().map(|earlier| earlier.authority.certificate().to_vec());
        Listing {
            deployment: self.deployment.clone(),
            authority: authority.to_vec().into(),
            earlier: earlier.unwrap_or_default().into(),
        }
    }
}

pub(crate) fn seal(key: &Key, value: &impl Serialize) -> Result<Vec<u8>, Error> {
    Ok(cloister_vault::seal(
        Path::new("the key service's state"),
        key,
        Kind::KeyService,
        &encode(value),
    )?)
}

pub(crate) fn unseal<T: DeserializeOwned>(
    bytes: &[u8],
    place: &str,
    key: &Key,
) -> Result<T, Error> {
    let opened = Reader::of(Box::new(bytes.to_vec()), place.as_ref(), key, Kind::KeyService);
    decode(&opened.map_err(|_| edited(place))?.1)
}

pub(crate) fn edited(place: &str) -> Error {
    Error::Untrusted(format!(
        "{place} failed its integrity check: it was edited, damaged or removed; restore it"
    ))
}

fn index_key(join_policy: &JoinPolicy, key: &Key) -> Key {
    key.derive("cloister/store/v2/index", &join_policy.bytes)
}

#[cfg(test)]
mod tests {
    use super::{Index, decode, encode};

    #[test]
    fn the_index_keeps_its_null_remainder() {
        let released = b"\xa3\x6ageneration\x00\x68services\xa0\x69remainder\xf6";
        assert_eq!(encode(&Index::default())[..], released[..]);
        decode::<Index>(released).unwrap();
    }
}
