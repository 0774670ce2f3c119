//! One change to a service: read the deployment, edit it, sign it as the next version, and note it.

use std::time::{Duration, Instant};

use cloister_attest::{Floor, ImageRole, Policy};
use cloister_client::{Kind, Lookup, SeenDeployment, Trust};
use cloister_net::jittered;
use cloister_protocol::{
    AttestedKeyService, Callers, Change, Deployment, Description, Error as KeysError, Identity,
    KeyServiceId, ServiceId,
};
use cloister_vault::{Digest, FileKey};

use super::{OwnerClient, Recovery};
use crate::Error;

/// How long a change is tried while others come first, or while replicas fail.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Default)]
pub(super) struct Manner<'a> {
    /// Only a change that says what the service is, with all its keys, can make one or bring one back.
    pub keys: Option<&'a [(Digest, FileKey)]>,
    pub identity: Identity,
    /// Goes on from the newest deployment that was seen, whatever the key service has.
    pub anew: bool,
}

/// What the trust file notes of the key service: its identity, and the floor.
type Pin = (KeyServiceId, Floor);

impl OwnerClient {
    /// `edit` runs again if another change came first, or if the outcome is unknown. It may then
    /// find its own work.
    pub(super) async fn change(
        &self,
        id: &ServiceId,
        manner: Manner<'_>,
        mut edit: impl FnMut(&mut Deployment) -> Result<(), Error>,
    ) -> Result<Description, Error> {
        let (started, mut pause, mut sent) = (Instant::now(), Duration::from_millis(20), None);
        loop {
            match self.attempt(id, manner, &mut edit, &mut sent).await {
                Ok((sighting, pin)) => return self.note(sighting, pin),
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
    ) -> Result<(SeenDeployment, Pin), Error> {
        let (mut lookup, is_recovery) = self.look_up(id, manner).await?;
        // A revocation must not wait for this, and makes no secret.
        if manner.keys.is_some() || manner.identity == Identity::New {
            lookup.keys = self.trust.with_current_floor(lookup.keys).await?;
        }
        let floor =
            (lookup.entry == lookup.keys.identity()).then(|| lookup.keys.join_policy().floor());
        let pin = (lookup.entry, floor.unwrap_or_default());
        // Another's rotation would look the same, so a rotation is made again.
        let is_done = |found: &mut Description| {
            Some(&found.deployment) == sent.as_ref() && manner.identity != Identity::New
        };
        if let Some(done) = lookup.found.take_if(is_done) {
            return Ok((SeenDeployment::new(done, &lookup.keys), pin));
        }
        let replaces = lookup.deployment().map(|found| found.version);
        if manner.keys.is_none() && lookup.deployment().is_none_or(|found| found.end.is_some()) {
            return Err(KeysError::UnknownService(id.clone()).into());
        }
        let first = || Deployment::new(id.clone(), &Policy::default());
        let mut next = lookup.newest().cloned().unwrap_or_else(first);
        if !self.owns(&next) {
            return Err(Error::new(
                Kind::Attestation,
                format!("this identity is not an owner of {id}"),
            ));
        }
        (next.version, next.end) = (replaces.unwrap_or(0).max(lookup.floor) + 1, None);
        if is_recovery {
            self.keep_only_named(&mut next)?;
        }
        let is_restored = is_recovery || manner.anew;
        if is_restored {
            // A token may have been replaced since.
            next.callers = Callers::Tokens(Vec::new());
            Vec::from_iter(next.owners()).into_iter().for_each(|owner| next.salt_token(owner));
        }
        edit(&mut next)?;
        if manner.keys.is_some() {
            self.bind(&mut next, &lookup.keys);
        }
        next.admit_owner(&self.owner);
        if sent.is_none() && is_restored && lookup.floor > 0 {
            (self.warn)(restoring(lookup.newest(), &next, is_recovery));
        }
        let change = Change {
            deployment: sent.insert(next),
            replaces,
            keys: manner.keys.unwrap_or_default(),
            identity: if is_restored { Identity::New } else { manner.identity },
        };
        let deployed = lookup.keys.deploy(&self.owner, change).await?;
        Ok((SeenDeployment::new(deployed, &lookup.keys), pin))
    }

    /// Refuses a key service that is not the one from before, or has less than was seen, unless the
    /// owner overrules that. Also tells whether the change is then a recovery.
    async fn look_up(&self, id: &ServiceId, manner: Manner<'_>) -> Result<(Lookup, bool), Error> {
        let may_recover = self.recovery.is_some() && manner.keys.is_some();
        let (pinned, seen) = (self.trust.key_service, self.trust.seen(id)?);
        let trust = Trust { key_service: pinned.filter(|_| !may_recover), ..self.trust.clone() };
        if may_recover {
            trust.attest_first().await?;
        }
        let lookup = match manner.anew {
            true => Lookup::first(&trust, id, seen).await?,
            false => Lookup::last(&trust, id, seen).await?,
        };
        if may_recover {
            let is_other = pinned.is_some_and(|pinned| pinned != lookup.entry);
            let is_recovery = is_other || lookup.found.is_none() || lookup.require_fresh().is_err();
            return Ok((lookup, is_recovery));
        }
        if manner.anew {
            lookup.require_identity()?;
            let is_recovery = lookup.is_lost() && lookup.is_elsewhere();
            return Ok((lookup, is_recovery));
        }
        lookup.require_fresh()?;
        if lookup.is_lost() && manner.keys.is_some() {
            return Err(Error::new(
                Kind::Attestation,
                format!(
                    "{id} was at version {}, but this key service does not have it; if its state \
                     was lost, deploy again with --recover",
                    lookup.floor
                ),
            ));
        }
        Ok((lookup, false))
    }

    fn keep_only_named(&self, next: &mut Deployment) -> Result<(), Error> {
        let named = self.recovery.as_ref().map_or(&[][..], |Recovery { clients }| clients);
        let known = client_names(next);
        if let Some(unknown) = named.iter().find(|name| !known.contains(&&name[..])) {
            return Err(Error::input(format!(
                "client {unknown:?} cannot be restored, since the last deployment that was seen \
                 here has only {known:?}; invite it afterwards"
            )));
        }
        next.clients.retain(|client| named.contains(&client.name));
        // Also where none is known: others may remember one. A backup owner cannot do this.
        if self.owner.public_key() == next.service.owner() {
            next.set_backup_owner(&self.owner, None)?;
        }
        Ok(())
    }

    /// Holds the service to this key service's code, and its enclaves to the present floor.
    pub(super) fn bind(&self, next: &mut Deployment, keys: &AttestedKeyService) {
        let (joining, trusted) = (keys.join_policy(), self.trust.policy_for(ImageRole::Keys));
        next.key_services = Policy { measurements: joining.measurements.clone(), ..trusted };
        next.servers = next.servers.raised_to(keys.floor_for(&next.servers));
    }

    pub(super) fn note(&self, sighting: SeenDeployment, pin: Pin) -> Result<Description, Error> {
        let Deployment { service, version, .. } = &sighting.service.deployment;
        let pinned = self.trust.pin(&sighting.service.deployment, pin);
        let is_callable = pinned.is_ok() || self.trust.services.contains(service);
        if let Err(error) = pinned.and(self.trust.remember(&sighting)) {
            let error = error.after(format!(
                "{service} is at version {version}, but that is not noted here, so a rollback would go unseen"
            ));
            if !is_callable {
                return Err(error.into());
            }
            (self.warn)(error.to_string());
        }
        Ok(sighting.service)
    }
}

fn client_names(deployment: &Deployment) -> Vec<&str> {
    deployment.clients.iter().map(|client| &client.name[..]).collect()
}

fn restoring(base: Option<&Deployment>, next: &Deployment, is_recovery: bool) -> String {
    let Some(base) = base else {
        return "no record of the earlier deployment is here, so its clients and its backup owner are gone".into();
    };
    let (kept, mut left_out) = (client_names(next), client_names(base));
    left_out.retain(|name| !kept.contains(name));
    let rest = match is_recovery {
        true => format!(
            "Not restored: {left_out:?}. Invite those again who should call, and give the others \
             the `key_service` of the trust file"
        ),
        false => "A later change that was made elsewhere is undone: make it again".into(),
    };
    format!(
        "going on from version {}, with clients {kept:?} and backup owner {}. {rest}",
        base.version,
        next.backup_owner().map_or("none".into(), |key| key.to_string()),
    )
}
