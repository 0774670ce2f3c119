//! The model server: the Open Inference Protocol (KServe v2) over HTTPS.
//!
//! One request at a time holds the whole budget. It is read, run and answered as streams, so that
//! its tensors are the only copies; others wait, unread, in their connections.

mod catalog;
mod error;
mod inference;
mod monitoring;
pub mod protocol;
mod routes;
mod terms;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use catalog::Catalog;
use cloister_engine::Runner;
use cloister_keys::{Lease, Prover, ServiceId, Update, https};
use cloister_platform::{Listener, Stream};
use cloister_vault::Shelf;
pub use error::Error;
pub use inference::accepts;
use terms::Terms;
use tokio::sync::{Mutex, watch};

/// With each one's buffers, it bounds what they take outside the memory budget.
const MAX_CONNECTIONS: usize = 128;
/// Between looks for a deployed file that is not there yet.
const RETRY: Duration = Duration::from_secs(2);

/// What the host chooses.
pub struct Launch {
    pub prover: Prover,
    pub keys: https::Endpoint,
    pub service: ServiceId,
    pub shelf: Arc<dyn Shelf>,
    pub runner: Runner,
}

pub struct Server {
    shared: Arc<Shared>,
    lease: Lease,
    catalog: Catalog,
}

struct Shared {
    /// Replaced as a whole, so a certificate never runs ahead of the list of callers.
    terms: watch::Sender<Arc<Terms>>,
    /// Its queue is fair.
    runner: Arc<Mutex<Runner>>,
}

impl Server {
    /// Gets the keys, finds each deployed model, authenticates it and checks that it fits.
    pub async fn open(
        Launch { prover, keys, service, shelf, mut runner }: Launch,
    ) -> Result<Self, Error> {
        let catalog = Catalog { shelf, budget: runner.budget() };
        catalog.shelf.list()?;
        let (lease, grant) = Lease::take(keys, service, prover).await?;
        let terms = Terms::granted(grant, None)?;
        catalog.open_all(&terms.models, &mut runner)?;
        let (terms, runner) = (watch::Sender::new(Arc::new(terms)), Arc::new(Mutex::new(runner)));
        Ok(Self { shared: Arc::new(Shared { terms, runner }), lease, catalog })
    }

    pub fn model_names(&self) -> Vec<String> {
        self.shared.terms().models.iter().map(|slot| slot.deployed.name.clone()).collect()
    }

    /// Serves until the future is dropped. `metrics` is a plain port for the host.
    pub async fn serve(self, listener: Listener, metrics: Option<Listener>) -> Infallible {
        let Self { shared, lease, catalog } = self;
        let connection = |socket| shared.clone().connection(socket);
        tokio::select! {
            never = https::accept(listener, MAX_CONNECTIONS, connection) => never,
            never = monitoring::serve(metrics, shared.clone()) => never,
            never = shared.follow(lease) => never,
            never = shared.open_new_models(catalog) => never,
        }
    }
}

impl Shared {
    fn terms(&self) -> Arc<Terms> {
        self.terms.borrow().clone()
    }

    async fn connection(self: Arc<Self>, socket: Stream) {
        let acceptor = self.terms().acceptor.clone();
        if let Some((stream, certificate)) = acceptor.open(socket).await {
            https::answer(stream, routes::router(self, certificate)).await;
        }
    }

    async fn follow(&self, mut lease: Lease) -> Infallible {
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
                tracing::info!("taking up version {}", new.deployment.version);
            }
            self.terms.send_replace(Arc::new(new));
        }
    }

    async fn open_new_models(&self, catalog: Catalog) -> Infallible {
        let mut changes = self.terms.subscribe();
        loop {
            let models = changes.borrow_and_update().models.clone();
            if models.is_empty() {
                // Gives up the pool, and with it the last of the weights.
                let _ = self.runner.lock().await.make_room(catalog.budget);
            }
            for slot in models.iter().filter(|slot| slot.served().is_none()) {
                let (catalog, models, slot) = (catalog.clone(), models.clone(), slot.clone());
                let _ = tokio::task::spawn_blocking(move || catalog.retry(&slot, &models)).await;
            }
            drop(models);
            let _ = tokio::time::timeout(RETRY, changes.changed()).await;
        }
    }
}
