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

use super::START_TIMEOUT;
use crate::cluster::{self, PodWatcher};

const SETTINGS: &str = "cloister/settings";
const PORT: &str = "https";
const MAX_CONNECTIONS: usize = 256;
const POLL: Duration = Duration::from_millis(50);

/// Starts instances as Kubernetes Jobs, from a template.
pub struct JobLauncher {
    client: Client,
    template: Job,
    /// The host to listen on, and the ports to pass connections on from.
    forwarding: Option<(String, RangeInclusive<u16>)>,
}

pub(super) struct RunningJob {
    pub url: Endpoint,
    pub forwarded: Option<Endpoint>,
    watched: PodWatcher,
    guard: JobGuard,
    _forwarding: JoinSet<std::convert::Infallible>,
}

/// Deletes the Job when it is dropped, which also covers a start that is abandoned.
struct JobGuard(Option<(Api<Job>, String)>);

impl JobLauncher {
    /// Reads `template`, a Job in JSON. `forwarding` is the host and the ports from which to
    /// forward connections to the instances.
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
    ) -> Result<RunningJob, String> {
        let (listener, api) = (self.listen().await?, Api::default_namespaced(self.client.clone()));
        let job = self.job(settings, memory, lifetime);
        let (name, guard) = (job.name_any(), JobGuard(Some((api.clone(), job.name_any()))));
        let which =
            watcher::Config::default().labels(&format!("batch.kubernetes.io/job-name={name}"));
        let watched = PodWatcher::new(self.client.clone(), which);
        let ready = async {
            api.create(&PostParams::default(), &job).await.map_err(|error| error.to_string())?;
            loop {
                sleep(POLL).await;
                let Some(pod) = watched.pods.state().pop() else { continue };
                if cluster::has_ended(&pod) {
                    return Err(format!("its pod has ended{}", trouble(&pod)));
                }
                // Connecting finds out sooner than a readiness probe would.
                if let Some(address) = cluster::address(&pod, PORT)
                    && let Ok(Ok(_)) = timeout(20 * POLL, connect(address)).await
                {
                    return Ok(address);
                }
            }
        };
        let address = timeout(START_TIMEOUT, ready).await.unwrap_or_else(|_| {
            let pod = watched.pods.state().pop();
            let why =
                pod.map_or(": the Job has no pod; see its events".into(), |pod| trouble(&pod));
            Err(format!("{name} was not ready within {START_TIMEOUT:?}{why}"))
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
        Ok(RunningJob { url, forwarded, watched, guard, _forwarding: forwarding })
    }

    fn job(&self, settings: String, memory: Bytes, lifetime: Duration) -> Job {
        let (mut job, id) = (self.template.clone(), hex::encode(cloister_vault::random::<5>()));
        let prefix = job.metadata.generate_name.take().unwrap_or("cloister-instance-".into());
        job.metadata.name = Some(prefix + &id);
        let spec = job.spec.get_or_insert_default();
        // A second pod would be a second run. The deadline ends it even if this service is gone.
        (spec.backoff_limit, spec.active_deadline_seconds) =
            (Some(0), (lifetime + START_TIMEOUT).as_secs().try_into().ok());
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

impl RunningJob {
    pub async fn ended(&self) {
        while self.watched.pods.state().iter().any(|pod| !cluster::has_ended(pod)) {
            sleep(10 * POLL).await;
        }
    }

    pub async fn end(mut self) {
        self.guard.delete().await;
    }
}

impl JobGuard {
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

impl Drop for JobGuard {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(self.delete());
        }
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<cloister_net::Stream> {
    Network::Direct.connect(&address.ip().to_string(), address.port()).await
}

/// Returns the scheduler's or the kubelet's complaint with a colon in front, or an empty string.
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
