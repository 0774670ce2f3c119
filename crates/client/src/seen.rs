//! What an owner or a client remembers of each service, in a folder beside the trust file. It is
//! what shows a key service that was rolled back, and what a lost one is mended from.

use std::fs;
use std::path::PathBuf;

use cloister_attest::{Measurement, Policy, Time};
use cloister_protocol::{AttestedKeyService, Description, KeyServiceId, ServiceId, Signed};
use cloister_text::read_text;
use cloister_vault::{Access, AtomicFile, Error as VaultError};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::trust::lock_folder_of;
use crate::{Error, Trust};

const VERSION: u16 = 2;
const MAX_BYTES: usize = 4 << 20;

/// A service, as an attested key service described it.
#[derive(Clone)]
pub struct SeenDeployment {
    pub service: Description,
    pub witness: Witness,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Witness {
    pub identity: KeyServiceId,
    pub measurement: Measurement,
    /// For joining.
    pub policy: Policy,
    /// On this machine's clock.
    pub attested: Time,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    version: u16,
    #[serde(with = "hex")]
    deployment: Vec<u8>,
    #[serde(with = "hex")]
    signature: Vec<u8>,
    #[serde(with = "hex")]
    authority: Vec<u8>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "hex")]
    earlier: Vec<u8>,
    key_service: Witness,
}

impl SeenDeployment {
    pub fn new(service: Description, keys: &AttestedKeyService) -> Self {
        let (measurement, policy) = (keys.measurement().clone(), keys.join_policy().clone());
        let attested = std::time::SystemTime::now().into();
        Self {
            service,
            witness: Witness { identity: keys.identity(), measurement, policy, attested },
        }
    }

    /// Until when it may stand in for a key service that cannot be reached.
    pub fn expiry(&self) -> Time {
        Time(self.witness.attested.0.saturating_add(self.service.deployment.certificate_age))
    }
}

impl Trust {
    pub fn seen_folder(&self) -> PathBuf {
        self.path.with_extension(if self.path.extension() == Some("seen".as_ref()) {
            "seen.seen"
        } else {
            "seen"
        })
    }

    pub fn seen(&self, service: &ServiceId) -> Result<Option<SeenDeployment>, Error> {
        let path = self.seen_path(service);
        if !path.exists() {
            return Ok(None);
        }
        let damaged = || {
            VaultError::unsuitable(
                &path,
                "is damaged; remove it, which forgets the newest deployment that was seen",
            )
        };
        let text = read_text(&path, MAX_BYTES, "a record of a deployment")?;
        let mut json: Value = serde_json::from_str(&text).map_err(|_| damaged())?;
        match u16::deserialize(&json["version"]) {
            Ok(found @ 3..) => {
                return Err(VaultError::TooNew { path, what: "format", found }.into());
            }
            Ok(1) => add_launch_data(&mut json).ok_or_else(damaged)?,
            _ => {}
        }
        let Fields {
            deployment: bytes, signature, authority, earlier, key_service: witness, ..
        } = Fields::deserialize(json).map_err(|_| damaged())?;
        let signed = Signed { bytes, signature };
        let deployment = signed.open_for(service).map_err(|_| damaged())?;
        Ok(Some(SeenDeployment {
            service: Description { deployment, signed, authority, earlier },
            witness,
        }))
    }

    /// The key service that any of the file's services was last seen at.
    pub fn last_key_service(&self) -> Option<KeyServiceId> {
        let witnesses = self.services.iter().filter_map(|id| Some(self.seen(id).ok()??.witness));
        witnesses.max_by_key(|witness| witness.attested).map(|witness| witness.identity)
    }

    /// Unless another command has remembered something newer meanwhile.
    pub fn remember(&self, new: &SeenDeployment) -> Result<(), Error> {
        let Description { deployment, signed, authority, earlier } = new.service.clone();
        let (folder, path) = (self.seen_folder(), self.seen_path(&deployment.service));
        fs::create_dir_all(&folder).map_err(VaultError::io("create", &folder))?;
        let _lock = lock_folder_of(&path);
        let is_news = |old: &SeenDeployment| {
            // Not at every call, since each write waits for the disk.
            let is_due = new.expiry().0.abs_diff(old.expiry().0) > deployment.certificate_age / 16;
            let is_other = old.witness.identity != new.witness.identity
                || old.witness.policy != new.witness.policy;
            (old.service.deployment.version, false) < (deployment.version, is_due || is_other)
        };
        if !self.seen(&deployment.service)?.as_ref().is_none_or(is_news) {
            return Ok(());
        }
        let (Signed { bytes, signature }, key_service) = (signed, new.witness.clone());
        let fields = Fields {
            version: VERSION,
            deployment: bytes,
            signature,
            authority,
            earlier,
            key_service,
        };
        let text = serde_json::to_string_pretty(&fields).expect("JSON can hold it") + "\n";
        Ok(AtomicFile::save(&path, Access::Usual, text.as_bytes())?)
    }

    fn seen_path(&self, service: &ServiceId) -> PathBuf {
        self.seen_folder().join(format!("{service}.json"))
    }
}

/// In version 1, the measurement of a VM without launch data ended without `+`.
fn add_launch_data(record: &mut Value) -> Option<()> {
    let complete = |entry: &mut Value| {
        *entry = Measurement::from_stored(entry.as_str()?).ok()?.to_string().into();
        Some(())
    };
    complete(record.pointer_mut("/key_service/measurement")?)?;
    let listed = record.pointer_mut("/key_service/policy/measurements")?;
    listed.as_array_mut()?.iter_mut().try_for_each(complete)
}
