//! The model server: the Open Inference Protocol (KServe v2), as REST and as gRPC, on one TLS port.
//!
//! A request waits unread in its connection until the scheduler has memory for it. It is then read
//! straight into tensors and answered from its outputs, so those are the only copies.
//!
//! | module | its part in a request |
//! |---|---|
//! | `listening` | accepts the connection when there is memory for it |
//! | `caller`, `deployment`, `catalog` | check the credential and find the model |
//! | `buffers`, `inference` | take a place in the queue, and memory for the inputs |
//! | `body`, `rest`, `grpc` | stream the body into tensors; `cloister_protocol` has the formats |
//! | `scheduler` | plans, batches and runs within the budget; a conversation, step by step |
//! | `reply`, `classes` | stream the outputs back, padded |
//! | `call`, `receipt`, `audit` | sign its receipt, and store its record before the answer leaves |
//! | `monitoring` | counts the request |

#![warn(missing_docs)]

mod audit;
mod body;
mod buffers;
mod call;
mod caller;
mod catalog;
mod classes;
mod deployment;
mod error;
mod grpc;
mod inference;
mod listening;
mod monitoring;
mod receipt;
mod refusal;
mod reply;
mod rest;
mod scheduler;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use cloister_engine::{Isa, Memory};
use cloister_graph::Bytes;
use cloister_net::Listener;
use cloister_protocol::{Lease, LogStore, Prover, Reporter, ServiceId, Signer, Update};
use cloister_vault::{BlobStore, Digest};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;

use crate::audit::AuditLog;
use crate::buffers::BufferSizes;
use crate::catalog::Catalog;
use crate::deployment::ActiveDeployment;
use crate::listening::Connections;
use crate::monitoring::Metrics;
use crate::scheduler::{Limits, Scheduler};

pub use audit::LogFolder;
pub use error::Error;
pub use rest::accepts;

/// How often the deployed files are checked for one that was missing, damaged or replaced.
const RETRY: Duration = Duration::from_secs(2);
/// How long a stopping server waits for its requests. Kubernetes kills it after 30 seconds.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// How long it then waits for the last records of its audit log.
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

/// What the host chooses. None of it decides which model runs or who may call.
pub struct ServerOptions {
    /// Produces the evidence that the server shows to the key service.
    pub prover: Prover,
    /// The address of the key service.
    pub keys: cloister_net::Endpoint,
    /// The service whose models to serve.
    pub service: ServiceId,
    /// Where to look for the sealed model files.
    pub store: Arc<dyn BlobStore>,
    /// Where to store the audit log, if the deployment asks for one.
    pub audit: Option<Arc<dyn LogStore>>,
    /// The memory and the cores that the server may use.
    pub capacity: Capacity,
}

/// The resources of one server.
pub struct Capacity {
    /// The limit on all memory that grows with the models or the load.
    pub budget: Bytes,
    /// How many cores run models.
    pub threads: usize,
    /// The most requests that may wait, beside one for each thread.
    pub queue: usize,
    /// The instruction set for the kernels.
    pub isa: Isa,
    /// Backs pools and weights in place of ordinary memory, for an emulated EPC.
    pub memory: Option<Arc<dyn Memory>>,
}

/// A model server that has its keys and has opened its models, but does not listen yet.
pub struct Server {
    shared: Arc<ServerState>,
    lease: Lease,
    catalog: Catalog,
}

/// What all connections share.
struct ServerState {
    /// Replaced as a whole, so a certificate never runs ahead of the list of callers.
    active: watch::Sender<Arc<ActiveDeployment>>,
    scheduler: Arc<Scheduler>,
    metrics: Metrics,
    /// Set when the server stops. Each connection holds a receiver, so they can be counted.
    draining: watch::Sender<bool>,
    connections: Connections,
    buffers: BufferSizes,
    prover: Arc<Prover>,
    signer: Arc<Signer>,
    audit: AuditLog,
}

impl Capacity {
    /// The default for [`Self::queue`].
    pub const DEFAULT_QUEUE: usize = 128;

    fn limits(self) -> Limits {
        let Self { budget, threads, queue, isa, memory } = self;
        Limits {
            budget,
            reserve: BufferSizes::of(budget, queue).reserve,
            threads,
            queue,
            isa,
            memory,
        }
    }
}

