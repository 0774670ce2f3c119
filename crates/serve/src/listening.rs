//! Accepting connections as memory allows, and making room for a client that waits.
//!
//! While a client waits, each connection older than [`MIN_LIFETIME`] closes after its next answer.
//! Connections with an open gRPC stream stay, unless they keep the others out. The stream that has
//! been idle longest is then evicted.
//! Requests that wait behind slow uploads are also refused when they keep others out.

use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::http::Version;
use cloister_graph::Bytes;
use cloister_net::connection::{self, ConnectionOptions, GRACE};
use cloister_net::{Listener, Stream};
use cloister_protocol::inference::Refusal;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep};

use crate::ServerState;
use crate::buffers::{CONNECTION_BYTES, HTTP_2_BYTES, STREAM_BYTES};
use crate::caller::Caller;
use crate::scheduler::{Priority, Reservation};

/// Well under the 1,024 files that a process may usually open.
const MAX_CONNECTIONS: usize = 640;
/// The most requests at once on one HTTP/2 connection.
const MAX_STREAMS: u32 = 100;
/// A connection is kept at least this long, or a crowd of clients would get nothing but handshakes.
const MIN_LIFETIME: Duration = Duration::from_millis(200);
/// How long other connections get to close before a stream is evicted.
const EVICTION_DELAY: Duration = Duration::from_millis(2500);
/// The time between two evictions.
const EVICTION_INTERVAL: Duration = Duration::from_millis(25);

/// All connections of a server.
pub(crate) struct Connections {
    permits: Arc<Semaphore>,
    /// How many connections have an open stream.
    streaming: AtomicUsize,
    /// How many connections have been evicted but are not closed yet.
    leaving: AtomicUsize,
    /// Whether a client or a request is waiting for connections to close.
    crowded: watch::Sender<bool>,
    /// Streams wait on this between their messages, so it wakes the longest idle one first.
    evicting: Notify,
    /// Ends the uploads of refused requests, once a client has waited long.
    cutting: Notify,
    /// Asks the current connections to close, so that a load balancer can place them anew.
    pub rebalancing: Notify,
}

/// The state of one connection.
#[derive(Default)]
pub(crate) struct Peer {
    /// Each admitted request holds a clone, so the strong count tells whether there are any.
    pub requests: Arc<()>,
    streams: AtomicUsize,
    evicted: watch::Sender<bool>,
}

/// A gRPC stream, which counts as open until this is dropped.
pub(crate) struct OpenStream {
    caller: Caller,
    _room: Reservation,
}

impl Connections {
    pub fn new() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            streaming: AtomicUsize::new(0),
            leaving: AtomicUsize::new(0),
            crowded: watch::Sender::new(false),
            evicting: Notify::new(),
            cutting: Notify::new(),
            rebalancing: Notify::new(),
        }
    }
}

impl ServerState {
    /// Accepts connections while there is room, and leaves the others in the kernel's backlog. Each
    /// gets a task of its own, which outlives this future.
    pub(crate) async fn listen(self: &Arc<Self>, listener: Listener, router: Router) -> Infallible {
        let scheduler = &self.scheduler;
        let is_short = |wanted| move || (scheduler.is_short_of_buffers() == wanted).then_some(());
        let room = || {
            let permit = self.connections.permits.clone().try_acquire_owned().ok()?;
            Some((permit, scheduler.buffer(CONNECTION_BYTES, Priority::Low)?))
        };
        loop {
            let mut next = std::pin::pin!(listener.next());
            let socket = loop {
                tokio::select! {
                    (socket, _) = &mut next => break socket,
                    () = scheduler.until(is_short(true)) => self.make_room(is_short(false)).await,
                }
            };
            let (room, draining) = (self.make_room(room).await, self.draining.subscribe());
            tokio::spawn(self.clone().connection(socket, room, router.clone(), draining));
        }
    }

    /// Completes when the server needs the connection of a refused request that is still uploading.
    pub(crate) async fn cutting(self: Arc<Self>) {
        sleep(GRACE).await;
        self.connections.cutting.notified().await;
    }

