//! Makes one change to a service: reads the deployment, edits it, signs it as the next version, and
//! records it locally.

use std::time::{Duration, Instant, SystemTime};

use cloister_attest::{Floor, ImageRole, Policy};
use cloister_client::{ErrorKind, Lookup, SeenDeployment, Trust};
use cloister_net::jittered;
use cloister_protocol::reports::PastChange;
use cloister_protocol::{
    AttestedKeyService, Callers, Change, Deployment, Error as KeysError, IdentityChange,
    KeyServiceId, ServiceDescription, ServiceId,
};
use cloister_vault::{Digest, FileKey};

use super::{OwnerClient, Recovery};
use crate::Error;

/// How long a change is retried after conflicts with other changes, or after replicas fail.
const RETRY_PERIOD: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Default)]
pub(super) struct ChangeOptions<'a> {
    /// The keys of all the service's files. Only a change that has them can create or restore a
    /// service.
    pub keys: Option<&'a [(Digest, FileKey)]>,
    /// Whether the service gets a new CA.
    pub identity: IdentityChange,
    /// Whether to continue from the newest deployment seen here, whatever the key service has.
    pub anew: bool,
    /// Whether the key service deletes the keys of earlier files.
    pub forget: bool,
}

/// What the trust file records of the key service: its identity and its floor.
type Pin = (KeyServiceId, Floor);

impl OwnerClient {
    /// Applies `edit` and deploys the result. `edit` runs again if another change came first or the
    /// outcome is unknown, so it must accept a deployment that it has already edited.
    pub(super) async fn change(
        &self,
        id: &ServiceId,
        options: ChangeOptions<'_>,
        mut edit: impl FnMut(&mut Deployment) -> Result<(), Error>,
    ) -> Result<ServiceDescription, Error> {
        let (mut failed, mut pause, mut sent) = (None, Duration::from_millis(20), None);
        loop {
            match self.attempt(id, options, &mut edit, &mut sent).await {
                Ok((record, pin)) => return self.note(record, pin),
                Err(error) if error.kind() != ErrorKind::Network || sent.is_none() => {
                    return Err(error);
                }
                Err(error) if failed.get_or_insert_with(Instant::now).elapsed() > RETRY_PERIOD => {
                    return Err(error.context("the change may or may not have been made"));
                }
                Err(_) => tokio::time::sleep(jittered(pause)).await,
            }
            pause = (2 * pause).min(Duration::from_secs(1));
        }
    }

    async fn attempt(
        &self,
        id: &ServiceId,
        options: ChangeOptions<'_>,
        edit: &mut impl FnMut(&mut Deployment) -> Result<(), Error>,
        sent: &mut Option<Deployment>,
    ) -> Result<(SeenDeployment, Pin), Error> {
        let (mut lookup, is_recovery) = self.look_up(id, options).await?;
        // Raise the floor before any new secret is stored. A revocation must not wait for that.
        if options.keys.is_some() || options.identity == IdentityChange::New {
            lookup.keys = self.trust.with_current_floor(lookup.keys).await?;
        }
        let floor =
            (lookup.entry == lookup.keys.identity()).then(|| lookup.keys.join_policy().floor());
        let pin = (lookup.entry, floor.unwrap_or_default());
        // Someone else's rotation would look the same as ours, so a rotation is always repeated.
        let is_done = |found: &mut ServiceDescription| {
            Some(&found.deployment) == sent.as_ref() && options.identity != IdentityChange::New
        };
        if let Some(done) = lookup.found.take_if(is_done) {
            return Ok((SeenDeployment::new(done, &lookup.keys), pin));
        }
        let replaces = lookup.deployment().map(|found| found.version);
        if options.keys.is_none() && lookup.deployment().is_none_or(|found| found.end.is_some()) {
            return Err(KeysError::UnknownService(id.clone()).into());
        }
        let first = || Deployment::new(id.clone(), &Policy::default());
        let mut next = lookup.newest().cloned().unwrap_or_else(first);
        if !self.owns(&next) {
            return Err(Error::new(
                ErrorKind::Attestation,
                format!("this identity is not an owner of {id}"),
            ));
        }
        (next.version, next.end) = (replaces.unwrap_or(0).max(lookup.min_version) + 1, None);
        if is_recovery {
            self.keep_only_named(&mut next)?;
        }
        let is_restored = is_recovery || options.anew;
        if is_restored {
            // A token may have been replaced since.
            next.callers = Callers::Tokens(Vec::new());
            Vec::from_iter(next.owners()).into_iter().for_each(|owner| next.salt_token(owner));
        }
        edit(&mut next)?;
        if options.keys.is_some() {
            self.bind(&mut next, &lookup.keys);
        }
        next.admit_owner(&self.owner);
        if sent.is_none() && is_restored && lookup.min_version > 0 {
            (self.warn)(restoring(lookup.newest(), &next, is_recovery));
        }
        let (next, keys) = (&*sent.insert(next), options.keys.unwrap_or_default());
        if let Some(current) = lookup.found.as_ref().filter(|_| !is_restored) {
            self.wait_for_servers(&mut lookup.keys, (&current.deployment, next), keys).await?;
        }
        let change = Change {
            deployment: next,
            replaces,
            keys,
            forget: options.forget,
            identity: if is_restored { IdentityChange::New } else { options.identity },
        };
        let deployed = lookup.keys.deploy(&self.owner, change).await?;
        Ok((SeenDeployment::new(deployed, &lookup.keys), pin))
    }

