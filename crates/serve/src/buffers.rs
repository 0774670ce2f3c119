//! The memory that connections and requests take beside their tensors. The sizes are rounded up
//! from measurements.

use std::sync::Arc;

use cloister_graph::Bytes;
use cloister_protocol::inference::Refusal;

use crate::caller::Caller;
use crate::scheduler::{Priority, Reservation, Scheduler, Ticket, moved_to_reserve};

/// The memory of an HTTP/1 connection with its one request, or of a connection whose version is not
/// known yet.
pub(crate) const CONNECTION_BYTES: Bytes = Bytes(112 << 10);
/// The memory of an HTTP/2 connection, without its requests.
pub(crate) const HTTP_2_BYTES: Bytes = Bytes(56 << 10);
/// The memory of an HTTP/2 request or open stream, without what is buffered of its body.
pub(crate) const STREAM_BYTES: usize = 8 << 10;
/// The sizes above include this much of a request that is not tensor data.
const INCLUDED_NON_TENSOR_BYTES: usize = 2 << 10;
/// How many connections the reserve of a large budget is sized for.
const USUAL_CONNECTIONS: usize = 256;

pub(crate) struct BufferSizes {
    /// The part of the budget that is set aside for buffers.
    pub reserve: Bytes,
    /// HTTP/2's flow-control window: how much of one request a client may send ahead of its
    /// reading.
    pub window: usize,
}

/// A request's place in the queue, and the memory for what is buffered of it.
pub(crate) struct Admission {
    pub ticket: Ticket,
    _unread: Reservation,
    buffers: RequestBuffers,
}

/// The buffer memory that a request keeps until its reply has been sent.
pub(crate) struct RequestBuffers {
    scheduler: Arc<Scheduler>,
    reservations: Vec<Reservation>,
    /// How many bytes that are not tensor data the reservations cover.
    non_tensor: usize,
    /// Keeps [`Peer::is_busy`](crate::listening::Peer::is_busy) true.
    _counted: Arc<()>,
}

impl BufferSizes {
    pub fn of(budget: Bytes, queue: usize) -> Self {
        let window = (budget.0 / 512).clamp(64 << 10, 1 << 20);
        let reserve = (USUAL_CONNECTIONS * CONNECTION_BYTES.0 + queue * window).min(budget.0 / 5);
        Self { reserve: Bytes(reserve + moved_to_reserve(budget.0)), window }
    }
}

impl Caller {
    /// Admits a request, or returns `None` if the server is full. `unread` is `None` for HTTP/1.
    /// For HTTP/2, it is how many bytes of the request are still to come.
    pub fn enter(&self, unread: Option<usize>) -> Option<Admission> {
        let (scheduler, priority) = (self.shared.scheduler.clone(), self.priority());
        let own = scheduler.buffer(Bytes(unread.map_or(0, |_| STREAM_BYTES)), priority)?;
        Some(Admission {
            _unread: self.buffer(unread.unwrap_or(0))?,
            ticket: scheduler.enter(priority)?,
            buffers: RequestBuffers {
                scheduler,
                reservations: vec![own],
                non_tensor: INCLUDED_NON_TENSOR_BYTES,
                _counted: self.peer.requests.clone(),
            },
        })
    }

    /// Reserves memory for HTTP/2 to buffer `unread` bytes of one request, up to its window.
    pub fn buffer(&self, unread: usize) -> Option<Reservation> {
        self.shared.scheduler.buffer(Bytes(unread.min(self.shared.buffers.window)), self.priority())
    }

    /// A connection with many requests at once must leave room for another connection's first.
    fn priority(&self) -> Priority {
        if self.peer.is_busy() { Priority::Normal } else { Priority::High }
    }
}

impl Admission {
    pub fn budget(&self) -> Bytes {
        self.buffers.scheduler.limits().budget
    }

    /// Makes sure of memory for a total of `bytes` that are not tensor data.
    pub fn reserve_non_tensor(&mut self, bytes: usize) -> Result<(), Refusal> {
        let RequestBuffers { scheduler, reservations, non_tensor, .. } = &mut self.buffers;
        if bytes > *non_tensor {
            let whole = bytes.next_power_of_two();
            // These bytes are held twice: as they came, and parsed.
            let more = scheduler.buffer(Bytes(2 * (whole - *non_tensor)), Priority::Normal);
            reservations.push(more.ok_or_else(Refusal::overloaded)?);
            *non_tensor = whole;
        }
        Ok(())
    }

    /// Releases the memory for the unread body, and returns what the request still holds.
    pub fn body_finished(self) -> (Ticket, RequestBuffers) {
        (self.ticket, self.buffers)
    }
}

impl RequestBuffers {
    /// Reserves `bytes` more for the reply.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), Refusal> {
        let more = self.scheduler.buffer(Bytes(bytes), Priority::Normal);
        self.reservations.push(more.ok_or_else(Refusal::overloaded)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::Limits;

    #[test]
    fn a_budget_has_room_for_its_streams() {
        for (mebibytes, streams) in [(8, 55), (16, 74), (24, 93), (32, 112), (93, 259)] {
            let (budget, isa) = (Bytes(mebibytes << 20), cloister_engine::Isa::best());
            let reserve = BufferSizes::of(budget, 64).reserve;
            let limits = Limits { budget, reserve, threads: 1, queue: 64, isa, memory: None };
            let scheduler = Scheduler::start(limits).unwrap();
            let open = || scheduler.buffer(Bytes(HTTP_2_BYTES.0 + STREAM_BYTES), Priority::Low);
            assert_eq!(Vec::from_iter(std::iter::from_fn(open)).len(), streams, "{budget}");
        }
    }
}