    /// Closes connections until `check` returns a value.
    async fn make_room<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        let Connections { permits, streaming, leaving, crowded, evicting, .. } = &self.connections;
        let ending = async {
            crowded.send_replace(true);
            let start = Instant::now();
            loop {
                let open = MAX_CONNECTIONS - permits.available_permits();
                let [streaming, leaving] = [streaming, leaving].map(|count| count.load(Relaxed));
                let are_in_the_way = 2 * streaming > open || self.scheduler.is_short_of_buffers();
                let is_due = streaming + leaving >= open
                    || (are_in_the_way && start.elapsed() > EVICTION_DELAY);
                if is_due && leaving < CONNECTION_BYTES.0.div_ceil(HTTP_2_BYTES.0) {
                    evicting.notify_one();
                }
                if start.elapsed() > EVICTION_DELAY {
                    self.scheduler.shed_behind_slow_clients();
                    self.connections.cutting.notify_waiters();
                }
                sleep(EVICTION_INTERVAL).await;
            }
        };
        let found = tokio::select! {
            biased;
            found = self.scheduler.until(check) => found,
            never = ending => never,
        };
        crowded.send_if_modified(std::mem::take);
        found
    }

    async fn connection(
        self: Arc<Self>,
        socket: Stream,
        (_permit, room): (OwnedSemaphorePermit, Reservation),
        router: Router,
        mut draining: watch::Receiver<bool>,
    ) {
        let acceptor = self.active().acceptor.clone();
        let opened = tokio::select! {
            biased;
            opened = acceptor.open(socket) => opened,
            () = async { until(&mut draining).await; sleep(GRACE).await } => None,
        };
        let Some((stream, certificate)) = opened else { return };
        let (peer, room) = (Arc::new(Peer::default()), Mutex::new(room));
        let crowded = async {
            sleep(MIN_LIFETIME).await;
            until(&mut self.connections.crowded.subscribe()).await;
            while peer.streams.load(Relaxed) > 0 {
                sleep(GRACE).await;
                until(&mut self.connections.crowded.subscribe()).await;
            }
        };
        let unwanted = async {
            tokio::select! {
                () = crowded => {}
                () = self.connections.rebalancing.notified() => {}
            }
        };
        let stopped = async {
            let mut evicted = peer.evicted.subscribe();
            tokio::select! {
                () = until(&mut draining) => {}
                () = until(&mut evicted) => {}
            }
        };
        let on_request = &|version| {
            if version == Version::HTTP_2 {
                room.lock().unwrap_or_else(PoisonError::into_inner).shrink(HTTP_2_BYTES);
            }
        };
        let options =
            ConnectionOptions { window: self.buffers.window, streams: MAX_STREAMS, on_request };
        let caller = Caller { shared: self.clone(), certificate, peer: peer.clone() };
        let stream = self.metrics.timed(stream);
        // A client that is idle may never answer the ping that ends a connection of HTTP/2.
        let (leaving, mut is_leaving) = (&self.connections.leaving, false);
        let cut = async {
            until(&mut peer.evicted.subscribe()).await;
            leaving.fetch_add(1, Relaxed);
            is_leaving = true;
            let mut was_busy = true;
            while std::mem::replace(&mut was_busy, peer.is_busy()) || was_busy {
                sleep(GRACE).await;
            }
        };
        tokio::select! {
            () = connection::serve(stream, (router, caller), options, unwanted, stopped) => {}
            () = cut => {}
        }
        leaving.fetch_sub(is_leaving.into(), Relaxed);
    }
}

impl Peer {
    /// Whether a request is being read, run or answered.
    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.requests) > 1
    }
}

impl OpenStream {
    pub fn new(caller: Caller) -> Result<Self, Refusal> {
        let Caller { shared, peer, .. } = &caller;
        let is_first = peer.streams.load(Relaxed) == 0;
        let priority = if is_first { Priority::High } else { Priority::Low };
        let room = shared.scheduler.buffer(Bytes(STREAM_BYTES), priority);
        let room = room.ok_or_else(Refusal::overloaded)?;
        if peer.streams.fetch_add(1, Relaxed) == 0 {
            shared.connections.streaming.fetch_add(1, Relaxed);
        }
        Ok(Self { caller, _room: room })
    }

    /// Completes when the server wants the connection back. Await it only between messages.
    pub async fn evicted(&self) -> Refusal {
        let Caller { shared, peer, .. } = &self.caller;
        let Connections { crowded, evicting, .. } = &shared.connections;
        let chosen = async {
            evicting.notified().await;
            // The notification may date from when all streams were busy, and no longer apply.
            while !*crowded.borrow() {
                evicting.notified().await;
            }
        };
        let mut evicted = peer.evicted.subscribe();
        tokio::select! {
            () = until(&mut evicted) => {}
            () = chosen => drop(peer.evicted.send_replace(true)),
        }
        Refusal::unavailable(
            "the server needs this connection's memory for other clients; open the stream again, \
             or call through `cloister proxy`, whose streams stay open",
        )
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        if self.caller.peer.streams.fetch_sub(1, Relaxed) == 1 {
            self.caller.shared.connections.streaming.fetch_sub(1, Relaxed);
        }
    }
}

/// Waits until `flag` is true, or its sender is gone.
pub(crate) async fn until(flag: &mut watch::Receiver<bool>) {
    let _ = flag.wait_for(|is_set| *is_set).await;
}
