//! A party's attested session with one instance of a job.

use std::path::Path;

use cloister_attest::Platform;
use cloister_net::Endpoint;
use cloister_protocol::AttestationContext;
use cloister_protocol::job::messages::{Entry, Status};
use cloister_protocol::job::policy::{JobPath, PolicySpec};
use cloister_protocol::job::{Error as JobError, Exit, Instance, Policy, Session};
use cloister_vault::Access;
use cloister_vault::file::Output;
use serde::Serialize;

use super::pin::InstancePin;
use super::{JobTrust, choose_program, destination, load_identity, parse_path};
use crate::{Error, ErrorKind};

/// What [`Party::join`] needs to attest an instance and authenticate to it.
pub struct JoinOptions<'a> {
    /// The party's own copy of the policy. The instance must run exactly this one.
    pub policy: Policy,
    /// The party's identity file.
    pub identity: &'a Path,
    /// A trust file that must accept all the code that the policy does.
    pub trust: Option<&'a Path>,
    /// The only instance to accept. By default, it is the one that the party has given inputs to.
    pub instance: Option<&'a str>,
}

/// A party that is connected to an attested instance.
pub struct Party {
    /// The policy that the instance runs.
    pub policy: Policy,
    /// For calls that need no further checks on the party's side.
    pub session: Session,
    name: String,
    pub(super) pin: InstancePin,
}

/// How a program ended.
#[derive(Serialize)]
pub struct ProgramExit {
    /// The program's name in the policy.
    pub program: String,
    /// Its outcome and its times.
    #[serde(flatten)]
    pub exit: Exit,
}

impl Party {
    /// Attests the instance at `url` against the policy, and authenticates to it.
    pub async fn join(
        url: &Endpoint,
        JoinOptions { policy, identity, trust, instance }: JoinOptions<'_>,
    ) -> Result<Self, Error> {
        let owner = load_identity(identity)?;
        let (key, parties) = (owner.public_key(), &policy.terms().parties);
        let Some((name, _)) = parties.iter().find(|(_, party)| party.key == Some(key)) else {
            let message = format!(
                "{} has the key {key}, which is not that of a party to this job",
                identity.display()
            );
            return Err(Error::new(ErrorKind::Attestation, message));
        };
        let check = |trust| JobTrust::load(trust)?.check(&policy);
        let floor = trust.map(check).transpose()?.unwrap_or_default();
        let attested =
            Instance::attest(url, &policy, floor, &AttestationContext::default()).await?;
        let pin = InstancePin::new(identity, policy.digest(), attested.id().to_string(), instance)?;
        Ok(Self { session: attested.enter(&owner)?, name: name.clone(), policy, pin })
    }

    /// The party's name in the policy.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the instance runs on the simulated platform.
    pub fn is_simulated(&self) -> bool {
        self.session.instance.measurement.platform() == Platform::Simulated
    }

    /// Downloads a file to `to`, or into it if it is a folder. If `from` is a folder, its files are
    /// saved below `to`.
    pub async fn save(&self, from: &JobPath, to: &Path) -> Result<Vec<Entry>, Error> {
        if !from.is_folder() {
            let name = from.path().rsplit('/').next().filter(|_| to.is_dir());
            return Ok(vec![
                self.save_file(from, &name.map_or_else(|| to.into(), |name| to.join(name))).await?,
            ]);
        }
        let mut saved = Vec::new();
        for entry in self.session.list(from).await? {
            let file = parse_path(&entry.path)?;
            saved.push(self.save_file(&file, &destination(to, from, &file)?).await?);
        }
        Ok(saved)
    }

    /// Starts a program or a pipeline, and returns its name and the job's status.
    pub async fn start<'a>(&'a self, name: Option<&'a str>) -> Result<(&'a str, Status), Error> {
        let name = choose_program(name, &self.policy.terms().parties[&self.name].run)?;
        Ok((name, self.session.start(name).await?))
    }

    /// Returns the exits of the programs in `name` that have run, as far as this party may read
    /// them.
    pub async fn reports(&self, name: &str) -> Result<Vec<ProgramExit>, Error> {
        let mut reports = Vec::new();
        for (program, _) in self.policy.terms().programs_of(name) {
            match self.session.get(&PolicySpec::record(program, "exit")).await {
                Err(JobError::Denied(_) | JobError::Absent(_)) => {}
                bytes => {
                    let exit = serde_json::from_slice(&bytes?).map_err(|_| {
                        Error::input("an exit is from a newer release; upgrade Cloister")
                    })?;
                    reports.push(ProgramExit { program: program.clone(), exit });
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