    /// Refuses a key service that has changed or was rolled back, unless the owner overrides that.
    /// Also returns whether the change is a recovery.
    async fn look_up(
        &self,
        id: &ServiceId,
        options: ChangeOptions<'_>,
    ) -> Result<(Lookup, bool), Error> {
        let may_recover = self.recovery.is_some() && options.keys.is_some();
        let (pinned, seen) = (self.trust.key_service, self.trust.seen(id)?);
        let trust = Trust { key_service: pinned.filter(|_| !may_recover), ..self.trust.clone() };
        if may_recover {
            trust.attest_first().await?;
        }
        let lookup = match options.anew {
            true => Lookup::direct(&trust, id, seen).await?,
            false => Lookup::following_moves(&trust, id, seen).await?,
        };
        if may_recover {
            let is_other = pinned.is_some_and(|pinned| pinned != lookup.entry);
            let is_recovery = is_other || lookup.found.is_none() || lookup.require_fresh().is_err();
            return Ok((lookup, is_recovery));
        }
        if options.anew {
            lookup.require_identity()?;
            let is_recovery = lookup.is_lost() && lookup.is_elsewhere();
            return Ok((lookup, is_recovery));
        }
        lookup.require_fresh()?;
        if lookup.is_lost() && options.keys.is_some() {
            return Err(Error::new(
                ErrorKind::Attestation,
                format!(
                    "{id} was at version {}, but this key service does not have it; if its state \
                     was lost, deploy again with --recover",
                    lookup.min_version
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
        // Dismiss the backup owner even if none is known here, since others may remember one.
        // Only the first owner can do this.
        if self.owner.public_key() == next.service.owner() {
            next.set_backup_owner(&self.owner, None)?;
        }
        Ok(())
    }

    /// Restricts the service to this key service's code, and its enclaves to the current floor.
    pub(super) fn bind(&self, next: &mut Deployment, keys: &AttestedKeyService) {
        let (joining, trusted) = (keys.join_policy(), self.trust.policy_for(ImageRole::Keys));
        next.key_services = Policy { measurements: joining.measurements.clone(), ..trusted };
        next.servers = next.servers.raised_to(keys.floor_for(&next.servers));
    }

    /// Records a deployment in the trust file and in `trust.seen`.
    pub(super) fn note(
        &self,
        record: SeenDeployment,
        pin: Pin,
    ) -> Result<ServiceDescription, Error> {
        let Deployment { service, version, .. } = &record.service.deployment;
        let (deployment, time) = (record.service.signed.clone(), Some(SystemTime::now().into()));
        self.save_changes(service, &[PastChange { deployment, time }]);
        let pinned = self.trust.pin(&record.service.deployment, pin);
        let is_callable = pinned.is_ok() || self.trust.services.contains(service);
        if let Err(error) = pinned.and(self.trust.remember(&record)) {
            let error = error.context(format!(
                "{service} is at version {version}, but that is not noted here, so a rollback would go unseen"
            ));
            if !is_callable {
                return Err(error.into());
            }
            (self.warn)(error.to_string());
        }
        Ok(record.service)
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
        "going on from version {}, with clients {kept:?} and backup owner {}. The audit log is {}. \
         {rest}",
        base.version,
        next.backup_owner().map_or("none".into(), |key| key.to_string()),
        if next.audit { "on" } else { "off" },
    )
}
