//! Owners' commands. Each is signed together with this connection's challenge.

use std::sync::Arc;

use cloister_attest::Role;
use cloister_protocol::messages::{
    Deploy, Envelope, HandOver, List, Listing, ModelKeys, SignedCommand, Successor,
};
use cloister_protocol::reports::{History, HistoryPage, ListLogs, LogRegistry};
use cloister_protocol::{
    DeployedModel, Deployment, Error, IdentityChange, JoinPolicy, OwnerKey, ServiceId,
};

use crate::authority::Authority;
use crate::shared_state::changed;
use crate::state::Record;
use crate::storage::Backoff;
use crate::{Session, lock};

/// How many files that are no longer deployed keep their keys, for a rollback.
const MAX_EARLIER_FILES: usize = 64;

impl Session {
    pub(crate) async fn deploy(
        self: Arc<Self>,
        command: SignedCommand<Deploy>,
    ) -> Result<Listing, Error> {
        let (signer, mut command) = command.open(&self.take_challenge()?)?;
        let new = command.deployment.open()?;
        check_owner(signer, &new)?;
        if let Some(envelope) = command.handed.take() {
            let recipient = lock(&self.recipient).take();
            command.keys = recipient
                .ok_or_else(|| Error::Invalid("no keys were asked for".into()))?
                .open(&envelope)?;
        }

        // A server's report may replace the record meanwhile, but not its version.
        let (id, mut history, mut backoff) = (&new.service, None, Backoff::new());
        loop {
            let stored = self.state().read(id).await?;
            let (old, entry) = stored.map(|stored| (stored.record, stored.entry)).unzip();
            if command.replaces != entry.as_ref().map(|entry| entry.version) {
                return Err(changed(id));
            }
            let mut record = self.next_record(old.as_ref(), (&new, &command))?;
            if history.is_none() {
                let signed = command.deployment.clone();
                history = Some(self.state().add_to_history(old.as_ref(), signed).await?);
            }
            record.history = history.clone();
            match self.state().write(id, entry.as_ref(), &record).await {
                Err(conflict @ Error::Conflict(_)) => backoff.after(conflict).await?,
                written => {
                    written?;
                    tracing::info!("{id} is at version {}", new.version);
                    return Ok(record.listing());
                }
            }
        }
    }

    /// Checks that `new` may follow the record `stored`, and makes its record.
    fn next_record(
        &self,
        stored: Option<&Record>,
        (new, command): (&Deployment, &Deploy),
    ) -> Result<Record, Error> {
        let (mut authority, mut earlier, mut known) = (None, None, command.keys.clone());
        let mut adds = new.end.is_none();
        if let Some(stored) = stored {
            let old = stored.deployment.open()?;
            if new.version <= old.version {
                return Err(Error::Invalid(format!(
                    "version {} is not above {}",
                    new.version, old.version
                )));
            }
            new.check_follows(&old).map_err(Error::Untrusted)?;
            let identity = match (command.rotate, command.overlap) {
                (true, _) => IdentityChange::New,
                (false, true) => IdentityChange::Overlapping,
                (false, false) => IdentityChange::Usual,
            };
            (authority, earlier) = stored.kept((&old, new), identity)?;
            known.0.extend(stored.keys.0.iter().cloned());
            adds &= old.end.is_some() || !new.models.iter().all(|it| old.has_file(&it.digest));
        }
        if adds {
            self.check_served(&new.service)?;
        }
        let mut keys = keys_of(&new.models, &known)?;
        let most = if command.forget || new.end.is_some() { 0 } else { MAX_EARLIER_FILES };
        for (digest, key) in known.0 {
            if keys.find(&digest).is_none() && keys.0.len() < new.models.len() + most {
                keys.0.push((digest, key));
            }
        }
        let authority = new.end.is_none().then(|| authority.map_or_else(Authority::generate, Ok));
        let logs = command.logs.as_ref().or(stored.map(|stored| &stored.logs));
        Ok(Record {
            deployment: command.deployment.clone(),
            keys,
            authority: authority.transpose()?,
            earlier,
            staged: stored.and_then(|it| it.staged.clone()).filter(|it| it.outlasts(new)),
            history: None,
            logs: logs.cloned().unwrap_or_default(),
        })
    }