impl Server {
    /// Gets the keys, finds each deployed model, authenticates it and checks that it fits.
    pub async fn open(
        ServerOptions { prover, keys, service, store, audit, capacity }: ServerOptions,
    ) -> Result<Self, Error> {
        let buffers = BufferSizes::of(capacity.budget, capacity.queue);
        let scheduler = Arc::new(Scheduler::start(capacity.limits()).map_err(Error::Thread)?);
        store.list()?;
        let mut catalog = Catalog::new(store, scheduler.clone());
        let (prover, signer) = (Arc::new(prover), Arc::new(Signer::generate()));
        let (lease, grant) = Lease::take(keys, service, prover.clone(), Some(signer.id())).await?;
        match (grant.deployment.audit, &audit) {
            (true, None) => return Err(Error::NoAuditLog),
            (false, Some(_)) => {
                tracing::warn!("no audit log is kept until the owner deploys with --audit")
            }
            _ => {}
        }
        let active = ActiveDeployment::granted(grant, None)?;
        catalog.open_all(&active.models)?;
        let shared = ServerState {
            buffers,
            active: watch::Sender::new(Arc::new(active)),
            scheduler,
            metrics: Metrics::new(),
            draining: watch::Sender::new(false),
            connections: Connections::new(),
            prover,
            signer,
            audit: AuditLog::new(audit),
        };
        Ok(Self { shared: Arc::new(shared), lease, catalog })
    }

    /// The names of the deployed models, each once.
    pub fn model_names(&self) -> Vec<String> {
        self.shared.active().deployment.model_names()
    }

    /// Serves until `stopped` completes, and then finishes the requests that it has accepted.
    /// `metrics` is a port without TLS, for the host.
    pub async fn serve(
        self,
        listener: Listener,
        metrics: Option<Listener>,
        stopped: impl Future<Output = ()>,
    ) {
        let Self { shared, mut lease, catalog } = self;
        let audit_writer = tokio::spawn(shared.clone().write_audit_log());
        let (deployed, to_open) = mpsc::unbounded_channel();
        let _ = deployed.send(shared.active());
        let router = rest::router(&shared).merge(grpc::router());
        let serving = async {
            tokio::select! {
                never = shared.listen(listener, router) => match never {},
                () = stopped => {}
            }
            shared.draining.send_replace(true);
            let usage = shared.scheduler.usage();
            tracing::info!(requests = usage.waiting + usage.running, "draining");
            if tokio::time::timeout(DRAIN_LIMIT, shared.draining.closed()).await.is_err() {
                tracing::warn!(
                    connections = shared.draining.receiver_count(),
                    "giving up on the rest"
                );
            }
        };
        tokio::select! {
            () = serving => {}
            never = monitoring::serve(metrics, shared.clone()) => match never {},
            never = shared.follow_deployments(&mut lease, deployed) => match never {},
            never = shared.open_new_models(catalog, to_open) => match never {},
        }
        shared.audit.close();
        let _ = tokio::time::timeout(CLOSE_LIMIT, audit_writer).await;
        if shared.audit.is_numbered() {
            lease.close(shared.report()).await;
        }
    }
}

impl ServerState {
    fn active(&self) -> Arc<ActiveDeployment> {
        self.active.borrow().clone()
    }

    /// Takes up each deployment and each renewed certificate that the key service grants.
    async fn follow_deployments(
        &self,
        lease: &mut Lease,
        deployed: UnboundedSender<Arc<ActiveDeployment>>,
    ) -> Infallible {
        loop {
            let (update, old) = (lease.next(self).await, self.active());
            let new = match update {
                Update::Granted(grant) => ActiveDeployment::granted(*grant, Some(&old)),
                Update::Withdrawn(error) => Err(error.into()),
            };
            let new = new.unwrap_or_else(|error| {
                tracing::error!("serving nothing until the owner deploys again: {error}");
                old.withdrawn()
            });
            if new.deployment.version != old.deployment.version {
                tracing::info!(version = new.deployment.version, "taking up a new deployment");
            }
            self.active.send_replace(Arc::new(new));
            let _ = deployed.send(self.active());
        }
    }

    /// Opens the models of every deployment in turn. None is skipped, since requests may be waiting
    /// for the models of any.
    async fn open_new_models(
        &self,
        catalog: Catalog,
        mut deployed: UnboundedReceiver<Arc<ActiveDeployment>>,
    ) -> Infallible {
        let catalog = Arc::new(Mutex::new(catalog));
        loop {
            let next = tokio::time::timeout(RETRY, deployed.recv()).await.ok().flatten();
            let models = Vec::from_iter(next.unwrap_or_else(|| self.active()).slots().cloned());
            self.scheduler
                .retain(&Vec::from_iter(models.iter().map(|slot| Digest(slot.deployed.digest))));
            let catalog = catalog.clone();
            let refresh =
                move || catalog.lock().unwrap_or_else(PoisonError::into_inner).refresh(&models);
            let _ = tokio::task::spawn_blocking(refresh).await;
        }
    }
}
