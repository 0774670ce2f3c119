//! Connecting a worker to its two neighbours.
//!
//! Each rank has a TLS key that is derived from the order's own key, which the key service releases
//! only to attested code. A handshake therefore proves the peer's code, its run and its rank.

use std::collections::{BTreeSet, VecDeque};
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use cloister_net::{
    Endpoint, Error as NetError, Link, LinkAcceptor, LinkConnector, LinkKey, Listener, Network,
    jittered,
};
use cloister_vault::Key;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, interval_at, sleep};

use super::Peers;
use crate::{ARITHMETIC, Error, Worker};

/// The version of the messages between workers.
const VERSION: u32 = 1;
/// The most handshakes at once. A further one ends the oldest, so idle connections block nobody.
const HANDSHAKES: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const REMIND_EVERY: Duration = Duration::from_secs(30);
const HINT: &str = "all workers need the same run file, release and list of peers";

/// A worker's two links.
pub(super) struct Neighbours {
    pub previous: Link,
    pub next: Link,
}

/// What a worker needs to reach its neighbours.
pub(super) struct Meeting {
    pub worker: Worker,
    network: Network,
    listener: Listener,
    acceptor: LinkAcceptor,
    next: Endpoint,
    connector: LinkConnector,
}

/// The connections that have yet to prove who they are.
#[derive(Default)]
struct Handshakes {
    running: JoinSet<Result<Link, NetError>>,
    by_age: VecDeque<AbortHandle>,
    /// Each cause is logged once, so that strangers cannot flood the log.
    logged: BTreeSet<String>,
}

impl Meeting {
    /// Binds this worker's port. All workers of the order, and nobody else, have `secret`.
    pub async fn open(
        peers: &Peers,
        worker: Worker,
        secret: &Key,
        network: Network,
    ) -> Result<Self, Error> {
        let [previous, own, next] = [worker.previous(), worker.rank, worker.next()].map(|rank| {
            let place = [rank, worker.count].map(|number| (number as u64).to_le_bytes());
            LinkKey::from_seed(
                secret.derive("cloister/ring/v1/worker", place.as_flattened()).expose(),
            )
        });
        // Two releases may order a step's messages differently, even if their sums are the same.
        let protocol =
            format!("cloister-ring/{VERSION}/{ARITHMETIC}/{}", env!("CARGO_PKG_VERSION"));
        let listener = cloister_net::listen(&network, &peers.listen()?).await;
        let listener = listener.map_err(cloister_protocol::Error::from)?;
        tracing::info!(
            "worker {} of {} listens on {}",
            worker.rank,
            worker.count,
            listener.address
        );
        Ok(Self {
            worker,
            network,
            listener,
            acceptor: LinkAcceptor::new(&own, &previous, protocol.as_bytes()),
            next: peers.endpoint(worker.next())?,
            connector: LinkConnector::new(&own, &next, protocol.as_bytes()),
        })
    }

    /// Waits until both links are up. If one breaks meanwhile, only that one is replaced: dropping
    /// both would send a wave of reconnections round the ring.
    pub async fn neighbours(&self) -> Neighbours {
        let (mut previous, mut next, mut handshakes) = (None, None, Handshakes::default());
        let (mut arrival, mut dialing) = (pin!(self.listener.next()), pin!(self.dial()));
        let mut reminder = interval_at(Instant::now() + REMIND_EVERY, REMIND_EVERY);
        loop {
            tokio::select! {
                (socket, _) = &mut arrival => {
                    let acceptor = self.acceptor.clone();
                    handshakes.start(async move { acceptor.open(socket).await });
                    arrival.set(self.listener.next());
                }
                link = handshakes.next() => previous = Some(link),
                link = &mut dialing, if next.is_none() => next = Some(link),
                () = broken(&mut previous) => previous = None,
                () = broken(&mut next) => {
                    next = None;
                    dialing.set(self.dial());
                }
                _ = reminder.tick() => {
                    let Self { worker, .. } = self;
                    let rank = if next.is_none() { worker.next() } else { worker.previous() };
                    tracing::warn!("still waiting for worker {rank}");
                }
            }
            match (previous, next) {
                (Some(previous), Some(next)) => return Neighbours { previous, next },
                partial => (previous, next) = partial,
            }
        }
    }

    /// Keeps trying to connect to the next worker.
    async fn dial(&self) -> Link {
        let (mut pause, mut logged) = (FIRST_PAUSE, String::new());
        let name = format!("worker {} at {}", self.worker.next(), self.next.authority());
        loop {
            // The first pause lets the news of a broken ring reach the others.
            sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            let problem = match self.connector.open(&self.network, &self.next).await {
                Ok(link) => return link,
                Err(NetError::Untrusted(cause)) => format!("refused {name}: {cause}; {HINT}"),
                Err(cause) => format!("waiting for {name}: {cause}"),
            };
            if problem != logged {
                tracing::warn!("{problem}");
                logged = problem;
            }
        }
    }
}

impl Handshakes {
    fn start(&mut self, handshake: impl Future<Output = Result<Link, NetError>> + Send + 'static) {
        self.by_age.retain(|task| !task.is_finished());
        if self.by_age.len() == HANDSHAKES
            && let Some(oldest) = self.by_age.pop_front()
        {
            oldest.abort();
        }
        self.by_age.push_back(self.running.spawn(handshake));
    }

    /// The next connection that proves to be from the previous worker.
    async fn next(&mut self) -> Link {
        loop {
            match self.running.join_next().await {
                Some(Ok(Ok(link))) => return link,
                Some(Ok(Err(NetError::Untrusted(cause)))) if self.logged.insert(cause.clone()) => {
                    tracing::warn!("refused a connection: {cause}");
                }
                Some(_) => {}
                None => pending().await,
            }
        }
    }
}

async fn broken(link: &mut Option<Link>) {
    match link {
        Some(link) => drop(link.broken().await),
        None => pending().await,
    }
}
