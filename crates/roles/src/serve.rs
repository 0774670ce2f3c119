//! The role of a model server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_engine::{Isa, Memory, keep_heap_small, usable_threads};
use cloister_graph::Bytes;
use cloister_net::{Endpoint, Network, listen};
use cloister_platform::{Origin, Settings, process};
use cloister_protocol::{LogStore, Prover, ServiceId};
use cloister_serve::{Capacity, LogFolder, Server, ServerOptions};
use cloister_vault::BlobStore;

use crate::files::sealed_files;
use crate::{Failure, parsed, refuse_any, required};

/// The role's name in flags and messages.
pub const NAME: &str = "serve";

/// The validated settings of a model server.
pub struct Role {
    keys: Endpoint,
    service: ServiceId,
    /// The folder of sealed models.
    pub models: PathBuf,
    memory: Bytes,
    /// Replaces the usual memory and files, to run in an emulated EPC.
    pub emulation: Option<(Arc<dyn Memory>, Arc<dyn BlobStore>)>,
}

impl Role {
    /// Validates `settings`, and refuses any that belong to another role.
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        refuse_any(
            NAME,
            &[
                settings.key_service_settings(),
                settings.training_settings(),
                settings.job_settings(),
            ]
            .concat(),
        )?;
        Ok(Self {
            keys: parsed("keys", required("keys", &settings.keys)?)?,
            service: parsed("service", required("service", &settings.service)?)?,
            models: required("models", &settings.models)?.clone(),
            memory: parsed("memory", required("memory", &settings.memory)?)?,
            emulation: None,
        })
    }

    /// Gets the models' keys, and serves until the process is told to stop.
    pub async fn run(self, prover: Prover, settings: &Settings) -> Result<(), Failure> {
        keep_heap_small();
        let (Self { keys, service, models, memory: budget, emulation }, network) =
            (self, prover.context.network.clone());
        let threads = usable_threads(settings.threads.map_or(1, usize::from));
        let queue = settings.queue.map_or(Capacity::DEFAULT_QUEUE, usize::from);
        let (memory, store) = emulation.unzip();
        let capacity = Capacity { budget, threads, queue, isa: Isa::best(), memory };
        let store = match store {
            Some(store) => store,
            None => sealed_files(models, settings, &prover).await?.into(),
        };
        let mut audit = None;
        if let Some(place) = &settings.audit {
            audit = Some(audit_log(place, settings, &network).await?);
        }
        let options = ServerOptions { prover, keys, service, store, audit, capacity };
        let server = Server::open(options).await?;
        let listener = listen(&network, &settings.listen).await?;
        let mut metrics = None;
        if let Some(address) = &settings.metrics {
            tracing::info!(
                "metrics at http://{}/metrics",
                metrics.insert(listen(&network, address).await?).address
            );
        }
        tracing::info!(
            "serving {} at https://{}",
            server.model_names().join(", "),
            listener.address
        );
        server.serve(listener, metrics, process::stopped()?).await;
        Ok(())
    }
}

async fn audit_log(
    place: &Path,
    settings: &Settings,
    network: &Network,
) -> Result<Arc<dyn LogStore>, Failure> {
    #[cfg(feature = "buckets")]
    if let Some(location) = cloister_bucket::Location::of(place)? {
        let access = cloister_bucket::Access::of(settings, network);
        return Ok(Arc::new(cloister_bucket::Bucket::for_audit_log(location, access).await?));
    }
    if place.to_string_lossy().contains("://") {
        return Err("this build writes to no bucket; build it for a cloud".into());
    }
    if !matches!(network, Network::Direct) || matches!(settings.origin, Origin::Cloud(_)) {
        return Err(
            "this enclave has no disk; `audit` must be a bucket, such as s3://bucket/prefix".into(),
        );
    }
    Ok(Arc::new(LogFolder::open(place)?))
}
