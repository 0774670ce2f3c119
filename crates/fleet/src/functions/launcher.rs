//! Starting an instance, as a process or as a Kubernetes Job.

use std::ffi::OsString;
use std::time::Duration;

use cloister_graph::Bytes;
use cloister_net::Endpoint;
use cloister_protocol::job::{Error, Policy};

use super::kubernetes::{Jobs, Scheduled};
use super::process::Process;

/// An enclave of SGX1 takes seconds for each GiB, and a node may have to pull the image.
pub(super) const START_LIMIT: Duration = Duration::from_secs(120);

pub struct Launcher {
    pub means: Means,
    /// An instance is given its policy; or with these, the settings of `cloister-enclave`.
    pub settings: Option<Vec<(&'static str, String)>>,
}

pub enum Means {
    /// It gets a file as one more argument, and prints a line of JSON with the instance's `url`.
    Command(Vec<OsString>),
    Kubernetes(Box<Jobs>),
}

/// Dropping it ends the instance.
pub(super) enum Launched {
    Process(Box<Process>),
    Job(Box<Scheduled>),
}

impl Launcher {
    pub(super) async fn launch(&self, policy: &Policy, memory: Bytes) -> Result<Launched, Error> {
        let text = self.settings.as_ref().map_or(policy.text().into(), |settings| {
            let entries = settings
                .iter()
                .map(|(name, text)| (*name, &text[..]))
                .chain([("job", policy.text())]);
            toml_edit::DocumentMut::from(toml_edit::Table::from_iter(entries)).to_string()
        });
        let launched = match &self.means {
            Means::Command(command) => {
                Process::start(command, &text).await.map(Box::new).map(Launched::Process)
            }
            Means::Kubernetes(jobs) => jobs
                .start(text, memory, policy.terms().limits.lifetime)
                .await
                .map(Box::new)
                .map(Launched::Job),
        };
        launched.map_err(|cause| Error::System(format!("the instance did not start: {cause}")))
    }
}

impl Launched {
    /// For the service.
    pub fn url(&self) -> &Endpoint {
        match self {
            Self::Process(process) => &process.url,
            Self::Job(job) => &job.url,
        }
    }

    /// For the parties.
    pub fn public_url(&self) -> &Endpoint {
        match self {
            Self::Process(process) => &process.url,
            Self::Job(job) => job.forwarded.as_ref().unwrap_or(&job.url),
        }
    }

    pub async fn ended(&mut self) {
        match self {
            Self::Process(process) => drop(process.child.wait().await),
            Self::Job(job) => job.ended().await,
        }
    }

    /// Returns once its memory is free, or is Kubernetes's to account for.
    pub async fn end(self) {
        match self {
            Self::Process(mut process) => drop(process.child.kill().await),
            Self::Job(job) => job.end().await,
        }
    }
}
