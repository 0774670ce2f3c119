//! Having the key service certify a job's instances, for clients that cannot attest.

use cloister_attest::ImageRole;
use cloister_client::jobs::JobTrust;
use cloister_protocol::job::Policy;
use cloister_protocol::{Deployment, ServiceDescription};

use super::{ChangeOptions, OwnerClient, ServiceSettings};
use crate::Error;

impl OwnerClient {
    /// Deploys a service whose CA issues certificates only to instances of `policy`.
    pub async fn certify(
        &self,
        name: &str,
        policy: &Policy,
        settings: &ServiceSettings,
    ) -> Result<ServiceDescription, Error> {
        let id = self.own(name)?;
        let floor = JobTrust::from(&self.trust).check(policy)?;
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
        self.change(&id, ChangeOptions { keys: Some(&[]), ..ChangeOptions::default() }, edit).await
    }
}
