//! The audit log of one server. An answer waits here until its record is stored.
//!
//! One task writes. All records that arrive during a write go into the next, so the number of
//! writes does not grow with the load.

mod folder;
mod queue;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use cloister_net::FailureLog;
use cloister_protocol::audit::{Call, Event, LogWriter};
use cloister_protocol::inference::Refusal;
use cloister_protocol::reports::{LogNumber, LogPosition};
use cloister_protocol::{CallerId, LogPiece, LogStore};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

pub use self::folder::LogFolder;
use self::queue::Queue;
use crate::ServerState;
use crate::deployment::ActiveDeployment;

/// How long an answer waits for its record.
const STORE_LIMIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);
/// A write may fail or hang for this long before calls are refused without trying.
const FAILURE_GRACE: Duration = Duration::from_secs(5);
/// Old segments can be archived, so a server begins a new one at this age or size.
const SEGMENT_AGE: Duration = Duration::from_secs(24 * 60 * 60);
const SEGMENT_BYTES: u64 = 32 << 20;

pub(crate) const NO_STORE: &str = "the owner requires an audit log, and this server has no place \
                                   for one; its host must start it with --audit DIR or URL";
const NOT_STORED: &str = "the server cannot store its audit log, and answers nobody until it can";

pub(crate) struct AuditLog {
    store: Option<Arc<dyn LogStore>>,
    queue: Mutex<Queue>,
    wake: Notify,
    state: watch::Sender<LogState>,
}

#[derive(Default)]
struct LogState {
    /// `None` until the first header is stored.
    position: Option<LogPosition>,
    /// Until the key service has numbered the log, its loss could go unnoticed.
    number: Option<LogNumber>,
    stalled_since: Option<Instant>,
}

struct OpenSegment {
    writer: LogWriter,
    deployment: u64,
    begun: Instant,
}

impl AuditLog {
    pub fn new(store: Option<Arc<dyn LogStore>>) -> Self {
        let (queue, state) = (Mutex::new(Queue::new()), watch::Sender::default());
        Self { store, queue, wake: Notify::new(), state }
    }

    /// Says why no record could be stored now, if that is so.
    pub fn check(&self) -> Result<(), &'static str> {
        match self.state.borrow().stalled_since {
            _ if self.store.is_none() => Err(NO_STORE),
            Some(since) if since.elapsed() > FAILURE_GRACE => Err(NOT_STORED),
            _ => Ok(()),
        }
    }

    /// Refuses an anonymous caller of a public service once the disk is nearly full.
    pub fn check_room_for(&self, caller: &CallerId) -> Result<(), &'static str> {
        if *caller == CallerId::Anonymous && self.is_nearly_full() {
            self.change(Queue::skip);
            return Err("the audit log's disk is nearly full, so only invited clients may call");
        }
        Ok(())
    }

    /// Returns once the record of a call that has run is stored.
    pub async fn store(&self, call: Call) -> Result<(), Refusal> {
        let stored = async {
            let mut state = self.state.subscribe();
            state.wait_for(|state| state.number.is_some()).await.ok()?;
            let (sender, receiver) = oneshot::channel();
            self.change(|queue| queue.push(Event::Call(call), Some(sender)));
            receiver.await.ok()
        };
        let stored = timeout(STORE_LIMIT, stored).await.ok().flatten();
        stored.ok_or_else(|| Refusal::unavailable(NOT_STORED))
    }

    /// Records a call that got no answer, without waiting.
    pub fn note(&self, call: Call) {
        if self.store.is_some() {
            let is_full = self.is_nearly_full();
            self.change(|queue| queue.push_refusal(call, is_full));
        }
    }

    pub fn position(&self) -> Option<LogPosition> {
        self.state.borrow().position
    }

    pub fn is_numbered(&self) -> bool {
        self.state.borrow().number.is_some()
    }

    pub fn set_number(&self, number: LogNumber) {
        if self.state.borrow().number != Some(number) {
            self.change(|queue| queue.push(Event::Registered(number), None));
            self.state.send_modify(|state| state.number = Some(number));
        }
    }

    /// Has the writer store what is queued, add the last record and end.
    pub fn close(&self) {
        self.change(Queue::close);
    }

    fn is_nearly_full(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.is_nearly_full())
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        change(&mut self.queue());
        self.wake.notify_one();
    }

    /// Stores `piece`, however long that takes: a log has no gaps.
    async fn append(&self, store: &dyn LogStore, piece: LogPiece, position: LogPosition) {
        self.persist(|| store.append(piece.clone())).await;
        self.state.send_modify(|state| state.position = Some(position));
    }

    /// An attempt that hangs counts like one that fails.
    fn set_stalled(&self, is_stalled: bool) {
        self.state.send_if_modified(|state| {
            state.stalled_since =
                is_stalled.then(|| state.stalled_since.unwrap_or_else(Instant::now));
            false
        });
    }

    async fn persist<T, F>(&self, attempt: impl Fn() -> F) -> T
    where
        F: Future<Output = Result<T, cloister_protocol::Error>>,
    {
        let mut failures = FailureLog::default();
        loop {
            self.set_stalled(true);
            let done = attempt().await;
            failures
                .note(done.as_ref().err().map(|it| format!("cannot write the audit log: {it}")));
            self.set_stalled(done.is_err());
            match done {
                Ok(value) => return value,
                Err(_) => sleep(RETRY).await,
            }
        }
    }
}

