//! What each request holds of the budget while it does not run, and whose pace that depends on.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// An upload or a download that lasts longer is slow, and others do not wait for its end.
pub(super) const SLOW: Duration = Duration::from_millis(100);
/// A request of up to this size arrives in a few packets, so it is not slow for long.
const SMALL_BYTES: usize = 64 << 10;

/// By ticket. Tickets are numbered in the order of arrival.
#[derive(Default)]
pub(super) struct Holdings(HashMap<u64, Holding>);

struct Holding {
    bytes: usize,
    stage: Stage,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// Its inputs are arriving.
    Upload,
    /// They are whole.
    Queued,
    /// The bytes are outputs, or another process's.
    Download,
}

/// Which later requests may go ahead of one that cannot have its memory yet.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overtaking {
    None,
    Small,
    All,
}

/// The bytes of the inputs that are held.
#[derive(Clone, Copy, Default)]
pub(super) struct Inputs {
    pub all: usize,
    /// Those that are likely to run soon.
    pub prompt: usize,
}

impl Holding {
    fn is_slow(&self, now: Instant) -> bool {
        self.stage != Stage::Queued && now - self.since >= SLOW
    }
}

impl Holdings {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, ticket: u64) {
        self.0.insert(ticket, Holding { bytes: 0, stage: Stage::Upload, since: Instant::now() });
    }

    /// Gives what it held.
    pub fn remove(&mut self, ticket: u64) -> usize {
        self.0.remove(&ticket).map_or(0, |holding| holding.bytes)
    }

    pub fn bytes(&self, ticket: u64) -> usize {
        self.0.get(&ticket).map_or(0, |holding| holding.bytes)
    }

    /// Gives what it held before, unless it has left.
    pub fn set(&mut self, ticket: u64, bytes: usize, stage: Stage) -> Option<usize> {
        let holding = self.0.get_mut(&ticket)?;
        if holding.bytes == 0 || holding.stage != stage {
            (holding.stage, holding.since) = (stage, Instant::now());
        }
        Some(std::mem::replace(&mut holding.bytes, bytes))
    }

    /// Those of `overtaken` do not count as prompt.
    pub fn inputs(&self, overtaken: Option<u64>) -> Inputs {
        let (now, mut inputs) = (Instant::now(), Inputs::default());
        for (ticket, holding) in self.0.iter().filter(|(_, held)| held.stage != Stage::Download) {
            inputs.all += holding.bytes;
            if !holding.is_slow(now) && Some(*ticket) != overtaken {
                inputs.prompt += holding.bytes;
            }
        }
        inputs
    }

    /// `ticket` can go on once the others hold at most `spare`. It loses nothing by being overtaken
    /// while slow clients hold more than that. Only those that came before it let all requests
    /// pass, or a series of slow ones could keep it waiting for ever.
    pub fn overtaking(&self, ticket: u64, spare: usize) -> Overtaking {
        let (now, mut earlier, mut later) = (Instant::now(), 0, 0);
        for (other, holding) in self.0.iter().filter(|(_, holding)| holding.is_slow(now)) {
            if *other < ticket {
                earlier += holding.bytes;
            } else if *other > ticket && holding.bytes > SMALL_BYTES {
                later += holding.bytes;
            }
        }
        match () {
            () if earlier > spare => Overtaking::All,
            () if earlier + later > spare => Overtaking::Small,
            () => Overtaking::None,
        }
    }
}

impl Overtaking {
    pub fn allows(self, bytes: usize) -> bool {
        self == Self::All || (self == Self::Small && bytes <= SMALL_BYTES)
    }
}
