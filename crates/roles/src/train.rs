//! The role of a training run.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cloister_bucket::{Access, Bucket, Location};
use cloister_engine::{Isa, keep_heap_small, usable_threads};
use cloister_net::Endpoint;
use cloister_platform::Settings;
use cloister_protocol::{Prover, ServiceId};
use cloister_train::{AttestedRun, Error as TrainError, HostOptions, Peers};
use tokio::runtime::Handle;

use crate::files::sealed_files;
use crate::{Failure, parsed, refuse_any, required};

/// The role's name in flags and messages.
pub const NAME: &str = "train";

/// The validated settings of a training run.
pub struct Role {
    keys: Endpoint,
    service: ServiceId,
    files: PathBuf,
    /// The bucket that the state is copied to, if it is not kept in a folder.
    bucket: Option<Location>,
    host: HostOptions,
    peers: Option<Peers>,
}

impl Role {
    /// Validates `settings`, and refuses those of a key service or a job.
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        let mut foreign = [settings.key_service_settings(), settings.job_settings()].concat();
        foreign.retain(|&name| name != "peers");
        refuse_any(NAME, &foreign)?;
        let peers = Peers::new(
            settings.peers.clone().unwrap_or_default(),
            settings.rank,
            Some(settings.listen.clone()).filter(|it| !it.is_empty() && settings.peers.is_some()),
            settings.peer_timeout.map(Duration::from_secs),
        )?;
        let state = required("state", &settings.state)?;
        let bucket = Location::of(state)?;
        let state = if bucket.is_some() { settings.scratch().join("state") } else { state.clone() };
        let state = peers.as_ref().map(|peers| peers.folder(&state)).unwrap_or(state);
        let host = HostOptions {
            output: state.join(AttestedRun::OUTPUT),
            state,
            memory: parsed("memory", required("memory", &settings.memory)?)?,
            threads: usable_threads(settings.threads.map_or(1, usize::from)),
            isa: Isa::best(),
            mirror_every: settings.mirror_every.unwrap_or(1),
        };
        Ok(Self {
            keys: parsed("keys", required("keys", &settings.keys)?)?,
            service: parsed("service", required("service", &settings.service)?)?,
            files: required("models", &settings.models)?.clone(),
            bucket,
            host,
            peers,
        })
    }

    /// Gets the run's key, and trains until all steps are done.
    pub async fn run(self, prover: Prover, settings: &Settings) -> Result<(), Failure> {
        keep_heap_small();
        let Self { keys, service, files, bucket, host, peers } = self;
        let network = prover.context.network.clone();
        let access = Access::of(settings, &network);
        let bucket = match bucket {
            Some(location) => Some(restore(location, access, &host.state).await?),
            None if access.has_disk() => None,
            None => {
                return Err(
                    "this VM has no disk; `state` must be a bucket, such as s3://bucket/prefix"
                        .into(),
                );
            }
        };
        let files = sealed_files(files, settings, &prover).await?;
        let (run, runtime) = (AttestedRun::fetch(prover, keys, service).await?, Handle::current());
        // On a thread of its own, since this one must drive the uploads.
        let train = move || {
            let Some(bucket) = bucket else { return run.run(&*files, (host, peers), None) };
            let upload = |path: &Path| {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                runtime.block_on(bucket.upload(&name, path)).map_err(TrainError::from)
            };
            run.run(&*files, (host, peers), Some(&upload))
        };
        let done = tokio::task::spawn_blocking(train).await.map_err(|_| "an internal fault")??;
        tracing::info!("all {} steps are done", done.steps);
        Ok(())
    }
}

/// Opens the bucket, and makes its checkpoint the one in `folder`.
async fn restore(location: Location, access: Access, folder: &Path) -> Result<Bucket, Failure> {
    let bucket = Bucket::new(location, access, Bucket::TRANSFER_LIMIT)?;
    bucket.check_writable().await?;
    let path = folder.join(AttestedRun::CHECKPOINT);
    if !bucket.download(AttestedRun::CHECKPOINT, &path).await? && path.exists() {
        std::fs::remove_file(&path)?;
    }
    Ok(bucket)
}
