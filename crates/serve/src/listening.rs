//! Accepting connections as memory allows, and making room for a client that waits.
//!
//! While one waits, each connection that has had a turn ends with its next answer. Those with an
//! open gRPC stream stay, unless they keep the others out: then the longest idle stream is ended.
//! Requests that wait behind slow uploads are refused in that case too.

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

use crate::Shared;
use crate::buffers::{CONNECTION_BYTES, HTTP_2_BYTES, STREAM_BYTES};
use crate::caller::Caller;
use crate::scheduler::{Priority, Reservation};

/// Well under the 1,024 files that a process may usually open.
const MAX_CONNECTIONS: usize = 640;
/// Requests on one connection of HTTP/2.
const MAX_STREAMS: u32 = 100;
/// How long a connection stays at least, so that handshakes are not all that a crowd gets.
const TURN: Duration = Duration::from_millis(200);
/// How long other connections get to end before a stream does.
const PATIENCE: Duration = Duration::from_millis(2500);
/// Between the ends of two streams.
const PAUSE: Duration = Duration::from_millis(25);

/// All connections of a server.
pub(crate) struct Connections {
    places: Arc<Semaphore>,
    /// Those that have an open stream.
    streaming: AtomicUsize,
    /// Those whose streams have been ended, and that are not closed yet.
    leaving: AtomicUsize,
    /// Whether a client or a request waits for some to end.
    crowded: watch::Sender<bool>,
    /// Streams wait for it between their messages, so it reaches the longest idle first.
    evicting: Notify,
    /// Ends the uploads of refused requests, once a client has waited long.
    cutting: Notify,
    /// Asks those of the moment to end, so that a balancer can place them anew.
    pub moving: Notify,
}

/// One connection.
#[derive(Default)]
pub(crate) struct Peer {
    /// Each request that has a place has a clone.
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
            places: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            streaming: AtomicUsize::new(0),
            leaving: AtomicUsize::new(0),
            crowded: watch::Sender::new(false),
            evicting: Notify::new(),
            cutting: Notify::new(),
            moving: Notify::new(),
        }
    }
}

impl Shared {
    /// Each connection has a task of its own, which outlives this. Further ones wait in the
    /// kernel's queue.
    pub(crate) async fn listen(self: &Arc<Self>, listener: Listener, router: Router) -> Infallible {
        let scheduler = &self.scheduler;
        let is_short = |wanted| move || (scheduler.is_short_of_buffers() == wanted).then_some(());
        let room = || {
            let place = self.connections.places.clone().try_acquire_owned().ok()?;
            Some((place, scheduler.buffer(CONNECTION_BYTES, Priority::Low)?))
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

    /// Ends when the connection of a refused request that is still being sent is needed.
    pub(crate) async fn cutting(self: Arc<Self>) {
        sleep(GRACE).await;
        self.connections.cutting.notified().await;
    }

    /// Ends connections until `check` gives something.
    async fn make_room<T>(&self, check: impl FnMut() -> Option<T>) -> T {
        let Connections { places, streaming, leaving, crowded, evicting, .. } = &self.connections;
        let ending = async {
            crowded.send_replace(true);
            let start = Instant::now();
            loop {
                let open = MAX_CONNECTIONS - places.available_permits();
                let [streaming, leaving] = [streaming, leaving].map(|count| count.load(Relaxed));
                let are_in_the_way = 2 * streaming > open || self.scheduler.is_short_of_buffers();
                let is_due =
                    streaming + leaving >= open || (are_in_the_way && start.elapsed() > PATIENCE);
                if is_due && leaving < CONNECTION_BYTES.0.div_ceil(HTTP_2_BYTES.0) {
                    evicting.notify_one();
                }
                if start.elapsed() > PATIENCE {
                    self.scheduler.shed_behind_slow_clients();
                    self.connections.cutting.notify_waiters();
                }
                sleep(PAUSE).await;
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
        (_place, room): (OwnedSemaphorePermit, Reservation),
        router: Router,
        mut draining: watch::Receiver<bool>,
    ) {
        let acceptor = self.terms().acceptor.clone();
        let opened = tokio::select! {
            biased;
            opened = acceptor.open(socket) => opened,
            () = async { until(&mut draining).await; sleep(GRACE).await } => None,
        };
        let Some((stream, certificate)) = opened else { return };
        let (peer, room) = (Arc::new(Peer::default()), Mutex::new(room));
        let crowded = async {
            sleep(TURN).await;
            until(&mut self.connections.crowded.subscribe()).await;
            while peer.streams.load(Relaxed) > 0 {
                sleep(GRACE).await;
                until(&mut self.connections.crowded.subscribe()).await;
            }
        };
        let unwanted = async {
            tokio::select! {
                () = crowded => {}
                () = self.connections.moving.notified() => {}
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
        let manners =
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
            () = connection::serve(stream, (router, caller), manners, unwanted, stopped) => {}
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

    /// Ends when the server wants the connection back. It is for the time between messages.
    pub async fn evicted(&self) -> Refusal {
        let Caller { shared, peer, .. } = &self.caller;
        let Connections { crowded, evicting, .. } = &shared.connections;
        let chosen = async {
            evicting.notified().await;
            // The call may have been left for a stream that was busy, and no longer be needed.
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

pub(crate) async fn until(flag: &mut watch::Receiver<bool>) {
    let _ = flag.wait_for(|is_set| *is_set).await;
}
