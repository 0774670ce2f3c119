//! An instance's life: admitted, started, given its function's files, and ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cloister_graph::Bytes;
use cloister_protocol::job::function::ServicesPart;
use cloister_protocol::job::function::api::{InstanceInfo, Start};
use cloister_protocol::job::{Error, Instance, Policy};
use cloister_protocol::{AttestationContext, OwnerKey};
use tokio::sync::{Notify, watch};

use super::{FunctionService, lock};

/// The memory for an instance's code and connections, on top of its policy's limits.
const INSTANCE_OVERHEAD: Bytes = Bytes(48 << 20);
/// How long after its lifetime an instance is given to exit by itself.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct LiveInstance {
    pub running: InstanceInfo,
    pub policy: Policy,
    starter: OwnerKey,
    end: Instant,
    stop: Arc<Notify>,
    /// Closes when the instance's memory is free again.
    gone: watch::Receiver<()>,
}

impl LiveInstance {
    pub fn concerns(&self, caller: OwnerKey) -> bool {
        self.starter == caller
            || self.policy.terms().parties.values().any(|party| party.key == Some(caller))
    }

    pub fn describe(&self) -> InstanceInfo {
        InstanceInfo {
            seconds_left: self.end.saturating_duration_since(Instant::now()).as_secs(),
            ..self.running.clone()
        }
    }
}

impl FunctionService {
    /// Starts an instance. `host` is the name by which the caller has reached this machine.
    pub(super) async fn start(
        self: Arc<Self>,
        Start { function: id, user }: Start,
        starter: OwnerKey,
        host: &str,
    ) -> Result<InstanceInfo, Error> {
        let wanted = id.clone();
        let (function, compile_memory, bundle) = self
            .with_registry(move |registry| {
                let function =
                    &registry.get(wanted.split('@').next().unwrap_or_default())?.function;
                if function.id() != wanted {
                    return Err(Error::Mismatch(format!(
                        "the service has {}, not {wanted}; read that one before you use it",
                        function.id()
                    )));
                }
                let bundle = registry.bundle(function)?;
                let files = bundle.iter().map(|(place, bytes)| (place, &bytes[..]));
                Ok((function.clone(), function.compile_memory(files), bundle))
            })
            .await?;
        let quota = ServicesPart::quota_for(bundle.iter().map(|(_, bytes)| bytes.len() as u64));
        let own = ServicesPart {
            enclave: self.options.enclave.clone(),
            key: self.owner.public_key(),
            quota,
        };
        let policy = function.draft(&user, &own, compile_memory).map_err(Error::Invalid)?;
        let (memory, lifetime) = (
            Bytes(policy.terms().footprint().0 + INSTANCE_OVERHEAD.0),
            policy.terms().limits.lifetime,
        );
        if lifetime > self.options.max_lifetime {
            let most = self.options.max_lifetime.as_secs();
            return Err(Error::Invalid(format!(
                "an instance lives at most {most}s here; ask for a shorter lifetime"
            )));
        }

        let reservation = self.memory.reserve(memory).await?;
        let mut launched = self.options.launcher.launch(&policy, memory).await?;
        let session = Instance::attest(
            launched.url(),
            &policy,
            Default::default(),
            &AttestationContext::default(),
        )
        .await?
        .enter(&self.owner)?;
        for (place, bytes) in bundle {
            session.put(&place, bytes).await?;
        }
        let (url, seconds_left) =
            (launched.public_url().seen_from(host).to_string(), lifetime.as_secs());
        let running = InstanceInfo {
            id: hex::encode(cloister_vault::random::<8>()),
            function: id,
            url,
            memory_bytes: memory.0,
            seconds_left,
            policy: None,
        };
        tracing::info!(
            "started {}, an instance of {}, at {}",
            running.id,
            running.function,
            running.url
        );
        let (answer, id) = (
            InstanceInfo { policy: Some(policy.text().into()), ..running.clone() },
            running.id.clone(),
        );
        let (stop, (is_there, gone)) = (Arc::new(Notify::new()), watch::channel(()));
        let live = LiveInstance {
            running,
            policy,
            starter,
            end: Instant::now() + lifetime,
            stop: stop.clone(),
            gone,
        };
        lock(&self.instances).insert(id.clone(), live);
        tokio::spawn(async move {
            tokio::select! {
                () = launched.ended() => {}
                () = stop.notified() => {}
                () = tokio::time::sleep(lifetime + GRACE) => {}
            }
            launched.end().await;
            lock(&self.instances).remove(&id);
            tracing::info!("{id} has ended");
            drop((reservation, is_there));
        });
        Ok(answer)
    }

    pub(super) async fn stop(&self, id: &str, caller: OwnerKey) -> Result<InstanceInfo, Error> {
        let (running, mut gone) = {
            let instances = lock(&self.instances);
            let live = instances.get(id).filter(|live| live.concerns(caller));
            let live = live.ok_or_else(|| {
                Error::Absent(format!("you have no instance {id:?}; it may have ended"))
            })?;
            let may_stop = live
                .policy
                .terms()
                .parties
                .values()
                .any(|party| party.key == Some(caller) && party.stop);
            if live.starter != caller && !may_stop {
                return Err(Error::Denied(
                    "only the user who started it, or a party that the policy allows, can stop it"
                        .into(),
                ));
            }
            live.stop.notify_one();
            (live.describe(), live.gone.clone())
        };
        let _ = gone.changed().await;
        Ok(InstanceInfo { seconds_left: 0, ..running })
    }
}
