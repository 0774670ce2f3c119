//! Moving an owner's services to another key service.
//!
//! ```text
//! old   version v ──── keys, enclave to enclave ───▶ new   version v + 2
//! old   version v + 1: "moved to new", without keys
//! ```
//!
//! Either step can be the last before a failure, and running it again finishes the job.

use cloister_attest::{Floor, ImageRole, Measurement};
use cloister_client::{Lookup, SeenDeployment, Trust};
use cloister_net::Endpoint;
use cloister_protocol::{
    Change, Deployment, End, Error as KeysError, IdentityChange, KeyServiceId, ServiceDescription,
    ServiceId,
};
use cloister_train::TrainOrder;

use super::OwnerClient;
use crate::Error;

/// The key service to migrate to.
pub struct Successor {
    /// Its URL.
    pub keys: Endpoint,
    /// Code to approve in addition to what the trust file lists.
    pub measurements: Vec<Measurement>,
    /// Its identity, if that is to be checked.
    pub identity: Option<KeyServiceId>,
    /// Other owners' services to move, as their backup owner.
    pub also: Vec<ServiceId>,
}

impl OwnerClient {
    /// Moves all of the owner's services, and then points the trust file to the successor.
    pub async fn migrate(&self, successor: Successor) -> Result<Vec<ServiceDescription>, Error> {
        let mut new =
            Trust { keys: successor.keys, key_service: successor.identity, ..self.trust.clone() };
        for measurement in successor.measurements {
            if !new.policy_for(ImageRole::Keys).measurements.contains(&measurement.with_role(None))
            {
                let role = measurement.role().unwrap_or(ImageRole::Keys);
                new.policy.measurements.push(measurement.with_role(Some(role)));
            }
        }
        let mut old = self.trust.attest(&self.trust.keys).await?;
        let identity = new
            .attest_first()
            .await
            .map_err(|error| error.context("the successor is not approved"))?
            .identity();
        if identity == old.identity() {
            return Err(Error::input(format!(
                "{} is the trust file's own key service, so there is nothing to move",
                new.keys
            )));
        }
        new.key_service = Some(identity);

        let (mut moved, pin) = (Vec::new(), (old.identity(), Floor::default()));
        let is_own = |id: &ServiceId| id.owner() == self.owner.public_key();
        for id in self.known(&mut old).await?.into_iter().filter(is_own).chain(successor.also) {
            let record = self
                .move_one(&id, &new)
                .await
                .map_err(|error| error.context(format!("{:?} is not moved", id.name())))?;
            moved.extend(record.map(|record| self.note(record, pin)).transpose()?);
        }
        new.save_key_service()?;
        Ok(moved)
    }

    /// Takes out the code that the trust file lists only for other roles than the service's.
    fn drop_other_roles(&self, deployment: &mut Deployment) {
        let role = match &deployment.models[..] {
            [] => ImageRole::Job,
            [order] if order.name.ends_with(TrainOrder::SUFFIX) => ImageRole::Train,
            _ => ImageRole::Serve,
        };
        let (all, own) = (&self.trust.policy, self.trust.policy.for_role(role));
        deployment.servers.measurements.retain(|code| own.admits(code) || !all.admits(code));
    }

    /// Moves one service. Returns `None` if there is nothing to move.
    async fn move_one(&self, id: &ServiceId, to: &Trust) -> Result<Option<SeenDeployment>, Error> {
        let mut old = Lookup::direct(&self.trust, id, self.trust.seen(id)?).await?;
        let mut new = Lookup::direct(to, id, None).await?;
        let Some(current) = old.deployment().filter(|found| self.owns(found)).cloned() else {
            old.require_fresh()?;
            return Ok(None);
        };
        // A dismissed backup owner can deploy to a successor that has not heard of the dismissal.
        let follows = |found: &ServiceDescription, steps| {
            found.deployment.version >= current.version + steps
                && found.deployment.check_follows(&current).is_ok()
        };
        if let Some(End::Moved(_)) = current.end {
            let arrived = new.found.filter(|found| follows(found, 1));
            return Ok(arrived.map(|found| SeenDeployment::new(found, &new.keys)));
        }
        old.require_fresh()?;
        if current.end.is_some() {
            return Ok(None);
        }

        // The history stays behind, so it is copied here first.
        match self.fetch_history(&mut old.keys, id).await {
            Ok(_) | Err(KeysError::Unsupported(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let (replaces, version) = (new.deployment().map(|found| found.version), current.version);
        let arrived = match new.found.take().filter(|found| follows(found, 2)) {
            Some(earlier_attempt) => earlier_attempt,
            None => {
                let version = (version + 2).max(replaces.unwrap_or(0) + 1);
                let deployment = &mut Deployment { version, ..current.clone() };
                self.drop_other_roles(deployment);
                self.bind(deployment, &new.keys);
                let change = Change {
                    deployment,
                    replaces,
                    keys: &[],
                    identity: IdentityChange::New,
                    forget: false,
                };
                new.keys.take_over(&mut old.keys, &self.owner, change).await?
            }
        };
        let deployment = &Deployment { version: version + 1, ..current.clone() }
            .ended(End::Moved(to.keys.clone()));
        old.keys
            .deploy(
                &self.owner,
                Change {
                    deployment,
                    replaces: Some(version),
                    keys: &[],
                    identity: IdentityChange::Usual,
                    forget: false,
                },
            )
            .await?;
        Ok(Some(SeenDeployment::new(arrived, &new.keys)))
    }
}
