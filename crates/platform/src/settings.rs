//! All that a host tells `cloister-enclave`. None of it is trusted: it chooses where things are and
//! how much memory there is. The policy is no exception, since clients check it in the evidence.

use std::path::{Path, PathBuf};

use cloister_attest::Policy;
use cloister_net::relay::Parent;
use cloister_vault::Error;
use serde::Deserialize;

use crate::storage::{AzureSettings, GcsSettings, S3Settings, StorageSettings};

/// The contents of a settings file. It has no `Debug` output, because it holds the storage's
/// credentials.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The address to listen on. A training run needs none.
    #[serde(default)]
    pub listen: String,
    /// The URL of `cloister collateral`.
    pub collateral: Option<String>,
    /// Whether each line of the log is a JSON object.
    #[serde(default)]
    pub json_logs: bool,

    /// The URL of the key service.
    pub keys: Option<String>,
    /// A key service that the owner may move the service to, for the relay to let through.
    pub successor: Option<String>,
    /// The ID of the service to run.
    pub service: Option<String>,
    /// The folder of sealed files, or a bucket's URL.
    pub models: Option<PathBuf>,
    /// The memory budget, such as `64MiB`.
    pub memory: Option<String>,
    /// How many threads compute.
    pub threads: Option<std::num::NonZeroUsize>,
    /// How many requests may wait to run.
    pub queue: Option<u16>,
    /// The address at which to serve Prometheus metrics.
    pub metrics: Option<String>,
    /// The folder or the bucket's URL for the audit log.
    pub audit: Option<PathBuf>,

    /// The folder or the bucket's URL for a training run's checkpoint, report and result.
    pub state: Option<PathBuf>,
    /// The number of training steps between checkpoints.
    pub mirror_every: Option<u64>,
    /// Which of a training run's workers this is, from 0.
    pub rank: Option<usize>,
    /// The seconds for which a training worker's peer may be silent.
    pub peer_timeout: Option<u64>,

    /// The text of a job's policy.
    pub job: Option<String>,

    /// Where the key service keeps its state: a folder or a bucket's URL.
    pub store: Option<String>,
    /// The URLs of the key service's other replicas, or the addresses of all of a run's workers.
    pub peers: Option<Vec<String>>,
    /// What another replica of the key service must meet to join.
    pub policy: Option<Policy>,
    /// The public keys of the only owners whom the key service serves.
    pub owners: Option<Vec<String>>,

    /// How to reach an `s3://` bucket.
    pub s3: Option<S3Settings>,
    /// How to reach a `gs://` bucket.
    pub gcs: Option<GcsSettings>,
    /// How to reach an `az://` container.
    pub azure: Option<AzureSettings>,
    /// In place of those: a folder with a file for each of the storage's environment variables.
    pub credentials: Option<PathBuf>,
    /// The folder for copies of a bucket's files. By default it is `scratch`.
    pub scratch: Option<PathBuf>,

    /// Whoever reads the settings sets this.
    #[serde(skip)]
    pub origin: Origin,
}

/// Where settings came from, which is also where newer credentials are found.
#[derive(Clone, Default)]
pub enum Origin {
    /// Nowhere that can be read again.
    #[default]
    Unknown,
    /// A file.
    File(PathBuf),
    /// The host's relay.
    Relay(Parent),
    /// A cloud's metadata service, at this URL. It also gives out the VM's own credentials.
    Cloud(String),
}

impl Settings {
    /// The largest settings file.
    pub const MAX_BYTES: usize = 512 << 10;
    /// What errors call the file.
    pub const FILE: &str = "a settings file";

    /// Parses the `text` of the file at `path`.
    pub fn from_file(text: &str, path: &Path) -> Result<Self, Error> {
        let settings = Self::parse(text).map_err(|problem| {
            Error::unsuitable(path, format!("is not a valid settings file: {problem}"))
        })?;
        Ok(Self { origin: Origin::File(path.into()), ..settings })
    }

    /// Reads a file. It takes only UTF-8, which keeps a text decoder out of the enclave.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let bytes = cloister_vault::read_bytes(path, Self::MAX_BYTES, Self::FILE)?;
        let text = str::from_utf8(&bytes)
            .map_err(|_| Error::unsuitable(path, "is not UTF-8 text; save it as UTF-8"))?;
        Self::from_file(text, path)
    }

    /// Parses the TOML `text`. An error gives the line's number but never quotes it, since it could
    /// hold a credential.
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

    /// The names of the settings that are set and belong to a model server.
    pub fn server_settings(&self) -> Vec<&'static str> {
        named([
            ("keys", self.keys.is_some()),
            ("successor", self.successor.is_some()),
            ("service", self.service.is_some()),
            ("models", self.models.is_some()),
            ("memory", self.memory.is_some()),
            ("threads", self.threads.is_some()),
            ("queue", self.queue.is_some()),
            ("metrics", self.metrics.is_some()),
            ("audit", self.audit.is_some()),
        ])
    }

    /// The names of the settings that are set and belong to a training run.
    pub fn training_settings(&self) -> Vec<&'static str> {
        named([
            ("state", self.state.is_some()),
            ("mirror_every", self.mirror_every.is_some()),
            ("rank", self.rank.is_some()),
            ("peer_timeout", self.peer_timeout.is_some()),
        ])
    }

    /// The names of the settings that are set and belong to a job.
    pub fn job_settings(&self) -> Vec<&'static str> {
        named([("job", self.job.is_some())])
    }

    /// The names of the settings that are set and belong to a key service.
    pub fn key_service_settings(&self) -> Vec<&'static str> {
        named([
            ("store", self.store.is_some()),
            ("peers", self.peers.is_some()),
            ("policy", self.policy.is_some()),
            ("owners", self.owners.is_some()),
        ])
    }

    /// The tables that say how to reach buckets.
    pub fn storage(&self) -> StorageSettings {
        StorageSettings { s3: self.s3.clone(), gcs: self.gcs.clone(), azure: self.azure.clone() }
    }

    /// The folder for copies of a bucket's files.
    pub fn scratch(&self) -> &Path {
        self.scratch.as_deref().unwrap_or("scratch".as_ref())
    }

    /// Each URL that the enclave is told to call.
    pub fn urls(&self) -> impl Iterator<Item = String> {
        let single = [&self.collateral, &self.keys, &self.successor].into_iter().flatten();
        single.chain(self.peers.iter().flatten()).cloned().chain(self.storage().endpoints())
    }
}

fn named<const N: usize>(settings: [(&'static str, bool); N]) -> Vec<&'static str> {
    settings.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect()
}
