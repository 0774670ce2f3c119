//! The model server: the Open Inference Protocol (KServe v2), as REST and as gRPC, on one TLS port.
//!
//! A request waits unread in its connection until the scheduler has memory for it. It is then read
//! straight into tensors and answered from its outputs, so those are the only copies.

mod buffers;
mod caller;
mod catalog;
mod classes;
mod error;
mod grpc;
mod inference;
mod listening;
mod monitoring;
mod refusal;
mod reply;
mod rest;
mod scheduler;
mod streams;
mod terms;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use buffers::Buffers;
use catalog::Catalog;
use cloister_engine::{Isa, Memory};
use cloister_graph::Bytes;
use cloister_net::Listener;
use cloister_protocol::{Lease, Prover, ServiceId, Update};
use cloister_vault::{BlobStore, Digest};
use listening::Connections;
use monitoring::Metrics;
use terms::Terms;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;

use crate::scheduler::{Limits, Scheduler};

pub use error::Error;
pub use rest::accepts;

/// Between looks at the deployed files, for one that was missing, damaged or replaced.
const RETRY: Duration = Duration::from_secs(2);
/// Under the 30 seconds after which Kubernetes kills.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// What the host chooses.
pub struct ServerOptions {
    pub prover: Prover,
    pub keys: cloister_net::Endpoint,
    pub service: ServiceId,
    pub shelf: Arc<dyn BlobStore>,
    pub capacity: Capacity,
}

pub struct Capacity {
    pub budget: Bytes,
    pub threads: usize,
    /// The most requests that wait.
    pub queue: usize,
    pub isa: Isa,
    pub memory: Option<Arc<dyn Memory>>,
}

pub struct Server {
    shared: Arc<Shared>,
    lease: Lease,
    catalog: Catalog,
}

struct Shared {
    /// Replaced as a whole, so a certificate never runs ahead of the list of callers.
    terms: watch::Sender<Arc<Terms>>,
    scheduler: Arc<Scheduler>,
    metrics: Metrics,
    /// Each connection has a receiver.
    draining: watch::Sender<bool>,
    connections: Connections,
    buffers: Buffers,
}

impl Capacity {
    pub const USUAL_QUEUE: usize = 128;

    fn limits(self) -> Limits {
        let Self { budget, threads, queue, isa, memory } = self;
        Limits { budget, reserve: Buffers::of(budget, queue).reserve, threads, queue, isa, memory }
    }
}

impl Server {
    /// Gets the keys, finds each deployed model, authenticates it and checks that it fits.
    pub async fn open(
        ServerOptions { prover, keys, service, shelf, capacity }: ServerOptions,
    ) -> Result<Self, Error> {
        let buffers = Buffers::of(capacity.budget, capacity.queue);
        let scheduler = Arc::new(Scheduler::start(capacity.limits()).map_err(Error::Thread)?);
        shelf.list()?;
        let mut catalog = Catalog::new(shelf, scheduler.clone());
        let (lease, grant) = Lease::take(keys, service, prover).await?;
        let terms = Terms::granted(grant, None)?;
        catalog.open_all(&terms.models)?;
        let shared = Shared {
            buffers,
            terms: watch::Sender::new(Arc::new(terms)),
            scheduler,
            metrics: Metrics::new(),
            draining: watch::Sender::new(false),
            connections: Connections::new(),
        };
        Ok(Self { shared: Arc::new(shared), lease, catalog })
    }

    pub fn model_names(&self) -> Vec<String> {
        self.shared.terms().deployment.model_names()
    }

    /// Serves until `stopped`, and then finishes what it has taken on. `metrics` is a plain port for
    /// the host.
    pub async fn serve(
        self,
        listener: Listener,
        metrics: Option<Listener>,
        stopped: impl Future<Output = ()>,
    ) {
        let Self { shared, lease, catalog } = self;
        let (deployed, to_open) = mpsc::unbounded_channel();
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
            never = shared.follow(lease, deployed) => match never {},
            never = shared.open_new_models(catalog, to_open) => match never {},
        }
    }
}

impl Shared {
    fn terms(&self) -> Arc<Terms> {
        self.terms.borrow().clone()
    }

    fn is_ready(&self) -> bool {
        self.terms().is_ready() && !*self.draining.borrow()
    }

    async fn follow(&self, mut lease: Lease, deployed: UnboundedSender<Arc<Terms>>) -> Infallible {
        loop {
            let (update, old) = (lease.next().await, self.terms());
            let new = match update {
                Update::Granted(grant) => Terms::granted(*grant, Some(&old)),
                Update::Withdrawn(error) => Err(error.into()),
            };
            let new = new.unwrap_or_else(|error| {
                tracing::error!("serving nothing until the owner deploys again: {error}");
                old.withdrawn()
            });
            if new.deployment.version != old.deployment.version {
                tracing::info!(version = new.deployment.version, "taking up a new deployment");
            }
            self.terms.send_replace(Arc::new(new));
            let _ = deployed.send(self.terms());
        }
    }

    /// It passes over no deployment, since requests may wait for the models of each.
    async fn open_new_models(
        &self,
        catalog: Catalog,
        mut deployed: UnboundedReceiver<Arc<Terms>>,
    ) -> Infallible {
        let catalog = Arc::new(Mutex::new(catalog));
        loop {
            let next = tokio::time::timeout(RETRY, deployed.recv()).await.ok().flatten();
            let models = next.unwrap_or_else(|| self.terms()).models.clone();
            self.scheduler
                .retain(&Vec::from_iter(models.iter().map(|slot| Digest(slot.deployed.digest))));
            let catalog = catalog.clone();
            let refresh =
                move || catalog.lock().unwrap_or_else(PoisonError::into_inner).refresh(&models);
            let _ = tokio::task::spawn_blocking(refresh).await;
        }
    }
}
