//! Having the key service certify a job's instances, for clients that cannot attest.

use cloister_attest::ImageRole;
use cloister_protocol::job::Policy;
use cloister_protocol::{Deployment, Description};

use super::{Manner, OwnerClient, Settings};
use crate::Error;

impl OwnerClient {
    /// The service's authority then signs for instances of this policy alone.
    pub async fn certify(
        &self,
        name: &str,
        policy: &Policy,
        settings: &Settings,
    ) -> Result<Description, Error> {
        let id = self.own(name)?;
        let trusted = self.trust.policy_for(ImageRole::Job);
        let floor = cloister_client::jobs::check_trust(&trusted, policy)
            .map_err(|error| self.trust.explain(error))?;
        let edit = |next: &mut Deployment| {
            if !next.models.is_empty() {
                return Err(Error::input(format!("{id} has models; take another name")));
            }
            next.job = Some(policy.digest().0);
            next.servers = policy.enclave().for_role(ImageRole::Job).raised_to(floor);
            // An instance asks once, at its start.
            next.certificate_age = policy.terms().limits.lifetime.as_secs().max(60);
            self.apply(settings, next)
        };
        self.change(&id, Manner { keys: Some(&[]), ..Manner::default() }, edit).await
    }
}
