//! Who gets memory for inputs and for buffers next.
//!
//! Claims are granted in the order of arrival, so a large request is not passed over for small
//! ones. The exception is a request that waits for something outside the server: for a slow client,
//! or for connections to close. Others that fit then go ahead of it.

use std::time::{Duration, Instant};

use cloister_vault::Digest;
use tokio::sync::oneshot::Sender;

use super::Queue;
use crate::scheduler::holdings::{Inputs, Overtaking, Stage};
use crate::scheduler::plans::share;

/// How long a request waits for connections to close before those that cannot are refused.
const CLOSING_LIMIT: Duration = Duration::from_secs(2);
/// A guess at how much larger than its inputs a pool is, before there is a plan.
const POOL_PER_INPUT: usize = 16;

pub(super) struct Claim {
    pub ticket: u64,
    /// All that the ticket is to hold.
    bytes: usize,
    /// About what its run will need.
    pool: usize,
    stage: Stage,
    /// It is dropped to refuse the claim.
    granted: Sender<usize>,
}

/// The oldest request that cannot have its memory yet.
#[derive(Clone, Copy)]
pub(super) struct Blocked {
    ticket: u64,
    /// The bytes that it needs of the budget, unless it waits for slow clients.
    needed: usize,
    overtaking: Overtaking,
    since: Instant,
}

impl Queue {
    /// Without a model, the memory is for another process.
    pub fn claim(&mut self, ticket: u64, model: Digest, bytes: usize, granted: Sender<usize>) {
        let guess = bytes.saturating_mul(POOL_PER_INPUT).min(self.ledger.room() / 2);
        let pool = self.plans.pool_for(model, bytes, guess);
        let stage = Stage::Upload;
        let claim = Claim { ticket, bytes, pool, stage, granted };
        match self.holdings.bytes(ticket) {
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
        while let Some(&Claim { ticket, bytes, pool, stage, .. }) = self.claims.get(position) {
            let (room, held) = (self.ledger.room(), self.holdings.bytes(ticket));
            let (inputs, shared) =
                *known.get_or_insert_with(|| (self.holdings.inputs(overtaken), self.for_inputs()));
            let bytes = bytes.min(room).max(held);
            let has_turn = held > 0 || blocked.is_none_or(|first| first.overtaking.allows(bytes));
            let may_join = held > 0 || self.may_join((inputs, shared), bytes, pool);
            if has_turn && may_join && self.make_room(bytes - held) {
                self.hold(ticket, bytes, stage);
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
            self.ledger.free_buffers() + self.limits.reserve.0
        } else {
            self.buffer_limit()
        };
        if self.ledger.buffers + bytes > limit / 8 * eighths {
            return false;
        }
        self.ledger.buffers += bytes;
        let fits = self.ledger.make_room(0, self.ledger.available());
        self.ledger.buffers -= if fits { 0 } else { bytes };
        fits
    }

    pub fn is_short_of_buffers(&self) -> bool {
        self.ledger.buffers > self.buffer_limit()
    }

    /// What buffers may take: the reserve, as far as the blocked request leaves it.
    pub(super) fn buffer_limit(&self) -> usize {
        let needed = self.blocked.map_or(0, |blocked| blocked.needed);
        self.ledger.free_buffers()
            + self.limits.reserve.0.min(self.ledger.room().saturating_sub(needed))
    }

    /// Requests that cannot overtake the blocked one keep the connections open that it waits for.
    /// The newest of them is then refused.
    pub(super) fn shed_claim(&mut self) {
        let Some(Blocked { ticket, since, .. }) = self.blocked else { return };
        if self.running == 0 && self.is_short_of_buffers() && since.elapsed() > CLOSING_LIMIT {
            self.claims.pop_back_if(|claim| claim.ticket != ticket);
        }
    }

    /// If the oldest request waits for slow clients, refuses the others that have no memory yet.
    pub fn shed_behind_slow_clients(&mut self) {
        let Some(Blocked { ticket, needed: 0, .. }) = self.blocked else { return };
        self.claims.retain(|claim| {
            claim.ticket == ticket
                || !matches!(claim.stage, Stage::Upload)
                || self.holdings.bytes(claim.ticket) > 0
        });
    }

    /// The bytes of the inputs that cannot go on without more memory.
    pub(super) fn held_by_claims(&self) -> usize {
        self.claims.iter().map(|claim| self.holdings.bytes(claim.ticket)).sum()
    }

    /// `ticket` needs `needed` in all, and room for `pool` beside other inputs.
    fn block(&self, ticket: u64, needed: usize, pool: usize) -> Blocked {
        let spare = self.ledger.room().saturating_sub(needed + pool);
        let (needed, overtaking) = match self.holdings.overtaking(ticket, spare) {
            // A connection closes only after its request is answered.
            Overtaking::None if needed > self.ledger.available() => (needed, Overtaking::All),
            Overtaking::None => (needed, Overtaking::None),
            overtaking => (0, overtaking),
        };
        Blocked { ticket, needed, overtaking, since: Instant::now() }
    }

    /// Inputs have `shared` bytes between them, and a larger one comes in alone. Slow ones do not
    /// count if the new request can run beside them, so that the last to come in can always finish.
    fn may_join(&self, (inputs, shared): (Inputs, usize), bytes: usize, pool: usize) -> bool {
        let fits = |others: usize| others == 0 || others + bytes <= shared;
        fits(inputs.all) || (fits(inputs.prompt) && inputs.all + bytes + pool <= self.ledger.room())
    }

    fn make_room(&mut self, bytes: usize) -> bool {
        self.ledger.want(self.ledger.claimed + self.ledger.lent + bytes);
        let limit = self.limit_for(bytes);
        self.ledger.make_room(bytes, limit)
    }

    /// A sixth of the budget, but never so much that a known plan could not run beside them.
    fn for_inputs(&self) -> usize {
        (self.usual() / 6).min(
            self.ledger.room().saturating_sub(self.plans.largest().max(share(self.limits.budget))),
        )
    }
}
