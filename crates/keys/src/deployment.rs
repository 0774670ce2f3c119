//! An owner's signed statement of what a service is. It is public, and holds no secret.

use cloister_attest::Policy;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::protocol::{decode, encode};
use crate::{Error, Owner, ServiceId};

/// The label carries the format's version.
const LABEL: &str = "cloister/deployment/v1";
const MAX_ENTRIES: usize = 256;

/// Unknown fields are refused: one could be a restriction that this release would not enforce.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    pub service: ServiceId,
    /// Each deployment's is higher than the one before.
    pub version: u64,
    pub models: Vec<DeployedModel>,
    /// The code that may get the keys.
    pub servers: Policy,
    /// The code that servers may get them from.
    pub key_services: Policy,
    /// Host names and addresses for the certificate, besides loopback.
    pub names: Vec<String>,
    pub callers: Callers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeployedModel {
    pub name: String,
    pub version: u64,
    /// Of the sealed file's header and index.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Callers {
    Anyone,
    /// The SHA-256 digests of their bearer tokens, in hex.
    Tokens(Vec<String>),
}

/// The signature covers these very bytes, so no encoding has to be canonical.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Signed {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    #[serde(with = "serde_bytes")]
    signature: Vec<u8>,
}

impl Callers {
    pub fn only(token: &str) -> Self {
        Self::Tokens(vec![token_digest(token)])
    }

    /// Digests are compared, so the time that it takes tells nothing about a token.
    pub fn admit(&self, token: Option<&str>) -> bool {
        match self {
            Self::Anyone => true,
            Self::Tokens(digests) => token.is_some_and(|t| digests.contains(&token_digest(t))),
        }
    }
}

fn token_digest(token: &str) -> String {
    hex::encode(digest(&SHA256, token.as_bytes()))
}

impl Deployment {
    pub(crate) fn sign(&self, owner: &Owner) -> Result<Signed, Error> {
        self.validate().map_err(Error::Invalid)?;
        let bytes = encode(self).to_vec();
        Ok(Signed { signature: owner.sign(LABEL, &[&bytes]), bytes })
    }

    fn validate(&self) -> Result<(), String> {
        let lists = [self.models.len(), self.servers.measurements.len(), self.names.len() + 1];
        if !lists.iter().all(|len| (1..=MAX_ENTRIES).contains(len)) {
            return Err(format!(
                "a service needs 1 to {MAX_ENTRIES} models and measurements, and under \
                 {MAX_ENTRIES} host names"
            ));
        }
        for (position, DeployedModel { name, .. }) in self.models.iter().enumerate() {
            if !(1..=255).contains(&name.len()) || name.contains(char::is_control) {
                return Err(format!("{name:?} cannot name a model; rename its file"));
            }
            if self.models[..position].iter().any(|earlier| earlier.name == *name) {
                return Err(format!("two models are called {name:?}; rename one of the files"));
            }
        }
        self.names.iter().try_for_each(|name| crate::https::check_host(name))
    }
}

impl Signed {
    /// The deployment, if the owner that it names has signed it.
    pub fn open(&self) -> Result<Deployment, Error> {
        let deployment: Deployment = decode(&self.bytes)?;
        if !deployment.service.owner_signed(LABEL, &[&self.bytes], &self.signature) {
            return Err(Error::Untrusted("the deployment is not signed by its owner".into()));
        }
        deployment.validate().map_err(Error::Invalid)?;
        Ok(deployment)
    }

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
