//! The memory that connections and requests take beside their tensors. The sizes are rounded up
//! from measurements.

use std::sync::Arc;

use cloister_graph::Bytes;
use cloister_protocol::inference::Refusal;

use crate::caller::Caller;
use crate::scheduler::{Priority, Reservation, Scheduler, Ticket};

/// A connection of HTTP/1 with its one request, or one whose version is not known yet.
pub(crate) const CONNECTION_BYTES: Bytes = Bytes(112 << 10);
/// One of HTTP/2, without its requests.
pub(crate) const HTTP_2_BYTES: Bytes = Bytes(56 << 10);
/// A request or an open stream of HTTP/2, without what is buffered of its body.
pub(crate) const STREAM_BYTES: usize = 8 << 10;
/// Those sizes have room for this much of a request that is not tensor data.
const PLAIN_BYTES: usize = 2 << 10;
/// The connections that the reserve of a large budget is made for.
const USUAL_CONNECTIONS: usize = 256;

pub(crate) struct Buffers {
    /// Out of the budget.
    pub reserve: Bytes,
    /// What a client of HTTP/2 may send of one request that is not read yet.
    pub window: usize,
}

/// A request's place in the queue, and the room for what is buffered of it.
pub(crate) struct Place {
    pub ticket: Ticket,
    _unread: Reservation,
    lasting: Lasting,
}

/// What a request keeps after it is read.
pub(crate) struct Lasting {
    scheduler: Arc<Scheduler>,
    reservations: Vec<Reservation>,
    /// The bytes that are not tensor data, for which it has room.
    plain: usize,
    /// Its connection counts these.
    _counted: Arc<()>,
}

impl Buffers {
    pub fn of(budget: Bytes, queue: usize) -> Self {
        let window = (budget.0 / 512).clamp(64 << 10, 1 << 20);
        let reserve = (USUAL_CONNECTIONS * CONNECTION_BYTES.0 + queue * window).min(budget.0 / 5);
        Self { reserve: Bytes(reserve), window }
    }
}

impl Caller {
    /// `None` if the server is full. Over HTTP/2, `unread` bytes of the request are still to come.
    pub fn enter(&self, unread: Option<usize>) -> Option<Place> {
        let (scheduler, priority) = (self.shared.scheduler.clone(), self.priority());
        let own = scheduler.buffer(Bytes(unread.map_or(0, |_| STREAM_BYTES)), priority)?;
        Some(Place {
            _unread: self.buffer(unread.unwrap_or(0))?,
            ticket: scheduler.enter(priority)?,
            lasting: Lasting {
                scheduler,
                reservations: vec![own],
                plain: PLAIN_BYTES,
                _counted: self.peer.requests.clone(),
            },
        })
    }

    /// Room for HTTP/2 to buffer `unread` bytes of one request.
    pub fn buffer(&self, unread: usize) -> Option<Reservation> {
        self.shared.scheduler.buffer(Bytes(unread.min(self.shared.buffers.window)), self.priority())
    }

    /// A connection with many requests at once must leave room for the first of another.
    fn priority(&self) -> Priority {
        if self.peer.is_busy() { Priority::Normal } else { Priority::High }
    }
}

impl Place {
    pub fn budget(&self) -> Bytes {
        self.lasting.scheduler.limits().budget
    }

    /// Counts `bytes` in all that are not tensor data.
    pub fn hold_plain(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Lasting { scheduler, reservations, plain, .. } = &mut self.lasting;
        if bytes > *plain {
            let whole = bytes.next_power_of_two();
            // It is held as it came, and again once it is parsed.
            let more = scheduler.buffer(Bytes(2 * (whole - *plain)), Priority::Normal);
            reservations.push(more.ok_or_else(Refusal::overloaded)?);
            *plain = whole;
        }
        Ok(())
    }

    /// Gives back the room for the body.
    pub fn read(self) -> (Ticket, Lasting) {
        (self.ticket, self.lasting)
    }
}