impl ServerState {
    /// Writes the log until it is closed.
    pub(crate) async fn write_audit_log(self: Arc<Self>) {
        let (log, mut deployments) = (&self.audit, self.active.subscribe());
        let Some(store) = log.store.as_deref() else { return };
        let mut segment: Option<OpenSegment> = None;
        loop {
            // Before each write, so that no record is encrypted to an owner who is dismissed.
            let active = deployments.borrow_and_update().clone();
            let is_current = |open: &OpenSegment| {
                open.deployment == active.deployment.version
                    && open.begun.elapsed() < SEGMENT_AGE
                    && open.writer.segment_bytes() < SEGMENT_BYTES
            };
            if active.deployment.audit && !segment.as_ref().is_some_and(is_current) {
                let Some(next) = self.begin_segment(store, segment.as_ref(), &active).await else {
                    continue;
                };
                segment = Some(next);
                continue;
            }
            drop(active);
            let (batch, is_closed, summary_due) = log.queue().take();
            if let Some(OpenSegment { writer, .. }) = segment.as_mut().filter(|_| !batch.is_empty())
            {
                let piece = writer.append(batch.iter().map(|(entry, _)| entry));
                log.append(store, piece, LogPosition { records: writer.records(), is_closed })
                    .await;
                batch.into_iter().filter_map(|(_, waiting)| waiting).for_each(|it| _ = it.send(()));
            } else if !is_closed {
                tokio::select! {
                    () = log.wake.notified() => {}
                    _ = deployments.changed() => {}
                    () = sleep(summary_due) => {}
                }
            }
            if is_closed {
                return;
            }
        }
    }

    /// Gives `None` if the deployment has changed before evidence could be made for it.
    async fn begin_segment(
        &self,
        store: &dyn LogStore,
        previous: Option<&OpenSegment>,
        active: &Arc<ActiveDeployment>,
    ) -> Option<OpenSegment> {
        let mut deployments = self.active.subscribe();
        let attested = tokio::select! {
            biased;
            attested = self.audit.persist(|| self.attested_signer(active)) => attested,
            _ = deployments.wait_for(|now| !Arc::ptr_eq(now, active)) => {
                self.audit.set_stalled(false);
                return None;
            }
        };
        let (previous, signer) = (previous.map(|it| &it.writer), (self.signer.clone(), attested));
        let (writer, header) =
            LogWriter::begin(previous, signer, &active.deployment, SystemTime::now().into());
        let position = LogPosition { records: writer.records(), is_closed: false };
        self.audit.append(store, header, position).await;
        Some(OpenSegment { writer, deployment: active.deployment.version, begun: Instant::now() })
    }
}
