//! Starting an instance, as a process or as a Kubernetes Job.

use std::ffi::OsString;

use cloister_graph::Bytes;
use cloister_net::Endpoint;
use cloister_protocol::job::{Error, Policy};

use super::kubernetes::{JobLauncher, RunningJob};
use super::process::Process;

/// Starts instances.
pub struct Launcher {
    /// What an instance is started as.
    pub method: LaunchMethod,
    /// If present, an instance gets a settings file for `cloister-enclave`, with these entries and
    /// its policy. Otherwise it gets the bare policy.
    pub settings: Option<Vec<(&'static str, String)>>,
}

/// What an instance is started as.
pub enum LaunchMethod {
    /// A command line. The file's path is appended to it, and the command must print a line of JSON
    /// with the instance's `url`.
    Command(Vec<OsString>),
    /// A Kubernetes Job.
    Kubernetes(Box<JobLauncher>),
}

/// Dropping it ends the instance.
pub(super) enum Launched {
    Process(Box<Process>),
    Job(Box<RunningJob>),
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
        let launched = match &self.method {
            LaunchMethod::Command(command) => {
                Process::start(command, &text).await.map(Box::new).map(Launched::Process)
            }
            LaunchMethod::Kubernetes(jobs) => jobs
                .start(text, memory, policy.terms().limits.lifetime)
                .await
                .map(Box::new)
                .map(Launched::Job),
        };
        launched.map_err(|cause| Error::System(format!("the instance did not start: {cause}")))
    }
}

impl Launched {
    /// The URL at which the function service reaches the instance.
    pub fn url(&self) -> &Endpoint {
        match self {
            Self::Process(process) => &process.url,
            Self::Job(job) => &job.url,
        }
    }

    /// The URL at which the parties reach it.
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

    /// Stops the instance. Returns once its memory is free, or once Kubernetes has been told to
    /// free it.
    pub async fn end(self) {
        match self {
            Self::Process(mut process) => drop(process.child.kill().await),
            Self::Job(job) => job.end().await,
        }
    }
}
