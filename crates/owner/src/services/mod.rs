//! What an owner does to a service. Each change reads the deployment, edits it, and signs it as the
//! next version.

mod certify;
mod change;
mod clients;
mod deploy;
mod history;
mod migrate;
mod rollout;

use std::path::Path;
use std::time::Duration;

use change::ChangeOptions;
use cloister_client::{Lookup, SeenDeployment, Trust};
use cloister_protocol::{
    AttestedKeyService, Callers, Deployment, End, Error as KeysError, IdentityChange, Owner,
    OwnerKey, ServiceDescription, ServiceId,
};

use crate::Error;

pub use clients::Invitation;
pub use deploy::{DeployOptions, ModelFile};
pub use history::Version;
pub use migrate::Successor;
pub use rollout::DEFAULT_WAIT;

/// Manages an owner's services through the key service.
pub struct OwnerClient {
    /// The trust file, as it was when it was loaded.
    pub trust: Trust,
    pub(crate) owner: Owner,
    /// Receives warnings for the owner. By default they are discarded.
    pub warn: Box<dyn Fn(String) + Send + Sync>,
    /// Receives what a command is waiting for. By default that is discarded.
    pub progress: Box<dyn Fn(String) + Send + Sync>,
    /// How long a change waits for running servers that lack a file or an audit log. With `None`, it
    /// is made without asking them.
    pub wait: Option<Duration>,
    /// Lets a deployment go to a key service that has lost its state, or was rolled back.
    pub recovery: Option<Recovery>,
}

/// Permission to recover a service. The local record may lack a later revocation, so only the
/// clients that are named are restored.
#[derive(Default)]
pub struct Recovery {
    /// The clients to restore.
    pub clients: Vec<String>,
}

/// Changes to a service's settings. `None` leaves a setting as it is.
#[derive(Default)]
pub struct ServiceSettings {
    /// Whether anyone may call the service.
    pub public: Option<bool>,
    /// The host names and addresses in its servers' certificates, besides loopback.
    pub hosts: Option<Vec<String>>,
    /// How long a server's certificate is valid.
    pub certificate_age: Option<Duration>,
    /// The backup owner. `Some(None)` dismisses the present one.
    pub backup_owner: Option<Option<OwnerKey>>,
    /// Whether servers keep an audit log.
    pub audit: Option<bool>,
}

impl OwnerClient {
    /// Loads the owner's identity from `identity`, or else from beside the trust file.
    pub fn new(trust: Trust, identity: Option<&Path>) -> Result<Self, Error> {
        let owner = trust.owner(identity)?.ok_or_else(|| {
            let path = trust.identity_path();
            Error::input(format!(
                "there is no identity {}; run `cloister init`, or name it with --identity",
                path.display()
            ))
        })?;
        let (warn, progress) = (Box::new(drop), Box::new(drop));
        Ok(Self { trust, owner, warn, progress, wait: Some(DEFAULT_WAIT), recovery: None })
    }

    /// Resolves an ID or a name. A name means the pinned service of that name, preferably the
    /// owner's own, or else a new service of this owner.
    pub fn service(&self, text: &str) -> Result<ServiceId, Error> {
        let own = self.own(text)?;
        let pinned = self.trust.services.iter().filter(|id| id.name() == text);
        Ok(pinned.min_by_key(|id| **id != own).cloned().unwrap_or(own))
    }

    /// Lists the owner's services and those that the trust file pins, except deleted ones.
    pub async fn list(&self) -> Result<Vec<ServiceDescription>, Error> {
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

    /// Fetches a service's current deployment.
    pub async fn show(&self, id: &ServiceId) -> Result<ServiceDescription, Error> {
        let found = self.read(id).await?.filter(|found| found.deployment.end.is_none());
        Ok(found.ok_or_else(|| KeysError::UnknownService(id.clone()))?)
    }

    /// Changes a service's settings and keeps its models.
    pub async fn set(
        &self,
        id: &ServiceId,
        settings: &ServiceSettings,
    ) -> Result<ServiceDescription, Error> {
        self.change(id, ChangeOptions::default(), |deployment| self.apply(settings, deployment))
            .await
    }

    /// Replaces the service's CA, which invalidates all its certificates, and this owner's token.
    pub async fn rotate(&self, id: &ServiceId) -> Result<ServiceDescription, Error> {
        let edit = |next: &mut Deployment| {
            next.replace_token(&self.owner);
            Ok(())
        };
        self.change(
            id,
            ChangeOptions { identity: IdentityChange::New, ..ChangeOptions::default() },
            edit,
        )
        .await
    }

    /// Deletes a service's keys from the key service.
    pub async fn delete(&self, id: &ServiceId) -> Result<ServiceDescription, Error> {
        let end = |deployment: &mut Deployment| {
            *deployment = deployment.clone().ended(End::Deleted);
            Ok(())
        };
        self.change(id, ChangeOptions::default(), end).await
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

    async fn read(&self, id: &ServiceId) -> Result<Option<ServiceDescription>, Error> {
        let lookup = Lookup::following_moves(&self.trust, id, self.trust.seen(id)?).await?;
        lookup.require_fresh()?;
        if let Some(found) = &lookup.found {
            let _ = self.trust.remember(&SeenDeployment::new(found.clone(), &lookup.keys));
        }
        Ok(lookup.found)
    }

    pub(crate) fn owns(&self, deployment: &Deployment) -> bool {
        deployment.owners().any(|key| key == self.owner.public_key())
    }

    fn apply(&self, settings: &ServiceSettings, deployment: &mut Deployment) -> Result<(), Error> {
        match (settings.public, &deployment.callers) {
            (Some(true), _) => deployment.callers = Callers::Anyone,
            (Some(false), Callers::Anyone) => {
                (self.warn)(format!(
                    "{} was public, and becomes private; to keep it public, deploy with --public",
                    deployment.service.name()
                ));
                deployment.callers = Callers::Tokens(Vec::new());
            }
            _ => {}
        }
        settings.hosts.as_ref().inspect(|hosts| deployment.names.clone_from(hosts));
        settings.certificate_age.inspect(|age| deployment.certificate_age = age.as_secs());
        deployment.audit = settings.audit.unwrap_or(deployment.audit);
        let is_news = |key: &Option<_>| key.is_none() || *key != deployment.backup_owner();
        if let Some(key) = settings.backup_owner.filter(is_news) {
            deployment.set_backup_owner(&self.owner, key)?;
            key.inspect(|key| deployment.salt_token(*key));
            // A dismissed backup owner may have had a token.
            if let Callers::Tokens(tokens) = &mut deployment.callers {
                tokens.clear();
            }
        }
        Ok(())
    }
}
