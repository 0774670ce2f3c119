//! Checks a job's policy against a trust file.

use std::path::Path;

use cloister_attest::{Floor, ImageRole};
use cloister_protocol::job::Policy;

use crate::{Error, Trust};

/// The enclaves that a trust file accepts for running jobs.
pub struct JobTrust {
    accepted: cloister_attest::Policy,
    /// Added to a refusal if the file lists a measurement without a role.
    hint: Option<String>,
}

impl JobTrust {
    /// Reads a trust file, or a file that has only the keys of a policy's `[enclave]`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let (accepted, hint) = Trust::load_policy_with_hint(path, Some(ImageRole::Job))?;
        Ok(Self { accepted, hint })
    }

    /// Refuses a policy that accepts any enclave that the trust file does not.
    ///
    /// Returns the floor that instances must meet. It rises each month, so a policy need not
    /// state it.
    pub fn check(&self, policy: &Policy) -> Result<Floor, Error> {
        let floor = self.accepted.floor();
        let enclave = policy.enclave().for_role(ImageRole::Job).raised_to(floor);
        self.accepted.covers(&enclave).passed().map(|_| floor).map_err(|refusal| {
            let subject = "the policy accepts enclaves that the trust file does not";
            self.hint.iter().fold(Error::refused(subject, &refusal), Error::context)
        })
    }
}

impl From<&Trust> for JobTrust {
    fn from(trust: &Trust) -> Self {
        Self { accepted: trust.policy_for(ImageRole::Job), hint: trust.missing_roles() }
    }
}
