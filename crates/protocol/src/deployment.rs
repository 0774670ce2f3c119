//! An owner's signed statement of what a service is. It is public, and holds no secret.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use cloister_attest::{Measurement, Policy};
use cloister_net::{Endpoint, check_host};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::identity::check_name;
use crate::messages::{decode, encode};
use crate::{Callers, Error, InvitedClient, Owner, OwnerKey, ServiceId};

/// The labels carry the format's version.
const LABEL: &str = "cloister/deployment/v1";
const BACKUP_LABEL: &str = "cloister/backup-owner/v1";
const MAX_ENTRIES: usize = 256;
const MAX_CLIENTS: usize = 2000;
/// Low enough that any JSON reader gets a version exactly, and that incrementing one never
/// overflows.
const MAX_VERSION: u64 = 1 << 53;
/// The highest version that a backup owner may sign. It leaves the first owner higher ones, with
/// which to dismiss the backup owner.
const MAX_BACKUP_VERSION: u64 = MAX_VERSION / 2;
const CERTIFICATE_AGES: RangeInclusive<u64> = 3..=366 * DAY;
const DAY: u64 = 24 * 60 * 60;

/// One version of a service: its models, the code that may serve them, and who may call. Unknown
/// fields are refused, since one could be a restriction that this release would not enforce.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    /// The service's ID, which holds the owner's public key.
    pub service: ServiceId,
    /// A number that rises with each change to the service.
    pub version: u64,
    /// The models. Versions of the same name are listed from the newest to the oldest.
    pub models: Vec<DeployedModel>,
    /// The code that may get the keys.
    pub servers: Policy,
    /// The code that servers may get the keys from.
    pub key_services: Policy,
    /// Host names and addresses for the certificate, besides loopback.
    pub names: Vec<String>,
    /// Whether the service is public or private.
    pub callers: Callers,
    /// The invited clients of a private service.
    pub clients: Vec<InvitedClient>,
    /// The lifetime of a server's certificate in seconds, and so how long a server can go on
    /// without the key service.
    pub certificate_age: u64,
    /// The owner's latest appointment or dismissal of a backup owner.
    pub backup: Option<Backup>,
    /// Set once the service is deleted or moved.
    pub end: Option<End>,
    /// For a job, which has no models: the digest of the policy whose instances get certificates.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub job: Option<[u8; 32]>,
    /// Code that an owner has removed or left out, the latest first. It may serve only if it is
    /// explicitly named again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<Measurement>,
    /// For each owner whose token was replaced: the salt that the current token is derived with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub token_salts: BTreeMap<OwnerKey, ByteArray<16>>,
    /// Whether a server must store a record of each call before it answers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub audit: bool,
}

/// One version of a model in a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeployedModel {
    /// The name by which clients call it.
    pub name: String,
    /// The model's version, counted separately for each name.
    pub version: u64,
    /// The SHA-256 of the sealed file's header and index.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
}

/// The owner's signed statement of who else may sign deployments. Each deployment carries it, so
/// that the service's ID is still enough to verify one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    /// The backup owner's key. `None` dismisses an earlier backup owner.
    key: Option<OwnerKey>,
    /// The version of the deployment at which the owner signed this.
    since: u64,
    #[serde(with = "serde_bytes")]
    signature: Vec<u8>,
}

/// Why a key service no longer serves a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// The owner deleted it.
    Deleted,
    /// The owner moved it to the key service at this address.
    Moved(Endpoint),
}

/// A deployment with an owner's signature. The signature covers these exact bytes, so no encoding
/// has to be canonical.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignedDeployment {
    /// The [`Deployment`], in CBOR.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// The Ed25519 signature of the owner or the backup owner.
    #[serde(with = "serde_bytes")]
    pub signature: Vec<u8>,
}

impl Backup {
    fn parts(&self, service: &ServiceId) -> [String; 3] {
        let key = self.key.map(|key| key.to_string()).unwrap_or_default();
        [service.to_string(), key, self.since.to_string()]
    }
}

