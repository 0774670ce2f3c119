//! How the memory for the network is divided.

use cloister_engine::Bytes;

const MAX_CONNECTIONS: usize = 256;
/// What a connection's buffers take while it is in use.
const CONNECTION_BYTES: usize = 112 << 10;
/// The allowance beside the budget has room for this much.
const FREE_BYTES: usize = 4 << 20;

pub(crate) struct Buffers {
    /// Out of the budget.
    pub reserve: Bytes,
    pub connections: usize,
    /// What a client of HTTP/2 may send of one request that is not read yet.
    pub window: usize,
    /// The same for all requests together.
    pub unread: usize,
}

impl Buffers {
    pub fn of(budget: Bytes, queue: usize) -> Self {
        let window = (budget.0 / 512).clamp(64 << 10, 1 << 20);
        let reserve = (MAX_CONNECTIONS * CONNECTION_BYTES + queue * window).min(budget.0 / 5);
        let all = reserve + FREE_BYTES;
        let connections = (all / 3 * 2 / CONNECTION_BYTES).min(MAX_CONNECTIONS);
        // A sixteenth of the reserve is the scheduler's, for the memory of a recent input.
        let unread = all - connections * CONNECTION_BYTES - reserve / 16;
        Self { reserve: Bytes(reserve), connections, window, unread }
    }
}
