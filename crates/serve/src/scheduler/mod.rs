//! Runs the requests of many models within one memory budget, on a few cores.
//!
//! ```text
//! enter ──────▶ claim ─────────▶ run ─────────────────────────────▶ RunResult
//! a place in    memory for the   waits for a core and a pool, and   holds the outputs'
//! the queue     inputs, in turn  is batched with like requests      memory until dropped
//! ```
//!
//! `queue` decides who goes next, `memory` and `allocations` track where the budget is, `plans`
//! caches plans, and `worker` runs them. A language model's request is a `generation` instead, which
//! stays in the queue from step to step, and may leave its cache in `histories`.
//!
//! The *allowance* is the 16 MiB that the process may take beyond its budget. The *reserve* is the
//! part of the budget that is set aside for the buffers of connections.

mod allocations;
mod generation;
#[cfg(test)]
mod generation_tests;
mod histories;
mod memory;
mod plans;
mod queue;
#[cfg(test)]
mod tests;
mod worker;

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cloister_engine::{Error, Isa, Memory, Model, Pool, TensorType, trim_heap};
use cloister_generate::{Footprint, Generator};
use cloister_graph::{Bytes, Tensor, View};
use cloister_kernels::ThreadPool;
use cloister_vault::Digest;
use tokio::sync::{Notify, oneshot};

pub(crate) use self::generation::{EVENT_BYTES, Progress, TokenStream};
pub(crate) use self::memory::moved_to_reserve;
use self::queue::{Job, Queue};

/// The server's [`Capacity`](crate::Capacity), and the reserve that follows from it.
#[derive(Clone)]
pub(crate) struct Limits {
    pub budget: Bytes,
    /// The part of the budget that is left to [`Reservation`]s, unless a request cannot run without
    /// it.
    pub reserve: Bytes,
    pub threads: usize,
    /// The most requests that wait, beside one for each thread.
    pub queue: usize,
    pub isa: Isa,
    pub memory: Option<Arc<dyn Memory>>,
}

/// The queue and its worker threads, which end when this is dropped.
pub(crate) struct Scheduler(Arc<SchedulerState>);

/// A request's place in the queue. Dropping it withdraws the request, even from a run.
pub(crate) struct Ticket {
    shared: Arc<SchedulerState>,
    number: u64,
}

/// Memory that the caller uses beside tensors, such as a connection's. It counts until dropped.
pub(crate) struct Reservation {
    shared: Arc<SchedulerState>,
    bytes: usize,
}

/// Decides who is refused first when places in the queue or memory for buffers run short.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Priority {
    /// Leaves an eighth of the places and a quarter of the buffer memory to the others.
    Low,
    /// Leaves an eighth of each.
    Normal,
    /// May take all that is left.
    High,
}

/// Why a request has no outputs.
#[derive(Clone, Debug)]
pub(crate) enum RunError {
    /// The request was dropped because it was in the way of one that had waited longer.
    Shed,
    /// Planning or running failed.
    Engine(Arc<Error>),
    /// A worker panicked.
    Internal,
}

/// A request's outputs, which count against the budget until this is dropped.
pub(crate) struct RunResult {
    outcome: Outcome,
    // Fields are dropped in order, so the memory is freed before it counts as free.
    ticket: Ticket,
}

/// A snapshot for the metrics.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Requests that have a place and do not run: they are waiting, being read or being answered.
    pub waiting: usize,
    pub running: usize,
    /// The inputs and outputs of those requests.
    pub tensors: Bytes,
    /// Pools and inputs of running requests, KV caches, and pools that are kept for reuse.
    pub working: Bytes,
    /// Weights that stay decrypted between runs.
    pub resident: Bytes,
}

struct Outcome {
    outputs: Outputs,
    fault: Option<cloister_graph::Error>,
    waited: Duration,
    ran: Duration,
    batch: usize,
}

enum Outputs {
    Copied(Vec<Tensor>),
    /// Outputs that are too large to copy stay in their pool, which is shrunk to fit them.
    Pooled(Pool, Vec<(Range<usize>, TensorType)>),
}

