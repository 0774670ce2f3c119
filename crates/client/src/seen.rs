//! The folder `trust.seen`, which records the newest deployment seen of each service. The records
//! reveal a key service that was rolled back, and a lost one is recovered from them.

use std::fs;
use std::path::PathBuf;

use cloister_attest::{Measurement, Policy, Time};
use cloister_protocol::{
    AttestedKeyService, KeyServiceId, ServiceDescription, ServiceId, SignedDeployment,
};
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
    /// The deployment and the service's CA.
    pub service: ServiceDescription,
    /// The key service that it came from.
    pub(crate) key_service: SeenKeyService,
}

/// A key service, as it was when it was attested.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SeenKeyService {
    pub identity: KeyServiceId,
    pub measurement: Measurement,
    /// Its join policy.
    pub policy: Policy,
    /// When it was attested, by this machine's clock.
    pub attested: Time,
}

/// The format of a file in `trust.seen`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    version: u16,
    #[serde(with = "hex")]
    deployment: Vec<u8>,
    #[serde(with = "hex")]
    signature: Vec<u8>,
    #[serde(with = "hex")]
    authority: Vec<u8>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "hex")]
    earlier: Vec<u8>,
    key_service: SeenKeyService,
}

impl SeenDeployment {
    /// Records that `keys` has just described `service`.
    pub fn new(service: ServiceDescription, keys: &AttestedKeyService) -> Self {
        let (measurement, policy) = (keys.measurement().clone(), keys.join_policy().clone());
        let attested = std::time::SystemTime::now().into();
        Self {
            service,
            key_service: SeenKeyService {
                identity: keys.identity(),
                measurement,
                policy,
                attested,
            },
        }
    }

    /// Until when the record may stand in for a key service that cannot be reached.
    pub(crate) fn expiry(&self) -> Time {
        Time(self.key_service.attested.0.saturating_add(self.service.deployment.certificate_age))
    }
}

impl Trust {
    /// The folder of records, beside the trust file.
    pub fn seen_folder(&self) -> PathBuf {
        self.path.with_extension(if self.path.extension() == Some("seen".as_ref()) {
            "seen.seen"
        } else {
            "seen"
        })
    }

    /// Reads the record of `service`, if there is one, and checks the owner's signature.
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
        let Record { deployment: bytes, signature, authority, earlier, key_service, .. } =
            Record::deserialize(json).map_err(|_| damaged())?;
        let signed = SignedDeployment { bytes, signature };
        let deployment = signed.open_for(service).map_err(|_| damaged())?;
        Ok(Some(SeenDeployment {
            service: ServiceDescription { deployment, signed, authority, earlier },
            key_service,
        }))
    }

    /// The key service at which any of the file's services was last seen.
    pub fn last_key_service(&self) -> Option<KeyServiceId> {
        let key_services =
            self.services.iter().filter_map(|id| Some(self.seen(id).ok()??.key_service));
        key_services
            .max_by_key(|key_service| key_service.attested)
            .map(|key_service| key_service.identity)
    }

    /// Saves a record, unless a newer one is there already.
    pub fn remember(&self, new: &SeenDeployment) -> Result<(), Error> {
        let ServiceDescription { deployment, signed, authority, earlier } = new.service.clone();
        let (folder, path) = (self.seen_folder(), self.seen_path(&deployment.service));
        fs::create_dir_all(&folder).map_err(VaultError::io("create", &folder))?;
        let _lock = lock_folder_of(&path);
        let is_news = |old: &SeenDeployment| {
            // The time is refreshed only now and then, since each write waits for the disk.
            let is_due = new.expiry().0.abs_diff(old.expiry().0) > deployment.certificate_age / 16;
            let is_other = old.key_service.identity != new.key_service.identity
                || old.key_service.policy != new.key_service.policy;
            (old.service.deployment.version, false) < (deployment.version, is_due || is_other)
        };
        if !self.seen(&deployment.service)?.as_ref().is_none_or(is_news) {
            return Ok(());
        }
        let (SignedDeployment { bytes, signature }, key_service) =
            (signed, new.key_service.clone());
        let fields = Record {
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