    /// Refuses a new service or a new file of an owner whom the host has not named. They can still
    /// revoke, delete and migrate.
    pub(crate) fn check_served(&self, service: &ServiceId) -> Result<(), Error> {
        let owners = &self.service.owners;
        if owners.is_empty() || owners.contains(&service.owner()) {
            return Ok(());
        }
        Err(Error::Untrusted(format!(
            "it serves only named owners; ask its host to add --owner {}",
            service.owner()
        )))
    }

    /// The record of a service, if `signer` is one of its owners.
    pub(crate) async fn owned(
        &self,
        signer: OwnerKey,
        service: &ServiceId,
    ) -> Result<Record, Error> {
        let record = self.state().require(service).await?.record;
        check_owner(signer, &record.deployment.open()?).map(|()| record)
    }

    pub(crate) async fn history(
        self: Arc<Self>,
        command: SignedCommand<History>,
    ) -> Result<HistoryPage, Error> {
        let (signer, History { service, from }) = command.open(&self.take_challenge()?)?;
        self.state().history(&self.owned(signer, &service).await?, from).await
    }

    pub(crate) async fn list_logs(
        self: Arc<Self>,
        command: SignedCommand<ListLogs>,
    ) -> Result<LogRegistry, Error> {
        let (signer, ListLogs(service)) = command.open(&self.take_challenge()?)?;
        Ok(self.owned(signer, &service).await?.logs)
    }

    /// The service's authority stays here. An owner could otherwise approve code that leaks it,
    /// and pose as a server to their own clients.
    pub(crate) async fn hand_over(
        self: Arc<Self>,
        command: SignedCommand<HandOver>,
    ) -> Result<Envelope<ModelKeys>, Error> {
        let challenge = self.take_challenge()?;
        let (signer, HandOver { service, policy, successor: Successor { applicant, join_policy } }) =
            command.open(&challenge)?;
        let record = self.owned(signer, &service).await?;
        let binding = applicant.binding(Role::Successor, &join_policy, &challenge);
        let successor = self.verify("successor", &applicant, &policy, &binding)?;
        policy.covers(JoinPolicy::parse(&join_policy)?.policy()).passed().map_err(|refusal| {
            Error::Untrusted(format!(
                "the successor lets replicas join that are not approved: {refusal}"
            ))
        })?;
        tracing::info!("handing {service} over to {}", successor.measurement());
        Envelope::seal(&record.keys, &successor)
    }

    pub(crate) async fn list(
        self: Arc<Self>,
        command: SignedCommand<List>,
    ) -> Result<Vec<ServiceId>, Error> {
        let (signer, List) = command.open(&self.take_challenge()?)?;
        let snapshot = self.state().current().await?;
        Ok(snapshot.index.services.keys().filter(|id| id.owner() == signer).cloned().collect())
    }
}

pub(crate) fn check_owner(signer: OwnerKey, deployment: &Deployment) -> Result<(), Error> {
    match deployment.owners().any(|owner| owner == signer) {
        true => Ok(()),
        false => Err(Error::Untrusted(format!(
            "the request is not from an owner of {}",
            deployment.service
        ))),
    }
}

/// Picks the first of `keys` for each of `models`, and fails if one has none.
pub(crate) fn keys_of(models: &[DeployedModel], keys: &ModelKeys) -> Result<ModelKeys, Error> {
    let found = models.iter().map(|model| {
        let key = keys.find(&model.digest).filter(|key| key.to_key().is_ok());
        let key = key.ok_or_else(|| {
            Error::Invalid(format!(
                "it has no key for the file of model {:?}; deploy that file",
                model.name
            ))
        })?;
        Ok((model.digest.into(), key.clone()))
    });
    found.collect::<Result<_, _>>().map(ModelKeys)
}