impl Deployment {
    /// Makes version 1 of a private service that has no model yet.
    pub fn new(service: ServiceId, policy: &Policy) -> Self {
        Self {
            service,
            version: 1,
            models: Vec::new(),
            servers: policy.clone(),
            key_services: policy.clone(),
            names: Vec::new(),
            callers: Callers::Tokens(Vec::new()),
            clients: Vec::new(),
            certificate_age: DAY,
            backup: None,
            end: None,
            job: None,
            excluded: Vec::new(),
            token_salts: BTreeMap::new(),
            audit: false,
        }
    }

    /// Strips the deployment down to the record that remains once the service is deleted or moved.
    pub fn ended(self, end: End) -> Self {
        let Self { service, version, key_services, backup, excluded, token_salts, .. } = self;
        let rest = Self { version, backup, ..Self::new(service, &key_services) };
        match end {
            // The service can be deployed again, and excluded code and revoked tokens must not come
            // back then.
            End::Deleted => Self { end: Some(end), excluded, token_salts, ..rest },
            End::Moved(_) => Self { end: Some(end), ..rest },
        }
    }

    /// Makes `servers` the code that may get the keys. Any of `candidates` or of the earlier code
    /// that it omits is recorded as excluded.
    pub fn set_servers(&mut self, servers: Policy, candidates: &[Measurement]) {
        let before = std::mem::replace(&mut self.servers, servers).measurements;
        let earlier = std::mem::take(&mut self.excluded);
        for code in before.iter().chain(candidates).chain(&earlier) {
            if !self.servers.measurements.contains(code) && !self.excluded.contains(code) {
                self.excluded.push(code.clone());
            }
        }
        self.excluded.truncate(MAX_ENTRIES);
    }

    /// The names of the models, without duplicates.
    pub fn model_names(&self) -> Vec<String> {
        let is_newest = |(position, model): &(usize, &DeployedModel)| {
            self.models[..*position].iter().all(|other| other.name != model.name)
        };
        self.models
            .iter()
            .enumerate()
            .filter(is_newest)
            .map(|(_, model)| model.name.clone())
            .collect()
    }

    /// The key of the current backup owner, if there is one.
    pub fn backup_owner(&self) -> Option<OwnerKey> {
        self.backup.as_ref()?.key
    }

    /// Appoints `key` as the backup owner, or with `None` dismisses the current one. Only the first
    /// owner may do this.
    pub fn set_backup_owner(&mut self, owner: &Owner, key: Option<OwnerKey>) -> Result<(), Error> {
        if owner.public_key() != self.service.owner() {
            return Err(Error::Untrusted(
                "only the first owner can change the backup owner".into(),
            ));
        }
        let mut backup = Backup { key, since: self.version, signature: Vec::new() };
        let parts = backup.parts(&self.service);
        backup.signature = owner.sign(BACKUP_LABEL, &parts.each_ref().map(String::as_bytes));
        self.backup = Some(backup);
        Ok(())
    }

    /// The keys that may sign deployments: the first owner's, and the backup owner's if there is
    /// one.
    pub fn owners(&self) -> impl Iterator<Item = OwnerKey> {
        [self.service.owner()].into_iter().chain(self.backup_owner())
    }

    /// A sort key for deployments. The appointment comes first, because a dismissed backup owner
    /// can sign any version but not a later appointment.
    pub fn rank(&self) -> (Option<u64>, u64) {
        (self.backup.as_ref().map(|backup| backup.since), self.version)
    }

    /// Detects a rollback: fails unless this is `earlier` itself or could have come after it.
    pub fn check_follows(&self, earlier: &Self) -> Result<(), String> {
        let (version, seen) = (self.version, earlier.version);
        if version < seen {
            Err(format!("version {version} is older than {seen}"))
        } else if version == seen && self != earlier {
            Err(format!("this version {version} is not the one that was seen before"))
        } else if self.rank() < earlier.rank() {
            Err(format!("version {version} has a backup owner from before version {seen}"))
        } else {
            Ok(())
        }
    }

