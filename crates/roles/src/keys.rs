//! The role of a replica of the key service.

use std::path::PathBuf;

use cloister_bucket::Access;
use cloister_keys::{KeyService, Replica, storage};
use cloister_net::{Endpoint, listen};
use cloister_platform::{Settings, process};
use cloister_protocol::{OwnerKey, Prover};

use crate::{Failure, parsed, refuse_any, required};

/// The role's name in flags and messages.
pub const NAME: &str = "keys";

/// The validated settings of a replica of the key service.
pub struct Role {
    store: PathBuf,
    peers: Vec<Endpoint>,
    owners: Vec<OwnerKey>,
}

impl Role {
    /// Validates `settings`, and refuses any that belong to another role.
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        refuse_any(
            NAME,
            &[settings.server_settings(), settings.training_settings(), settings.job_settings()]
                .concat(),
        )?;
        let peers = settings.peers.iter().flatten().map(|peer| parsed("peers", peer));
        if settings.owners.as_ref().is_some_and(Vec::is_empty) {
            return Err("`owners` is empty; name one, or remove the setting to serve anyone".into());
        }
        let owners = settings.owners.iter().flatten().map(|owner| parsed("owners", owner));
        Ok(Self {
            owners: owners.collect::<Result<_, _>>()?,
            store: required("store", &settings.store)?.into(),
            peers: peers.collect::<Result<_, _>>()?,
        })
    }

    /// Opens the store, and serves until the process is told to stop.
    pub async fn run(self, prover: Prover, settings: &Settings) -> Result<(), Failure> {
        let network = &prover.context.network;
        let listener = listen(network, &settings.listen).await?;
        let storage = storage::open(&self.store, Access::of(settings, network)).await?;
        let replica = Replica {
            prover,
            storage,
            peers: self.peers,
            policy: settings.policy.clone(),
            owners: self.owners,
        };
        let service = KeyService::open_at(replica, &listener).await?;
        tracing::info!("key service {} at https://{}", service.id(), listener.address);
        tokio::select! {
            never = service.serve(listener) => match never {},
            () = process::stopped()? => Ok(()),
        }
    }
}
