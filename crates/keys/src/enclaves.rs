//! What other enclaves ask for: servers, instances of jobs, replicas and successors.

use std::sync::Arc;
use std::time::SystemTime;

use cloister_attest::{Binding, Policy, Role, Verified};
use cloister_protocol::Error;
use cloister_protocol::messages::{
    Applicant, Certify, Envelope, Granted, Join, Receive, Release, Secret, StorageKey, Successor,
};
use serde_bytes::ByteBuf;

use crate::owners::keys_of;
use crate::roster::ListedServer;
use crate::state::Record;
use crate::{Session, lock};

impl Session {
    pub(crate) async fn release(
        self: Arc<Self>,
        Release { service, server: applicant, id, log }: Release,
    ) -> Result<Envelope<Granted>, Error> {
        let challenge = self.take_challenge()?;
        let record = self.state().read(&service).await?.map(|stored| stored.record);
        let Some(record) = record.filter(|record| record.authority.is_some()) else {
            return Err(Error::UnknownService(service));
        };
        let deployment = record.deployment.open()?;
        if deployment.job.is_some() {
            return Err(Error::Invalid(format!("{service} is a job, and has no models")));
        }
        let binding = applicant.binding(Role::ModelServer, &[], &challenge);
        let verify = |policy: &Policy| self.verify("server", &applicant, policy, &binding);
        let server = verify(&deployment.servers)?;
        if let Some(log) = id.zip(log) {
            self.note_log(&service, log).await?;
        }
        tracing::info!("releasing the keys of {service} to {}", server.measurement());
        let authority = record.authority_for(server.measurement()).expect("it has not ended");
        let identity = authority.issue(&deployment, SystemTime::now())?;
        let keys = keys_of(&deployment.models, &record.keys)?;
        let staged = id.and(record.staged).map(|it| it.release(|change| verify(&change.servers)));
        if let Some(id) = id {
            self.service.roster.insert(self.number, ListedServer { service, id, staged: None });
        }
        Envelope::seal(&Granted { deployment: record.deployment, keys, identity, staged }, &server)
    }

    pub(crate) async fn certify(
        self: Arc<Self>,
        Certify { service, policy, instance }: Certify,
    ) -> Result<ByteBuf, Error> {
        let (challenge, stored) = (self.take_challenge()?, self.state().read(&service).await?);
        let Some(Record { deployment, authority: Some(authority), .. }) =
            stored.map(|stored| stored.record)
        else {
            return Err(Error::UnknownService(service));
        };
        let deployment = deployment.open()?;
        if deployment.job != Some(*policy) {
            return Err(Error::Untrusted(format!(
                "{service} does not certify this policy; its owner can, with `cloister job certify`"
            )));
        }
        let binding = instance.binding(Role::Candidate, &*policy, &challenge);
        let instance = self.verify("instance", &instance, &deployment.servers, &binding)?;
        tracing::info!("certifying an instance of {service} that runs {}", instance.measurement());
        Ok(authority.certify(instance.key(), &deployment, SystemTime::now())?.into())
    }

    pub(crate) async fn join(
        self: Arc<Self>,
        Join(replica): Join,
    ) -> Result<Envelope<StorageKey>, Error> {
        let (challenge, snapshot) = (self.take_challenge()?, self.state().snapshot());
        let binding = replica.binding(Role::Replica, &snapshot.join_policy.bytes, &challenge);
        let replica = self.verify("replica", &replica, snapshot.join_policy.policy(), &binding)?;
        tracing::info!("giving the storage key to a replica that runs {}", replica.measurement());
        Envelope::seal(&StorageKey(Secret::of(&snapshot.key)), &replica)
    }

    pub(crate) async fn receive(
        self: Arc<Self>,
        Receive { nonce, kem }: Receive,
    ) -> Result<Successor, Error> {
        let join_policy = self.state().snapshot().join_policy.bytes.clone();
        let (recipient, applicant) =
            self.prover().apply((Role::Successor, kem), &join_policy, &nonce).await?;
        *lock(&self.recipient) = Some(recipient);
        Ok(Successor { applicant, join_policy: join_policy.into() })
    }

    pub(crate) fn verify(
        &self,
        who: &str,
        applicant: &Applicant,
        policy: &Policy,
        binding: &Binding,
    ) -> Result<Verified, Error> {
        let policy = policy.raised_to(self.state().snapshot().join_policy.policy().floor());
        // The clock is the host's, so only a floor keeps out collateral from before a revocation.
        if applicant.evidence.platform.has_collateral()
            && policy.uses(applicant.evidence.platform)
            && policy.oldest_collateral.is_none()
        {
            return Err(Error::Untrusted(format!(
                "the {who} is refused, since no floor for its collateral is set; deploy again"
            )));
        }
        let verified =
            self.prover().context.verifier().verify(&applicant.evidence, &policy, binding);
        verified
            .map_err(|refusal| Error::Untrusted(format!("the {who} failed attestation: {refusal}")))
    }
}
