//! Owners' commands. Each is signed together with this connection's challenge.

use std::sync::Arc;

use cloister_attest::Role;
use cloister_protocol::messages::{
    Deploy, Envelope, HandOver, List, Listing, ModelKeys, SignedCommand, Successor,
};
use cloister_protocol::{Deployment, Error, IdentityChange, JoinPolicy, OwnerKey, ServiceId};

use crate::authority::Authority;
use crate::shared_state::changed;
use crate::state::Record;
use crate::{Session, lock};

impl Session {
    pub(crate) async fn deploy(
        self: Arc<Self>,
        command: SignedCommand<Deploy>,
    ) -> Result<Listing, Error> {
        let (signer, Deploy { deployment: signed, replaces, mut keys, handed, rotate, overlap }) =
            command.open(&self.take_challenge()?)?;
        let new = signed.open()?;
        check_owner(signer, &new)?;
        if let Some(envelope) = handed {
            let recipient = lock(&self.recipient).take();
            keys = recipient
                .ok_or_else(|| Error::Invalid("no keys were asked for".into()))?
                .open(&envelope)?;
        }

        let (id, mut authority, mut earlier) = (&new.service, None, None);
        let stored = self.state().read(id).await?;
        if replaces != stored.as_ref().map(|stored| stored.entry.version) {
            return Err(changed(id));
        }
        if let Some(stored) = &stored {
            let old = stored.record.deployment.open()?;
            if new.version <= old.version {
                return Err(Error::Invalid(format!(
                    "version {} is not above {}",
                    new.version, old.version
                )));
            }
            new.check_follows(&old).map_err(Error::Untrusted)?;
            let identity = match (rotate, overlap) {
                (true, _) => IdentityChange::New,
                (false, true) => IdentityChange::Overlapping,
                (false, false) => IdentityChange::Usual,
            };
            (authority, earlier) = stored.record.kept((&old, &new), identity)?;
            keys.0.extend(stored.record.keys.0.iter().cloned());
        }
        let authority = new.end.is_none().then(|| authority.map_or_else(Authority::generate, Ok));
        let record = Record {
            deployment: signed,
            keys: needed(&new, &keys)?,
            authority: authority.transpose()?,
            earlier,
        };
        self.state().write(id, stored.as_ref().map(|stored| &stored.entry), &record).await?;
        tracing::info!("{id} is at version {}", new.version);
        Ok(record.listing())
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
        let stored = self.state().read(&service).await?;
        let record = stored.ok_or_else(|| Error::UnknownService(service.clone()))?.record;
        check_owner(signer, &record.deployment.open()?)?;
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

fn check_owner(signer: OwnerKey, deployment: &Deployment) -> Result<(), Error> {
    match deployment.owners().any(|owner| owner == signer) {
        true => Ok(()),
        false => Err(Error::Untrusted(format!(
            "the request is not from an owner of {}",
            deployment.service
        ))),
    }
}

/// Picks the first of `keys` for each of the deployment's models, and fails if a model has none.
fn needed(deployment: &Deployment, keys: &ModelKeys) -> Result<ModelKeys, Error> {
    let found = deployment.models.iter().map(|model| {
        let key = keys.find(&model.digest).filter(|key| key.to_key().is_ok());
        let key = key.ok_or_else(|| {
            Error::Invalid(format!("model {:?} has no key; deploy its file", model.name))
        })?;
        Ok((model.digest.into(), key.clone()))
    });
    found.collect::<Result<_, _>>().map(ModelKeys)
}
