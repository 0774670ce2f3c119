//! All that a host tells `cloister-enclave`. None of it is trusted: it chooses where things are and
//! how much memory there is. The policy is no exception, since clients check it in the evidence.

use std::path::{Path, PathBuf};

use cloister_attest::Policy;
use cloister_vault::Error;
use serde::Deserialize;

/// No `Debug`: it has the storage's credentials.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A training run has none.
    #[serde(default)]
    pub listen: String,
    /// The URL of `cloister collateral`.
    pub collateral: Option<String>,
    #[serde(default)]
    pub json_logs: bool,

    pub keys: Option<String>,
    /// A key service that the owner may move the service to, for the relay to let through.
    pub successor: Option<String>,
    pub service: Option<String>,
    pub models: Option<PathBuf>,
    pub memory: Option<String>,
    pub threads: Option<std::num::NonZeroUsize>,
    pub queue: Option<u16>,
    pub metrics: Option<String>,

    pub state: Option<PathBuf>,
    pub mirror_every: Option<u64>,

    /// The text of a job's policy.
    pub job: Option<String>,

    pub store: Option<String>,
    pub peers: Option<Vec<String>>,
    pub s3: Option<S3Settings>,
    pub policy: Option<Policy>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3Settings {
    pub endpoint: String,
    pub region: Option<String>,
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
    /// In PEM: authorities for the endpoint's certificate, beside the public ones.
    pub ca: Option<String>,
}

impl Settings {
    /// The largest settings file.
    pub const MAX_BYTES: usize = 512 << 10;
    /// What errors call the file.
    pub const FILE: &str = "a settings file";

    /// Parses the `text` of the file at `path`.
    pub fn from_file(text: &str, path: &Path) -> Result<Self, Error> {
        Self::parse(text).map_err(|problem| {
            Error::unsuitable(path, format!("is not a valid settings file: {problem}"))
        })
    }

    /// An error names the line, and never quotes it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let settings: Self = toml_edit::de::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        let is_whole = !settings.listen.is_empty() || settings.state.is_some();
        is_whole
            .then_some(settings)
            .ok_or_else(|| "missing field `listen`, or for a training run `state`".into())
    }

    /// The names of those that are set, and that only a model server takes.
    pub fn of_a_server(&self) -> Vec<&'static str> {
        named([
            ("keys", self.keys.is_some()),
            ("successor", self.successor.is_some()),
            ("service", self.service.is_some()),
            ("models", self.models.is_some()),
            ("memory", self.memory.is_some()),
            ("threads", self.threads.is_some()),
            ("queue", self.queue.is_some()),
            ("metrics", self.metrics.is_some()),
        ])
    }

    /// The same for a training run.
    pub fn of_a_run(&self) -> Vec<&'static str> {
        named([("state", self.state.is_some()), ("mirror_every", self.mirror_every.is_some())])
    }

    /// The same for a job.
    pub fn of_a_job(&self) -> Vec<&'static str> {
        named([("job", self.job.is_some())])
    }

    /// The same for a key service.
    pub fn of_a_key_service(&self) -> Vec<&'static str> {
        named([
            ("store", self.store.is_some()),
            ("peers", self.peers.is_some()),
            ("s3", self.s3.is_some()),
            ("policy", self.policy.is_some()),
        ])
    }

    /// Each URL that the enclave is told to call.
    pub fn urls(&self) -> impl Iterator<Item = &String> {
        let s3 = self.s3.iter().map(|s3| &s3.endpoint);
        let single = [&self.collateral, &self.keys, &self.successor].into_iter().flatten();
        single.chain(self.peers.iter().flatten()).chain(s3)
    }
}

fn named<const N: usize>(settings: [(&'static str, bool); N]) -> Vec<&'static str> {
    settings.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect()
}
