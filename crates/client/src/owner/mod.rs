//! What an owner does to a service. Each change reads the deployment, edits it, and signs it as the
//! next version.

mod certify;
mod clients;
mod deploy;
mod migrate;

use std::path::Path;
use std::time::{Duration, Instant};

pub use clients::Invitation;
use cloister_keys::https::jittered;
use cloister_keys::{
    Attested, Callers, Change, Deployment, Description, End, Error as KeysError, Fingerprint,
    Identity, Owner, OwnerKey, ServiceId,
};
use cloister_vault::{Digest, Key};
pub use deploy::Offer;
pub use migrate::Successor;

use crate::lookup::Lookup;
use crate::seen::Sighting;
use crate::{Error, Kind, Trust};

/// How long a change is tried while others come first, or while replicas fail.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Steward {
    pub trust: Trust,
    owner: Owner,
    /// Takes what the owner should know, though nothing has failed.
    pub warn: Box<dyn Fn(String) + Send + Sync>,
}

/// Each stays as it is unless it is given.
#[derive(Default)]
pub struct Settings {
    pub public: Option<bool>,
    pub hosts: Option<Vec<String>>,
    pub certificate_age: Option<Duration>,
    pub backup_owner: Option<Option<OwnerKey>>,
}

#[derive(Clone, Copy, Default)]
struct Manner<'a> {
    /// Only a change that says what the service is, with all its keys, can make one or bring one back.
    keys: Option<&'a [(Digest, Key)]>,
    identity: Identity,
    /// Goes on from the newest deployment that was seen, whatever the key service has.
    anew: bool,
}

impl Steward {
    pub fn new(trust: Trust, identity: Option<&Path>) -> Result<Self, Error> {
        let owner = trust.owner(identity)?.ok_or_else(|| {
            let path = trust.identity_path();
            Error::input(format!(
                "there is no identity {}; run `cloister init`, or name it with --identity",
                path.display()
            ))
        })?;
        Ok(Self { trust, owner, warn: Box::new(drop) })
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

    /// Gives the service a new identity, so that all that the old one has certified is refused.
    pub async fn rotate(&self, id: &ServiceId) -> Result<Description, Error> {
        self.change(id, Manner { identity: Identity::New, ..Manner::default() }, |_| Ok(())).await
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

    async fn known(&self, keys: &mut Attested) -> Result<Vec<ServiceId>, Error> {
        let mut ids = [keys.list(&self.owner).await?, self.trust.services.clone()].concat();
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    async fn read(&self, id: &ServiceId) -> Result<Option<Description>, Error> {
        let lookup = Lookup::last(&self.trust, id, self.trust.seen(id)?).await?;
        lookup.require_fresh()?;
        if let Some(found) = &lookup.found {
            let _ = self.trust.remember(&Sighting::new(found.clone(), &lookup.keys));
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
            // The one who is dismissed may have had a token.
            if let Callers::Tokens(tokens) = &mut deployment.callers {
                tokens.clear();
            }
        }
        Ok(())
    }

    /// `edit` runs again if another change came first, or if the outcome is unknown. It may then
    /// find its own work.
    async fn change(
        &self,
        id: &ServiceId,
        manner: Manner<'_>,
        mut edit: impl FnMut(&mut Deployment) -> Result<(), Error>,
    ) -> Result<Description, Error> {
        let (started, mut pause, mut sent) = (Instant::now(), Duration::from_millis(20), None);
        loop {
            match self.attempt(id, manner, &mut edit, &mut sent).await {
                Ok(sighting) => return self.note(sighting),
                Err(error) if error.kind != Kind::Network || sent.is_none() => return Err(error),
                Err(error) if started.elapsed() > PATIENCE => {
                    return Err(error.after("the change may or may not have been made"));
                }
                Err(_) => tokio::time::sleep(jittered(pause)).await,
            }
            pause = (2 * pause).min(Duration::from_secs(1));
        }
    }

    async fn attempt(
        &self,
        id: &ServiceId,
        manner: Manner<'_>,
        edit: &mut impl FnMut(&mut Deployment) -> Result<(), Error>,
        sent: &mut Option<Deployment>,
    ) -> Result<Sighting, Error> {
        let mut lookup = match manner.anew {
            true => Lookup::first(&self.trust, id, self.trust.seen(id)?).await?,
            false => Lookup::last(&self.trust, id, self.trust.seen(id)?).await?,
        };
        if !manner.anew {
            lookup.require_fresh()?;
        }
        // Another's rotation would look the same, so a rotation is made again.
        let is_done = |found: &mut Description| {
            Some(&found.deployment) == sent.as_ref() && manner.identity != Identity::New
        };
        if let Some(done) = lookup.found.take_if(is_done) {
            return Ok(Sighting::new(done, &lookup.keys));
        }
        let replaces = lookup.deployment().map(|found| found.version);
        if manner.keys.is_none() && lookup.deployment().is_none_or(|found| found.end.is_some()) {
            return Err(KeysError::UnknownService(id.clone()).into());
        }
        let known = lookup.found.iter().chain(lookup.seen.as_ref().map(|seen| &seen.service));
        let newest = known.map(|known| &known.deployment).max_by_key(|known| known.rank());
        let mut next =
            newest.cloned().unwrap_or_else(|| Deployment::new(id.clone(), &self.trust.policy));
        if !self.owns(&next) {
            return Err(Error::new(
                Kind::Attestation,
                format!("this identity is not an owner of {id}"),
            ));
        }
        (next.version, next.end) = (replaces.unwrap_or(0).max(lookup.floor) + 1, None);
        if newest.is_none() && lookup.floor > 0 {
            // Others may remember a backup owner of whom nothing is left here.
            next.set_backup_owner(&self.owner, None)?;
        }
        edit(&mut next)?;
        let token = Fingerprint::of(self.owner.token(id).as_bytes()).to_string();
        if let Callers::Tokens(tokens) = &mut next.callers
            && !tokens.contains(&token)
        {
            tokens.push(token);
        }
        if sent.is_none() && lookup.floor > 0 && (manner.anew || replaces.is_none()) {
            (self.warn)(restoring(newest, &next));
        }
        let identity = if manner.anew { Identity::New } else { manner.identity };
        let change = Change {
            deployment: sent.insert(next),
            replaces,
            keys: manner.keys.unwrap_or_default(),
            identity,
        };
        let deployed = lookup.keys.deploy(&self.owner, change).await?;
        Ok(Sighting::new(deployed, &lookup.keys))
    }

    fn note(&self, sighting: Sighting) -> Result<Description, Error> {
        let Deployment { service, version, .. } = &sighting.service.deployment;
        let pinned = self.trust.pin(&sighting.service.deployment);
        let is_callable = pinned.is_ok() || self.trust.services.contains(service);
        if let Err(error) = pinned.and(self.trust.remember(&sighting)) {
            let error = error.after(format!(
                "{service} is at version {version}, but that is not noted here, so a rollback would go unseen"
            ));
            if !is_callable {
                return Err(error);
            }
            (self.warn)(error.to_string());
        }
        Ok(sighting.service)
    }
}

fn restoring(base: Option<&Deployment>, next: &Deployment) -> String {
    let Some(base) = base else {
        return "no record of the earlier deployment is here, so its clients and its backup owner are gone".into();
    };
    let clients: Vec<&str> = next.clients.iter().map(|client| &client.name[..]).collect();
    format!(
        "going on from version {}, with clients {clients:?} and backup owner {}. A later change that was \
         made elsewhere, such as a revocation, is undone: make it again",
        base.version,
        next.backup_owner().map_or("none".into(), |key| key.to_string()),
    )
}
