//! Who gets memory for inputs and for buffers next.
//!
//! Claims are granted in the order of arrival, so a large request is not passed over for small
//! ones. The exception is a request that waits for something outside the server: for a slow client,
//! or for connections to close. Others that fit then go ahead of it.

use std::time::{Duration, Instant};

use cloister_vault::Digest;
use tokio::sync::oneshot::Sender;

use super::Queue;
use crate::scheduler::allocations::{InputBytes, Overtaking, Stage};
use crate::scheduler::plans::share;

/// How long a request waits for connections to close before those that cannot are refused.
const CLOSING_LIMIT: Duration = Duration::from_secs(2);
/// A guess at how much larger than its inputs a pool is, before there is a plan.
const POOL_PER_INPUT: usize = 16;

/// A request that waits for memory for its inputs.
pub(super) struct Claim {
    pub ticket: u64,
    /// The total that the ticket is to hold.
    bytes: usize,
    /// An estimate of the pool that its run will need.
    pool: usize,
    /// Gets the bytes that were granted. Dropping it refuses the claim.
    granted: Sender<usize>,
}

/// The oldest request that cannot have its memory yet.
#[derive(Clone, Copy)]
pub(super) struct Blocked {
    ticket: u64,
    /// The bytes of the budget that it needs, or 0 if it is waiting for slow clients.
    needed: usize,
    overtaking: Overtaking,
    since: Instant,
}

impl Queue {
    /// Queues a claim for `bytes` of inputs to `model`.
    pub fn claim(&mut self, ticket: u64, model: Digest, bytes: usize, granted: Sender<usize>) {
        let guess = bytes.saturating_mul(POOL_PER_INPUT).min(self.memory.room() / 2);
        let pool = self.plans.pool_for(model, bytes, guess);
        let claim = Claim { ticket, bytes, pool, granted };
        match self.allocations.bytes(ticket) {
            0 => self.claims.push_back(claim),
            // Others may be waiting for what it holds already.
            _ => self.claims.push_front(claim),
        }
    }

    /// Grants every claim that can be granted now.
    pub fn grant(&mut self) {
        let before = self.blocked.take();
        let head = self.jobs.front().filter(|job| self.is_obstructed(job));
        let mut blocked = head.map(|job| self.block(job.ticket, job.bytes() + job.pool, 0));
        let overtaken = blocked.map(|blocked| blocked.ticket);
        let (mut position, mut known) = (0, None);
        while let Some(&Claim { ticket, bytes, pool, .. }) = self.claims.get(position) {
            let (room, held) = (self.memory.room(), self.allocations.bytes(ticket));
            let (inputs, shared) = *known
                .get_or_insert_with(|| (self.allocations.inputs(overtaken), self.for_inputs()));
            let bytes = bytes.min(room).max(held);
            let has_turn = held > 0 || blocked.is_none_or(|first| first.overtaking.allows(bytes));
            let may_join = held > 0 || self.may_join((inputs, shared), bytes, pool);
            if has_turn && may_join && self.make_room(bytes - held) {
                self.hold(ticket, bytes, Stage::Upload);
                self.claims.remove(position).map(|claim| claim.granted.send(bytes));
                known = None;
                continue;
            }
            if blocked.is_none() {
                blocked = Some(self.block(ticket, bytes, if may_join { 0 } else { pool }));
            }
            position += 1;
        }
        self.blocked = blocked.map(|now| {
            let same = before.filter(|then| (then.ticket, then.needed) == (now.ticket, now.needed));
            Blocked { since: same.map_or(now.since, |then| then.since), ..now }
        });
    }

    /// Takes `bytes` for buffers, if that leaves them within `eighths` / 8 of their limit.
    pub fn take_buffer(&mut self, bytes: usize, eighths: usize) -> bool {
        // Requests on open connections must go on, or those connections would not close.
        let limit = if eighths == 8 {
            self.memory.buffer_allowance() + self.limits.reserve.0
        } else {
            self.buffer_limit()
        };
        if self.memory.buffers + bytes > limit / 8 * eighths {
            return false;
        }
        self.memory.buffers += bytes;
        let fits = self.memory.make_room(0, self.memory.available());
        self.memory.buffers -= if fits { 0 } else { bytes };
        fits
    }

    pub fn is_short_of_buffers(&self) -> bool {
        self.memory.buffers > self.buffer_limit()
    }

    /// The most that buffers may take: their allowance, and as much of the reserve as the blocked
    /// request leaves.
    pub(super) fn buffer_limit(&self) -> usize {
        let needed = self.blocked.map_or(0, |blocked| blocked.needed);
        self.memory.buffer_allowance()
            + self.limits.reserve.0.min(self.memory.room().saturating_sub(needed))
    }

    /// Refuses the newest claim if the blocked request has waited too long for connections to
    /// close. Requests that cannot overtake it would otherwise keep those very connections open.
    pub(super) fn shed_claim(&mut self) {
        let Some(Blocked { ticket, since, .. }) = self.blocked else { return };
        if self.running == 0 && self.is_short_of_buffers() && since.elapsed() > CLOSING_LIMIT {
            self.claims.pop_back_if(|claim| claim.ticket != ticket);
        }
    }

    /// If the oldest request waits for slow clients, refuses the others that have no memory yet.
    pub fn shed_behind_slow_clients(&mut self) {
        let Some(Blocked { ticket, needed: 0, .. }) = self.blocked else { return };
        self.claims
            .retain(|claim| claim.ticket == ticket || self.allocations.bytes(claim.ticket) > 0);
    }

    /// The bytes of the inputs that cannot go on without more memory.
    pub(super) fn held_by_claims(&self) -> usize {
        self.claims.iter().map(|claim| self.allocations.bytes(claim.ticket)).sum()
    }

    /// Describes the wait of `ticket`, which needs `needed` bytes in all, and room for `pool`
    /// beside the other inputs.
    fn block(&self, ticket: u64, needed: usize, pool: usize) -> Blocked {
        let spare = self.memory.room().saturating_sub(needed + pool);
        let (needed, overtaking) = match self.allocations.overtaking(ticket, spare) {
            // A connection closes only after its request is answered.
            Overtaking::None if needed > self.memory.available() => (needed, Overtaking::All),
            Overtaking::None => (needed, Overtaking::None),
            overtaking => (0, overtaking),
        };
        Blocked { ticket, needed, overtaking, since: Instant::now() }
    }

    /// Whether `bytes` more of inputs may be read. All inputs together get `shared` bytes, and a
    /// larger one is read alone. Slow uploads do not count if the new request can run beside them,
    /// so that the last one to be let in can always finish.
    fn may_join(&self, (inputs, shared): (InputBytes, usize), bytes: usize, pool: usize) -> bool {
        let fits = |others: usize| others == 0 || others + bytes <= shared;
        fits(inputs.all) || (fits(inputs.prompt) && inputs.all + bytes + pool <= self.memory.room())
    }

    fn make_room(&mut self, bytes: usize) -> bool {
        self.memory.note_demand(self.memory.claimed + self.memory.lent + bytes);
        let limit = self.limit_for(bytes);
        self.memory.make_room(bytes, limit)
    }

    /// The memory that all inputs share: a sixth of the budget, but never so much that a cached
    /// plan could not run beside them.
    fn for_inputs(&self) -> usize {
        (self.usual_limit() / 6).min(
            self.memory.room().saturating_sub(self.plans.largest().max(share(self.limits.budget))),
        )
    }
}