    /// Whether its backup owner had already been replaced at its version, as `later` shows. Only
    /// that former owner would have signed it.
    pub fn is_overruled_by(&self, later: &Self) -> bool {
        later.rank().0.is_some_and(|since| self.version >= since && self.rank().0 < Some(since))
    }

    /// Whether it has the sealed file with this digest.
    pub fn has_file(&self, digest: &[u8; 32]) -> bool {
        self.models.iter().any(|model| model.digest == *digest)
    }

    /// Validates the deployment, and signs it as `owner`.
    pub fn sign(&self, owner: &Owner) -> Result<SignedDeployment, Error> {
        self.validate().map_err(Error::Invalid)?;
        let bytes = encode(self).to_vec();
        Ok(SignedDeployment { signature: owner.sign(LABEL, &[&bytes]), bytes })
    }

    fn validate(&self) -> Result<(), String> {
        let is_bare = self.end.is_some() || self.job.is_some();
        let models = self.models.len() + usize::from(is_bare);
        let lists = [models, self.servers.accepted().count(), self.names.len() + 1];
        if !lists.iter().all(|len| (1..=MAX_ENTRIES).contains(len))
            || self.clients.len() > MAX_CLIENTS
        {
            return Err(format!(
                "a service needs 1 to {MAX_ENTRIES} models and measurements, under {MAX_ENTRIES} \
                 host names and at most {MAX_CLIENTS} clients"
            ));
        }
        if self.version > MAX_VERSION || (is_bare && !self.models.is_empty()) {
            return Err("the deployment is malformed".into());
        }
        if self.audit && self.job.is_some() {
            return Err("only a service with models has an audit log; leave out --audit".into());
        }
        if !CERTIFICATE_AGES.contains(&self.certificate_age) {
            return Err("a certificate's age must be between 3 seconds and 366 days".into());
        }
        for (position, DeployedModel { name, version, .. }) in self.models.iter().enumerate() {
            if !(1..=255).contains(&name.len()) || name.contains(char::is_control) {
                return Err(format!("{name:?} cannot name a model; deploy it as NAME=FILE"));
            }
            if self.models[..position]
                .iter()
                .any(|earlier| earlier.name == *name && earlier.version <= *version)
            {
                return Err(format!("two models are called {name:?}; deploy one as NAME=FILE"));
            }
        }
        self.clients.iter().try_for_each(|client| check_name(&client.name, "client").map(drop))?;
        self.names.iter().try_for_each(|name| check_host(name))
    }
}

impl SignedDeployment {
    /// Returns the deployment, if the owner that it names or that owner's backup has signed it.
    pub fn open(&self) -> Result<Deployment, Error> {
        Ok(self.open_with_signer()?.0)
    }

    /// Like [`Self::open`], and also returns which of the owners has signed it.
    pub fn open_with_signer(&self) -> Result<(Deployment, OwnerKey), Error> {
        let deployment: Deployment = decode(&self.bytes)?;
        let is_appointed = deployment.backup.iter().all(|backup| {
            let parts = backup.parts(&deployment.service);
            let parts = parts.each_ref().map(String::as_bytes);
            deployment.service.owner().signed(BACKUP_LABEL, &parts, &backup.signature)
        });
        let signed = |owner: &OwnerKey| owner.signed(LABEL, &[&self.bytes], &self.signature);
        let Some(signer) = deployment.owners().find(signed).filter(|_| is_appointed) else {
            return Err(Error::Untrusted("the deployment is not signed by its owner".into()));
        };
        if deployment.version > MAX_BACKUP_VERSION && signer != deployment.service.owner() {
            return Err(Error::Untrusted("only the first owner can sign so high a version".into()));
        }
        deployment.validate().map_err(Error::Invalid)?;
        Ok((deployment, signer))
    }

    /// Like [`Self::open`], and also checks that the deployment is of `service`.
    pub fn open_for(&self, service: &ServiceId) -> Result<Deployment, Error> {
        match self.open()? {
            deployment if deployment.service == *service => Ok(deployment),
            other => Err(Error::Untrusted(format!(
                "the key service answered with service {}, not {service}",
                other.service
            ))),
        }
    }
}
