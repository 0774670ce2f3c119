//! The requests of many models, in one budget and on a few cores.
//!
//! ```text
//! enter ──▶ claim ─────────▶ run ───────────────────────────────────────▶ answer
//! a place   memory for the   waits its turn for a core and a pool; others   holds its outputs'
//!           inputs, in turn  that wait for the same plan go along           memory until dropped
//! ```
//!
//! `queue` decides who goes next, `ledger` and `holdings` know where the memory is, and `worker` does
//! the running.

mod holdings;
mod ledger;
mod plans;
mod queue;
#[cfg(test)]
mod tests;
mod worker;

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cloister_engine::{Error, Isa, Memory, Model, Pool, Signature};
use cloister_graph::{Bytes, Tensor, View};
use cloister_kernels::ThreadPool;
use cloister_vault::Digest;
use queue::{Job, Queue};
use tokio::sync::{Notify, oneshot};

#[derive(Clone)]
pub struct Limits {
    pub budget: Bytes,
    /// Of the budget, what is left to [`Reservation`]s unless a request cannot run without it.
    pub reserve: Bytes,
    pub threads: usize,
    /// The most requests that wait, beside one for each thread.
    pub queue: usize,
    pub isa: Isa,
    pub memory: Option<Arc<dyn Memory>>,
}

/// Its threads end when it is dropped.
pub struct Scheduler(Arc<Shared>);

/// A request's place. Dropping it withdraws the request, even from a run.
pub struct Ticket {
    shared: Arc<Shared>,
    number: u64,
}

/// Memory that the caller uses beside tensors, such as a connection's. It counts until dropped.
pub struct Reservation {
    shared: Arc<Shared>,
    bytes: usize,
}

/// Who goes without a place or a buffer first, when few are left.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// It leaves an eighth of the places, and a quarter of the memory for buffers, to the others.
    Low,
    /// It leaves an eighth of either.
    Normal,
    High,
}

#[derive(Clone, Debug)]
pub enum Failure {
    /// Its inputs were in the way of a request that had waited longer.
    Shed,
    Refused(Arc<Error>),
    Fault,
}

pub struct Answer {
    outcome: Outcome,
    // After the outcome, so that the memory is free before it counts as free.
    ticket: Ticket,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Requests that have a place and do not run: they wait, are read, or are answered.
    pub waiting: usize,
    pub running: usize,
    /// Their inputs and outputs.
    pub tensors: Bytes,
    pub working: Bytes,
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
    /// Too large to copy: they stay in what is left of their pool.
    Pooled(Pool, Vec<(Range<usize>, Signature)>),
}

struct Shared {
    limits: Limits,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The same for those who wait for buffers.
    observers: Notify,
    /// For a request that has all the cores.
    crew: Mutex<ThreadPool>,
}

impl Scheduler {
    pub fn start(limits: Limits) -> std::io::Result<Self> {
        let (queue, crew) =
            (Mutex::new(Queue::new(&limits)), Mutex::new(ThreadPool::new(limits.threads)));
        let scheduler = Self(Arc::new(Shared {
            limits,
            queue,
            changed: Condvar::new(),
            observers: Notify::new(),
            crew,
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

    /// Counts the model's description from now on, and checks that it fits if its shapes are known.
    pub fn admit(&self, model: &Model) -> Result<(), Error> {
        self.0.change(|queue| queue.ledger.register(model));
        let Some(shapes) = model.description().sample().certain() else { return Ok(()) };
        let room = self.0.lock().ledger.room();
        let plan = plans::make(model, &shapes, 1, (self.0.limits.budget, room))?;
        self.0.change(|queue| queue.note_plan(model.digest(), 1, plan));
        Ok(())
    }

    /// Forgets all other models, as far as no request has them in use.
    pub fn retain(&self, models: &[Digest]) {
        self.0.change(|queue| queue.retain(models));
    }

    /// `None` if the queue has no place for a request of that priority.
    pub fn enter(&self, priority: Priority) -> Option<Ticket> {
        let kept = if priority == Priority::High { 0 } else { self.0.limits.queue / 8 };
        let number = self.0.lock().enter(kept)?;
        Some(Ticket { shared: self.0.clone(), number })
    }

    /// `None` if there is no room for it now.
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

    /// Refuses the requests that wait behind slow clients, but for the oldest. It is for when their
    /// connections keep other clients out.
    pub fn shed_behind_slow_clients(&self) {
        self.0.change(|queue| {
            queue.grant();
            queue.shed_behind_slow_clients();
        });
    }

    /// Asks `check` again each time that memory has moved, until it gives something.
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
                queue.ledger.buffers -= freed;
                queue.ledger.freed += freed;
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
    /// Waits until it holds `bytes` for the inputs of `model`, or all that there is, and says how
    /// many it holds. Only a ticket that holds over half of the budget may claim again, so that no
    /// two requests can each hold what the other needs.
    pub async fn claim(&mut self, model: &Model, bytes: Bytes) -> Result<Bytes, Failure> {
        let (sender, granted) = oneshot::channel();
        self.shared.change(|queue| queue.claim(self.number, model.digest(), bytes.0, sender));
        granted.await.map(Bytes).map_err(|_| Failure::Shed)
    }

    /// Zeros that an input of that length can take in place of new memory.
    pub fn take_spare(&self) -> Vec<u64> {
        std::mem::take(&mut self.shared.lock().ledger.spare)
    }

    /// `inputs` are in the model's order, and within the claim.
    pub async fn run(self, model: Arc<Model>, inputs: Vec<Tensor>) -> Result<Answer, Failure> {
        let description = model.description();
        assert_eq!(inputs.len(), description.inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            description
                .check_input(index, input.dtype(), input.shape())
                .map_err(|error| Failure::from(Error::from(error)))?;
        }
        let (reply, outcome) = oneshot::channel();
        let job = Job { ticket: self.number, model, inputs, since: Instant::now(), pool: 0, reply };
        self.shared.change(|queue| queue.push(job));
        Ok(Answer { outcome: outcome.await.unwrap_or(Err(Failure::Fault))?, ticket: self })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.change(|queue| queue.leave(self.number));
    }
}

impl Answer {
    /// What was wrong with the request's values. Its outputs then have their shapes and mean nothing.
    pub fn fault(&self) -> Option<&cloister_graph::Error> {
        self.outcome.fault.as_ref()
    }

    /// Counts `bytes` that the caller takes to send this answer, for as long as it lives.
    pub fn charge(&self, bytes: Bytes) {
        self.ticket.shared.change(|queue| {
            queue.hold_outputs(self.ticket.number, bytes.0);
            queue.ledger.make_room(0, queue.ledger.available());
        });
    }

    /// In the model's order.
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

    /// From when its inputs were whole until it ran.
    pub fn waited(&self) -> Duration {
        self.outcome.waited
    }

    pub fn ran(&self) -> Duration {
        self.outcome.ran
    }

    /// The requests that it ran with, itself included.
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

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(Arc::new(error))
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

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