struct SchedulerState {
    limits: Limits,
    queue: Mutex<Queue>,
    /// Wakes the workers when the queue changes.
    changed: Condvar,
    /// Wakes the tasks in [`Scheduler::until`] when the queue changes.
    observers: Notify,
    /// The threads for a request that runs on all cores.
    thread_pool: Mutex<ThreadPool>,
}

impl Scheduler {
    pub fn start(limits: Limits) -> std::io::Result<Self> {
        let (queue, thread_pool) =
            (Mutex::new(Queue::new(&limits)), Mutex::new(ThreadPool::new(limits.threads)));
        let scheduler = Self(Arc::new(SchedulerState {
            limits,
            queue,
            changed: Condvar::new(),
            observers: Notify::new(),
            thread_pool,
        }));
        for _ in 0..scheduler.0.limits.threads {
            let shared = scheduler.0.clone();
            std::thread::Builder::new()
                .name("worker".into())
                .spawn(move || worker::work(&shared))?;
        }
        Ok(scheduler)
    }

    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// Starts counting the model's description against the budget. If the shapes of its inputs are
    /// known, also checks that the model fits. A language model gets its generator.
    pub fn register(&self, model: &Arc<Model>) -> Result<Option<Arc<Generator>>, Error> {
        let Limits { budget, threads, .. } = self.0.limits;
        if let Some(language) = &model.description().language {
            let planned = Footprint::plan((model.outline(), threads), language, budget)?;
            let shortest = language.shortest_conversation();
            let bytes = self.0.lock().memory.admit(model, (planned.1, shortest))?;
            let generator = Arc::new(Generator::with_plan(model.clone(), planned)?);
            trim_heap();
            self.0.change(|queue| queue.memory.register_generator(&generator, bytes));
            return Ok(Some(generator));
        }
        self.0.change(|queue| queue.memory.register(model));
        let Some(shapes) = model.description().sample().certain() else { return Ok(None) };
        let plan = plans::make(model, &shapes, (self.0.limits.isa, 1), (budget, self.room()))?;
        self.0.change(|queue| queue.insert_plan(model.digest(), 1, plan));
        Ok(None)
    }

    /// The bytes of the budget that the open models do not take for good.
    pub fn room(&self) -> usize {
        self.0.lock().memory.room()
    }

    /// Forgets all models but these, except for those that a request still uses.
    pub fn retain(&self, models: &[Digest]) {
        self.0.change(|queue| queue.retain(models));
    }

    /// `None` if the queue has no place for a request of that priority.
    pub fn enter(&self, priority: Priority) -> Option<Ticket> {
        let kept = if priority == Priority::High { 0 } else { self.0.limits.queue / 8 };
        let number = self.0.lock().enter(kept)?;
        Some(Ticket { shared: self.0.clone(), number })
    }

    /// Reserves memory for buffers, or returns `None` if there is no room at present.
    pub fn buffer(&self, Bytes(bytes): Bytes, priority: Priority) -> Option<Reservation> {
        let eighths = match priority {
            Priority::Low => 6,
            Priority::Normal => 7,
            Priority::High => 8,
        };
        let fits = bytes == 0 || self.0.lock().take_buffer(bytes, eighths);
        fits.then(|| Reservation { shared: self.0.clone(), bytes })
    }

    /// Whether a request needs so much of the budget that it waits for buffers to be dropped.
    pub fn is_short_of_buffers(&self) -> bool {
        self.0.lock().is_short_of_buffers()
    }

    /// Refuses all but the oldest of the requests that wait behind slow clients. Call it when their
    /// connections keep other clients out.
    pub fn shed_behind_slow_clients(&self) {
        self.0.change(|queue| {
            queue.grant();
            queue.shed_behind_slow_clients();
        });
    }

    /// Calls `check` each time that memory has moved, until it returns a value.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            let moved = self.0.observers.notified();
            match check() {
                Some(found) => return found,
                None => moved.await,
            }
        }
    }

    pub fn usage(&self) -> Usage {
        self.0.lock().usage()
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.0.change(|queue| queue.is_closed = true);
    }
}

