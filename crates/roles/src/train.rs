//! The role of a training run.

use std::path::PathBuf;

use cloister_engine::{Isa, keep_heap_small, usable_threads};
use cloister_net::{Endpoint, Network};
use cloister_platform::Settings;
use cloister_protocol::{Prover, ServiceId};
use cloister_train::{AttestedRun, HostOptions};

use crate::{Failure, parsed, refuse_any, required};

/// The role's name in flags and messages.
pub const NAME: &str = "train";

/// The validated settings of a training run.
pub struct Role {
    keys: Endpoint,
    service: ServiceId,
    files: PathBuf,
    host: HostOptions,
}

impl Role {
    /// Validates `settings`, and refuses those of a key service or a job.
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        refuse_any(NAME, &[settings.key_service_settings(), settings.job_settings()].concat())?;
        let state = required("state", &settings.state)?.clone();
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
            host,
        })
    }

    /// Gets the run's key, and trains until all steps are done.
    pub async fn run(self, prover: Prover, _: &Settings) -> Result<(), Failure> {
        keep_heap_small();
        let network = prover.context.network.clone();
        if !matches!(network, Network::Direct) {
            return Err(
                "training needs a disk for its state, and this VM has none; run it under Gramine"
                    .into(),
            );
        }
        let run = AttestedRun::fetch(prover, self.keys, self.service).await?;
        let steps =
            run.run(&*cloister_platform::relay::sealed_files(&network, self.files), self.host)?;
        tracing::info!("all {steps} steps are done");
        Ok(())
    }
}
