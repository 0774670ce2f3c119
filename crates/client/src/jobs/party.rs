//! One party's dealings with one instance.

use std::path::Path;

use cloister_attest::{Floor, ImageRole, Platform};
use cloister_net::Endpoint;
use cloister_protocol::AttestationContext;
use cloister_protocol::job::messages::{Entry, Status};
use cloister_protocol::job::policy::{JobPath, PolicySpec};
use cloister_protocol::job::{Error as JobError, Exit, Instance, Policy, Session};
use cloister_vault::Access;
use cloister_vault::file::Output;
use serde::Serialize;

use super::pin::Pin;
use super::{destination, load_identity, only, place};
use crate::{Error, Kind, Trust};

pub struct Joining<'a> {
    pub policy: Policy,
    pub identity: &'a Path,
    /// A trust file that must accept all the code that the policy does.
    pub trust: Option<&'a Path>,
    pub instance: Option<&'a str>,
}

pub struct Party {
    pub policy: Policy,
    pub session: Session,
    name: String,
    pub(super) pin: Pin,
}

/// How a program has ended, for a party who may know.
#[derive(Serialize)]
pub struct Report {
    pub program: String,
    #[serde(flatten)]
    pub exit: Exit,
}

impl Party {
    pub async fn join(
        url: &Endpoint,
        Joining { policy, identity, trust, instance }: Joining<'_>,
    ) -> Result<Self, Error> {
        let owner = load_identity(identity)?;
        let (key, parties) = (owner.public_key(), &policy.terms().parties);
        let Some((name, _)) = parties.iter().find(|(_, party)| party.key == Some(key)) else {
            let message = format!(
                "{} has the key {key}, which is not that of a party to this job",
                identity.display()
            );
            return Err(Error::new(Kind::Attestation, message));
        };
        let check = |trust| check_trust(&Trust::load_policy(trust, Some(ImageRole::Job))?, &policy);
        let floor = trust.map(check).transpose()?.unwrap_or_default();
        let attested =
            Instance::attest(url, &policy, floor, &AttestationContext::default()).await?;
        let pin = Pin::new(identity, policy.digest(), attested.id().to_string(), instance)?;
        Ok(Self { session: attested.enter(&owner)?, name: name.clone(), policy, pin })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_simulated(&self) -> bool {
        self.session.instance.measurement.platform() == Platform::Simulated
    }

    /// A file goes to `to`, or into it if that is a folder. The files of a folder go below it.
    pub async fn save(&self, from: &JobPath, to: &Path) -> Result<Vec<Entry>, Error> {
        if !from.is_folder() {
            let name = from.path().rsplit('/').next().filter(|_| to.is_dir());
            return Ok(vec![
                self.save_file(from, &name.map_or_else(|| to.into(), |name| to.join(name))).await?,
            ]);
        }
        let mut saved = Vec::new();
        for entry in self.session.list(from).await? {
            let file = place(&entry.path)?;
            saved.push(self.save_file(&file, &destination(to, from, &file)?).await?);
        }
        Ok(saved)
    }

    /// Says what it has started.
    pub async fn start<'a>(&'a self, name: Option<&'a str>) -> Result<(&'a str, Status), Error> {
        let name = only(name, &self.policy.terms().parties[&self.name].run)?;
        Ok((name, self.session.start(name).await?))
    }

    /// The exits that this party may read, of the programs of `name` that have run.
    pub async fn reports(&self, name: &str) -> Result<Vec<Report>, Error> {
        let mut reports = Vec::new();
        for (program, _) in self.policy.terms().programs_of(name) {
            match self.session.get(&PolicySpec::record(program, "exit")).await {
                Err(JobError::Denied(_) | JobError::Absent(_)) => {}
                bytes => {
                    let exit = serde_json::from_slice(&bytes?).map_err(|_| {
                        Error::input("an exit is from a newer release; upgrade Cloister")
                    })?;
                    reports.push(Report { program: program.clone(), exit });
                }
            }
        }
        Ok(reports)
    }

    async fn save_file(&self, from: &JobPath, to: &Path) -> Result<Entry, Error> {
        let bytes = self.session.get(from).await?;
        Output::Any.save(to, Access::Owner, &bytes)?;
        Ok(Entry { path: from.to_string(), bytes: bytes.len() as u64 })
    }
}

/// Gives the floor that instances must meet. That rises each month, so a policy need not have it.
pub fn check_trust(trusted: &cloister_attest::Policy, policy: &Policy) -> Result<Floor, Error> {
    let enclave = policy.enclave().for_role(ImageRole::Job).raised_to(trusted.floor());
    trusted.covers(&enclave).passed().map(|_| trusted.floor()).map_err(|refusal| {
        Error::refused("the policy accepts enclaves that the trust file does not", &refusal)
    })
}
