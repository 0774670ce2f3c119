//! Taking over a store of format 1, which was one replica's folder.
//!
//! Its records open only with their service's ID, which the store does not list. So the head pins
//! them as they are, and each becomes a new record when its service is first asked for.

use std::collections::BTreeMap;

use cloister_net::Fingerprint;
use cloister_platform::{Enclave, Generation};
use cloister_protocol::messages::{ModelKeys, Secret, decode};
use cloister_protocol::{Error, ServiceId, Signed};
use cloister_vault::{Key, Kind, Reader};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::authority::Authority;
use crate::state::{Record, edited};
use crate::storage::Storage;

pub(crate) const ROOT: &str = "root.sealed";
pub(crate) const RECORD_PREFIX: &str = "service-";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Remainder {
    key: Secret,
    records: BTreeMap<String, Fingerprint>,
}

#[derive(Deserialize)]
struct OldRecord {
    deployment: Signed,
    keys: Vec<Secret>,
}

impl Remainder {
    /// `names` are all that the store has.
    pub async fn take(
        storage: &dyn Storage,
        names: &[String],
        enclave: &dyn Enclave,
    ) -> Result<Option<Self>, Error> {
        let Some((root, _)) = storage.read(ROOT).await? else { return Ok(None) };
        let sealing =
            enclave.sealer().map(|sealer| sealer.key(Generation::default())).transpose()?;
        let key = sealing.and_then(|key| open(root, &key.derive("cloister/store/v1/root", &[])));
        let key = key.ok_or_else(|| {
            Error::Untrusted(format!(
                "{} is damaged, or was sealed by a key service with another measurement; run that \
                 one, or use an empty store and deploy again",
                storage.place(ROOT)
            ))
        })?;
        let mut records = BTreeMap::new();
        for name in names.iter().filter(|name| name.starts_with(RECORD_PREFIX)) {
            let found = storage.read(name).await?;
            records.extend(found.map(|(bytes, _)| (name.clone(), Fingerprint::of(&bytes))));
        }
        Ok(Some(Self { key, records }))
    }

    /// The record, with a new identity, and the object that it was in.
    pub async fn find(
        &self,
        storage: &dyn Storage,
        service: &ServiceId,
    ) -> Result<Option<(Record, String)>, Error> {
        let key = self.key.to_key()?;
        let derive = |label| key.derive(label, service.to_string().as_bytes());
        let name = hex::encode(&derive("cloister/store/v1/name").expose()[..16]);
        let name = format!("{RECORD_PREFIX}{name}.sealed");
        let Some(digest) = self.records.get(&name) else { return Ok(None) };
        let bytes =
            storage.read(&name).await?.filter(|(bytes, _)| Fingerprint::of(bytes) == *digest);
        let old = bytes.and_then(|(bytes, _)| open(bytes, &derive("cloister/store/v1/record")));
        let OldRecord { deployment, keys } = old.ok_or_else(|| edited(&storage.place(&name)))?;
        let digests =
            deployment.open_for(service)?.models.into_iter().map(|model| model.digest.into());
        let keys = ModelKeys(digests.zip(keys).collect());
        Ok(Some((
            Record { deployment, keys, authority: Some(Authority::generate()?), earlier: None },
            name,
        )))
    }
}

fn open<T: DeserializeOwned>(bytes: Vec<u8>, key: &Key) -> Option<T> {
    let (_, content) = Reader::of(Box::new(bytes), ROOT.as_ref(), key, Kind::KeyService).ok()?;
    decode(content.strip_prefix(&1u16.to_le_bytes())?).ok()
}
