//! An instance as a Kubernetes Job.
//!
//! Its settings are an annotation of its pod, which the template turns into a file. The service can
//! pass its connections on from a port of its own; they stay TLS to the instance.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use cloister_graph::Bytes;
use cloister_net::{Endpoint, Listener, Network};
use cloister_protocol::Error;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{DeleteParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::launcher::START_LIMIT;
use crate::cluster::{self, Watched};

const SETTINGS: &str = "cloister/settings";
const PORT: &str = "https";
const MAX_CONNECTIONS: usize = 256;
const POLL: Duration = Duration::from_millis(50);

pub struct Jobs {
    client: Client,
    template: Job,
    /// The host to listen on, and the ports to pass connections on from.
    forwarding: Option<(String, RangeInclusive<u16>)>,
}

pub(super) struct Scheduled {
    pub url: Endpoint,
    pub forwarded: Option<Endpoint>,
    watched: Watched,
    claim: Claim,
    _forwarding: JoinSet<std::convert::Infallible>,
}

/// Deletes the Job when it is dropped, so also if a start is abandoned.
struct Claim(Option<(Api<Job>, String)>);

impl Jobs {
    /// `template` is a Job in JSON.
    pub async fn open(
        template: &Path,
        forwarding: Option<(String, RangeInclusive<u16>)>,
    ) -> Result<Self, Error> {
        let text = cloister_text::read_text(template, 1 << 20, "a Job's template")?;
        let invalid = |problem: String| {
            Error::Invalid(format!("{} is not a Job in JSON: {problem}", template.display()))
        };
        let template: Job =
            serde_json::from_str(&text).map_err(|error| invalid(error.to_string()))?;
        let pod = template.spec.as_ref().and_then(|job| job.template.spec.as_ref());
        let ports = pod.and_then(|pod| pod.containers.first()?.ports.as_ref());
        if !ports.into_iter().flatten().any(|port| port.name.as_deref() == Some(PORT)) {
            return Err(invalid(format!("its first container needs a port called {PORT}")));
        }
        Ok(Self { client: cluster::client().await?, template, forwarding })
    }

    /// The port that an instance is to listen on.
    pub fn port(&self) -> i32 {
        let pod = self.template.spec.iter().flat_map(|job| &job.template.spec);
        let mut ports = pod.flat_map(|pod| pod.containers[0].ports.iter().flatten());
        ports
            .find(|port| port.name.as_deref() == Some(PORT))
            .expect("it was checked")
            .container_port
    }

    pub(super) async fn start(
        &self,
        settings: String,
        memory: Bytes,
        lifetime: Duration,
    ) -> Result<Scheduled, String> {
        let (listener, api) = (self.listen().await?, Api::default_namespaced(self.client.clone()));
        let job = self.job(settings, memory, lifetime);
        let (name, claim) = (job.name_any(), Claim(Some((api.clone(), job.name_any()))));
        let which =
            watcher::Config::default().labels(&format!("batch.kubernetes.io/job-name={name}"));
        let watched = Watched::new(self.client.clone(), which);
        let ready = async {
            api.create(&PostParams::default(), &job).await.map_err(|error| error.to_string())?;
            loop {
                sleep(POLL).await;
                let Some(pod) = watched.pods.state().pop() else { continue };
                if cluster::has_ended(&pod) {
                    return Err(format!("its pod has ended{}", trouble(&pod)));
                }
                // Sooner than a probe would tell.
                if let Some(address) = cluster::address(&pod, PORT)
                    && let Ok(Ok(_)) = timeout(20 * POLL, connect(address)).await
                {
                    return Ok(address);
                }
            }
        };
        let address = timeout(START_LIMIT, ready).await.unwrap_or_else(|_| {
            let pod = watched.pods.state().pop();
            let why =
                pod.map_or(": the Job has no pod; see its events".into(), |pod| trouble(&pod));
            Err(format!("{name} was not ready within {START_LIMIT:?}{why}"))
        })?;

        let (mut forwarding, forwarded) = (
            JoinSet::new(),
            listener.as_ref().map(|listener| listener.address.parse()).transpose()?,
        );
        if let Some(listener) = listener {
            forwarding.spawn(cloister_net::accept(
                listener,
                MAX_CONNECTIONS,
                move |mut party| async move {
                    if let Ok(mut instance) = connect(address).await {
                        let _ = tokio::io::copy_bidirectional(&mut party, &mut instance).await;
                    }
                },
            ));
        }
        let url = address.to_string().parse()?;
        Ok(Scheduled { url, forwarded, watched, claim, _forwarding: forwarding })
    }

    fn job(&self, settings: String, memory: Bytes, lifetime: Duration) -> Job {
        let (mut job, id) = (self.template.clone(), hex::encode(cloister_vault::random::<5>()));
        let prefix = job.metadata.generate_name.take().unwrap_or("cloister-instance-".into());
        job.metadata.name = Some(prefix + &id);
        let spec = job.spec.get_or_insert_default();
        // A second pod would be a second run. The deadline ends it even if this service is gone.
        (spec.backoff_limit, spec.active_deadline_seconds) =
            (Some(0), (lifetime + START_LIMIT).as_secs().try_into().ok());
        spec.ttl_seconds_after_finished.get_or_insert(60);
        let pod = spec.template.metadata.get_or_insert_default();
        pod.annotations.get_or_insert_default().insert(SETTINGS.into(), settings);
        let pod = spec.template.spec.get_or_insert_default();
        pod.restart_policy = Some("Never".into());
        let requests = &mut pod.containers[0].resources.get_or_insert_default().requests;
        requests
            .get_or_insert_default()
            .entry("memory".into())
            .or_insert(Quantity(memory.0.to_string()));
        job
    }

    async fn listen(&self) -> Result<Option<Listener>, String> {
        let Some((host, ports)) = &self.forwarding else { return Ok(None) };
        for port in ports.clone() {
            if let Ok(listener) = Network::Direct.listen(&format!("{host}:{port}")).await {
                return Ok(Some(listener));
            }
        }
        Err(format!("all {} ports for instances are in use; stop one, or wait", ports.len()))
    }
}

impl Scheduled {
    pub async fn ended(&self) {
        while self.watched.pods.state().iter().any(|pod| !cluster::has_ended(pod)) {
            sleep(10 * POLL).await;
        }
    }

    pub async fn end(mut self) {
        self.claim.delete().await;
    }
}

impl Claim {
    fn delete(&mut self) -> impl Future<Output = ()> + use<> {
        let claimed = self.0.take();
        async move {
            let Some((api, name)) = claimed else { return };
            let params = DeleteParams::background();
            let deleted = timeout(Duration::from_secs(10), api.delete_opt(&name, &params)).await;
            if !matches!(deleted, Ok(Ok(_))) {
                tracing::warn!("cannot delete the Job {name}; it ends at its deadline");
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(self.delete());
        }
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<cloister_net::Stream> {
    Network::Direct.connect(&address.ip().to_string(), address.port()).await
}

/// What the scheduler or the kubelet says is wrong, after a colon.
fn trouble(pod: &Pod) -> String {
    let unscheduled = cluster::condition(pod, "PodScheduled").and_then(|it| it.message.clone());
    let containers =
        pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut states = containers.filter_map(|container| container.state.clone());
    let said = states.find_map(|state| {
        state
            .waiting
            .and_then(|it| it.message)
            .or(state.terminated.and_then(|it| it.message.or(it.reason)))
    });
    unscheduled.or(said).map_or(String::new(), |said| format!(": {}", said.trim()))
}
