//! The ring over TLS. The training thread drives the sockets itself, so no other thread competes
//! for its core. While the ring stands, nobody accepts connections, and strangers cost nothing.

use std::time::Duration;

use cloister_net::Network;
use cloister_vault::Key;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, timeout, timeout_at};

use super::meeting::{Meeting, Neighbours};
use super::{Peers, agreement};
use crate::{Error, Ring, Worker};

/// A worker's connections. After any error it has left the ring, and must join it again.
pub(crate) struct Links {
    neighbours: Option<Neighbours>,
    meeting: Meeting,
    /// How long to wait for the others when they may have finished.
    patience: Duration,
    /// How long a neighbour may be silent. It doubles whenever it runs out, so that a run whose
    /// steps are slower still makes progress.
    silence: Duration,
    runtime: Runtime,
}

impl Links {
    /// Binds this worker's port. All workers of the order, and nobody else, have `secret`.
    pub fn open(
        peers: &Peers,
        worker: Worker,
        secret: &Key,
        network: Network,
    ) -> Result<Self, Error> {
        // The one further thread resolves host names.
        let runtime = Builder::new_current_thread().max_blocking_threads(1).enable_all().build();
        let runtime = runtime.map_err(|cause| {
            cloister_protocol::Error::Network(format!("cannot use the network: {cause}"))
        })?;
        let meeting = runtime.block_on(Meeting::open(peers, worker, secret, network))?;
        let (patience, silence) = (peers.timeout, peers.timeout);
        Ok(Self { neighbours: None, meeting, patience, silence, runtime })
    }

    pub(super) fn worker(&self) -> Worker {
        self.meeting.worker
    }

    pub(super) fn is_joined(&self) -> bool {
        self.neighbours.is_some()
    }

    /// Waits until all workers are in the ring. Returns `false` if it `may_give_up`, and has.
    pub(super) fn join(&mut self, may_give_up: bool) -> bool {
        let deadline = may_give_up.then(|| Instant::now() + self.patience);
        let silence = self.silence;
        while !self.is_joined() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            self.neighbours = self.runtime.block_on(async {
                match deadline {
                    Some(deadline) => timeout_at(deadline, self.meeting.neighbours()).await.ok(),
                    None => Some(self.meeting.neighbours().await),
                }
            });
            if self.is_joined()
                && let Err(cause) = agreement::barrier(self.worker(), self)
            {
                tracing::warn!("the ring is not complete yet: {cause}");
                // A worker that is missing says nothing about how long a step takes.
                self.silence = silence;
            }
        }
        self.is_joined()
    }

    /// Closes both links, which tells the neighbours, who tell theirs.
    pub(super) fn leave(&mut self) {
        self.neighbours = None;
    }

    /// Runs `transfer`, which waits for worker `rank`. Its error names the worker that was lost.
    fn run(
        &mut self,
        rank: usize,
        transfer: impl AsyncFnOnce(&mut Neighbours) -> Result<(), (usize, cloister_net::Error)>,
    ) -> Result<(), Error> {
        let (limit, neighbours) = (self.silence, self.neighbours.as_mut());
        let neighbours = neighbours.ok_or_else(|| Error::PeerLost("the ring is broken".into()))?;
        let cause =
            match self.runtime.block_on(async { timeout(limit, transfer(neighbours)).await }) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err((rank, cause))) => format!("lost the link with worker {rank}: {cause}"),
                Err(_) => {
                    self.silence = limit.saturating_mul(2);
                    format!("worker {rank} was silent for {limit:?}")
                }
            };
        self.leave();
        Err(Error::PeerLost(cause))
    }
}

impl Ring for Links {
    fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let to = self.worker().next();
        self.run(to, async |links| links.next.send(bytes).await.map_err(|cause| (to, cause)))
    }

    fn receive(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let (from, to) = (self.worker().previous(), self.worker().next());
        self.run(from, async |Neighbours { previous, next }| {
            tokio::select! {
                biased;
                received = previous.receive(bytes) => received.map_err(|cause| (from, cause)),
                cause = next.broken() => Err((to, cause)),
            }
        })
    }
}