impl Reservation {
    /// Gives back all but `bytes`.
    pub fn shrink(&mut self, Bytes(bytes): Bytes) {
        let freed = self.bytes.saturating_sub(bytes);
        if freed > 0 {
            self.bytes = bytes;
            self.shared.change(|queue| {
                queue.memory.buffers -= freed;
                queue.memory.freed += freed;
            });
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(Bytes(0));
    }
}

impl Ticket {
    /// Waits until the ticket holds `bytes` for the inputs of `model`, or all that there is, and
    /// returns how many it holds. Only a ticket that holds over half of the budget may claim again,
    /// so that no two requests can each hold what the other needs.
    pub async fn claim(&mut self, model: &Model, bytes: Bytes) -> Result<Bytes, RunError> {
        let (sender, granted) = oneshot::channel();
        self.shared.change(|queue| queue.claim(self.number, model.digest(), bytes.0, sender));
        granted.await.map(Bytes).map_err(|_| RunError::Shed)
    }

    /// Takes the zeroed buffer of an earlier input, for reuse by an input of the same size.
    pub fn take_spare(&self) -> Vec<u64> {
        std::mem::take(&mut self.shared.lock().memory.spare)
    }

    /// Queues the request and waits for its run. `inputs` must be in the model's order and within
    /// the claim.
    pub async fn run(self, model: Arc<Model>, inputs: Vec<Tensor>) -> Result<RunResult, RunError> {
        let description = model.description();
        assert_eq!(inputs.len(), description.inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            description
                .check_input(index, input.dtype(), input.shape())
                .map_err(|error| RunError::from(Error::from(error)))?;
        }
        let (reply, outcome) = oneshot::channel();
        let job = Job { ticket: self.number, model, inputs, since: Instant::now(), pool: 0, reply };
        self.shared.change(|queue| queue.push(job));
        Ok(RunResult { outcome: outcome.await.unwrap_or(Err(RunError::Internal))?, ticket: self })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.change(|queue| queue.leave(self.number));
    }
}

impl RunResult {
    /// What was wrong with the request's values, if anything. The outputs then have the right
    /// shapes, but meaningless contents.
    pub fn fault(&self) -> Option<&cloister_graph::Error> {
        self.outcome.fault.as_ref()
    }

    /// Counts `bytes` more, which the caller needs for sending, until this result is dropped.
    pub fn charge(&self, bytes: Bytes) {
        self.ticket.shared.change(|queue| {
            queue.hold_outputs(self.ticket.number, bytes.0);
            queue.memory.make_room(0, queue.memory.available());
        });
    }

    /// The model's output at `index`.
    pub fn output(&self, index: usize) -> View<'_> {
        match &self.outcome.outputs {
            Outputs::Copied(tensors) => tensors[index].view(),
            Outputs::Pooled(pool, places) => {
                let (range, (dtype, shape)) = &places[index];
                let bytes = if range.is_empty() { &[] } else { &pool.view()[range.clone()] };
                View { dtype: *dtype, shape, bytes }
            }
        }
    }

    /// The time from the last byte of the inputs to the start of the run.
    pub fn waited(&self) -> Duration {
        self.outcome.waited
    }

    pub fn ran(&self) -> Duration {
        self.outcome.ran
    }

    /// How many requests were in its batch, itself included.
    pub fn batch(&self) -> usize {
        self.outcome.batch
    }
}

impl Outputs {
    fn bytes(&self) -> usize {
        match self {
            Self::Copied(tensors) => tensors.iter().map(|tensor| tensor.bytes().len()).sum(),
            Self::Pooled(pool, _) => pool.len(),
        }
    }
}

impl From<Error> for RunError {
    fn from(error: Error) -> Self {
        Self::Engine(Arc::new(error))
    }
}

impl SchedulerState {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the queue, grants the claims that then fit, and wakes whoever may be waiting.
    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.lock();
        change(&mut queue);
        queue.grant();
        if queue.has_work() {
            self.changed.notify_all();
        }
        self.observers.notify_waiters();
    }
}
