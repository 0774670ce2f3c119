//! What an owner does to a service. Each change reads the deployment, edits it, and signs it as the
//! next version.

mod certify;
mod change;
mod clients;
mod deploy;
mod migrate;

use std::path::Path;
use std::time::Duration;

use change::Manner;
use cloister_client::{Lookup, SeenDeployment, Trust};
use cloister_protocol::{
    AttestedKeyService, Callers, Deployment, Description, End, Error as KeysError, Identity, Owner,
    OwnerKey, ServiceId,
};

use crate::Error;

pub use clients::Invitation;
pub use deploy::{ModelFile, Offer};
pub use migrate::Successor;

pub struct OwnerClient {
    pub trust: Trust,
    owner: Owner,
    /// Takes what the owner should know, though nothing has failed.
    pub warn: Box<dyn Fn(String) + Send + Sync>,
    /// Lets a deployment go to a key service that has lost its state, or was rolled back.
    pub recovery: Option<Recovery>,
}

/// What was seen here may lack a later revocation, so a recovery restores only who is named.
#[derive(Default)]
pub struct Recovery {
    pub clients: Vec<String>,
}

/// Each stays as it is unless it is given.
#[derive(Default)]
pub struct Settings {
    pub public: Option<bool>,
    pub hosts: Option<Vec<String>>,
    pub certificate_age: Option<Duration>,
    pub backup_owner: Option<Option<OwnerKey>>,
}

impl OwnerClient {
    pub fn new(trust: Trust, identity: Option<&Path>) -> Result<Self, Error> {
        let owner = trust.owner(identity)?.ok_or_else(|| {
            let path = trust.identity_path();
            Error::input(format!(
                "there is no identity {}; run `cloister init`, or name it with --identity",
                path.display()
            ))
        })?;
        Ok(Self { trust, owner, warn: Box::new(drop), recovery: None })
    }

    /// An ID; or the name of the owner's own service, or else of one that the trust file pins.
    pub fn service(&self, text: &str) -> Result<ServiceId, Error> {
        let own = self.own(text)?;
        let pinned = self.trust.services.iter().filter(|id| id.name() == text);
        Ok(pinned.min_by_key(|id| **id != own).cloned().unwrap_or(own))
    }

    /// The owner's own, and those that the trust file pins. Ended ones are left out.
    pub async fn list(&self) -> Result<Vec<Description>, Error> {
        let mut listed = Vec::new();
        for id in self.known(&mut self.trust.attest(&self.trust.keys).await?).await? {
            let found = self.read(&id).await?;
            if found.is_none() {
                (self.warn)(KeysError::UnknownService(id).to_string());
            }
            listed.extend(found.filter(|found| found.deployment.end.is_none()));
        }
        Ok(listed)
    }

    pub async fn show(&self, id: &ServiceId) -> Result<Description, Error> {
        let found = self.read(id).await?.filter(|found| found.deployment.end.is_none());
        Ok(found.ok_or_else(|| KeysError::UnknownService(id.clone()))?)
    }

    pub async fn set(&self, id: &ServiceId, settings: &Settings) -> Result<Description, Error> {
        self.change(id, Manner::default(), |deployment| self.apply(settings, deployment)).await
    }

    /// Gives the service a new identity, so that all that the old one has certified is refused, and
    /// this owner a new token.
    pub async fn rotate(&self, id: &ServiceId) -> Result<Description, Error> {
        let edit = |next: &mut Deployment| {
            next.replace_token(&self.owner);
            Ok(())
        };
        self.change(id, Manner { identity: Identity::New, ..Manner::default() }, edit).await
    }

    pub async fn delete(&self, id: &ServiceId) -> Result<Description, Error> {
        let end = |deployment: &mut Deployment| {
            *deployment = deployment.clone().ended(End::Deleted);
            Ok(())
        };
        self.change(id, Manner::default(), end).await
    }

    fn own(&self, text: &str) -> Result<ServiceId, Error> {
        (if text.contains('@') { text.parse() } else { self.owner.service(text) })
            .map_err(Error::input)
    }

    async fn known(&self, keys: &mut AttestedKeyService) -> Result<Vec<ServiceId>, Error> {
        let mut ids = [keys.list(&self.owner).await?, self.trust.services.clone()].concat();
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    async fn read(&self, id: &ServiceId) -> Result<Option<Description>, Error> {
        let lookup = Lookup::last(&self.trust, id, self.trust.seen(id)?).await?;
        lookup.require_fresh()?;
        if let Some(found) = &lookup.found {
            let _ = self.trust.remember(&SeenDeployment::new(found.clone(), &lookup.keys));
        }
        Ok(lookup.found)
    }

    fn owns(&self, deployment: &Deployment) -> bool {
        deployment.owners().any(|key| key == self.owner.public_key())
    }

    fn apply(&self, settings: &Settings, deployment: &mut Deployment) -> Result<(), Error> {
        match (settings.public, &deployment.callers) {
            (Some(true), _) => deployment.callers = Callers::Anyone,
            (Some(false), Callers::Anyone) => deployment.callers = Callers::Tokens(Vec::new()),
            _ => {}
        }
        settings.hosts.as_ref().inspect(|hosts| deployment.names.clone_from(hosts));
        settings.certificate_age.inspect(|age| deployment.certificate_age = age.as_secs());
        let is_news = |key: &Option<_>| key.is_none() || *key != deployment.backup_owner();
        if let Some(key) = settings.backup_owner.filter(is_news) {
            deployment.set_backup_owner(&self.owner, key)?;
            key.inspect(|key| deployment.salt_token(*key));
            // The one who is dismissed may have had a token.
            if let Callers::Tokens(tokens) = &mut deployment.callers {
                tokens.clear();
            }
        }
        Ok(())
    }
}
