//! The records that wait to be written, and the limit on those that strangers can cause.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use cloister_protocol::CallerId;
use cloister_protocol::audit::{Call, Entry, Event, Outcome};
use tokio::sync::oneshot;

/// The most records in one write, and the most that wait before refusals are only counted.
const MAX_BATCH: usize = 128;
const MAX_WAITING: usize = 512;
/// Anonymous callers get this many records of refusals at once, and then one in each period.
const ANONYMOUS_BURST: u32 = 100;
const ANONYMOUS_PERIOD: Duration = Duration::from_secs(10);
/// How often the count of skipped calls is written, at most.
const SUMMARY_PERIOD: Duration = Duration::from_secs(60);

/// An entry, and the answer that waits for it.
pub(super) type Waiting = (Entry, Option<oneshot::Sender<()>>);

pub(super) struct Queue {
    waiting: VecDeque<Waiting>,
    /// The calls that were only counted, and since when.
    skipped: Option<(u64, Instant)>,
    /// When the allowance for anonymous callers is whole again.
    anonymous_until: Instant,
    is_closed: bool,
}

impl Queue {
    pub fn new() -> Self {
        let anonymous_until = Instant::now();
        Self { waiting: VecDeque::new(), skipped: None, anonymous_until, is_closed: false }
    }

    /// Once the log is closed, `stored` is dropped, and so its answer is never sent.
    pub fn push(&mut self, event: Event, stored: Option<oneshot::Sender<()>>) {
        let time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        if !self.is_closed {
            self.waiting.push_back((Entry { time, event }, stored));
        }
    }

    pub fn push_refusal(&mut self, call: Call, is_disk_full: bool) {
        let now = Instant::now();
        let next = self.anonymous_until.max(now) + ANONYMOUS_PERIOD;
        match call.caller {
            _ if self.waiting.len() >= MAX_WAITING => return self.skip(),
            CallerId::Anonymous
                if is_disk_full || next - now > ANONYMOUS_BURST * ANONYMOUS_PERIOD =>
            {
                return self.skip();
            }
            CallerId::Anonymous => self.anonymous_until = next,
            CallerId::Owner | CallerId::Client(_) => {}
        }
        self.push(Event::Call(call), None);
    }

    pub fn skip(&mut self) {
        self.skipped.get_or_insert((0, Instant::now())).0 += 1;
    }

    pub fn close(&mut self) {
        self.summarise(Duration::ZERO);
        self.push(Event::Stopped, None);
        self.is_closed = true;
    }

    /// Returns the next write, whether it is the last, and when to look again if nothing is pushed.
    pub fn take(&mut self) -> (Vec<Waiting>, bool, Duration) {
        self.summarise(SUMMARY_PERIOD);
        let mut batch = Vec::from_iter(self.waiting.drain(..self.waiting.len().min(MAX_BATCH)));
        for (entry, stored) in &mut batch {
            if let Event::Call(call) = &mut entry.event
                && stored.as_ref().is_some_and(oneshot::Sender::is_closed)
            {
                call.outcome = Outcome::Abandoned;
            }
        }
        let waited = self.skipped.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        (batch, self.is_closed && self.waiting.is_empty(), SUMMARY_PERIOD.saturating_sub(waited))
    }

    fn summarise(&mut self, after: Duration) {
        if let Some((count, _)) = self.skipped.take_if(|(_, since)| since.elapsed() >= after) {
            self.push(Event::Skipped(count), None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(caller: CallerId) -> Call {
        let (credential, model, version, identity) = Default::default();
        let outcome = Outcome::Invalid;
        Call { id: [0; 16], caller, credential, deployment: 1, model, version, identity, outcome }
    }

    fn events(mut queue: Queue) -> Vec<Event> {
        queue.close();
        queue.waiting.into_iter().map(|(entry, _)| entry.event).collect()
    }

    #[test]
    fn on_a_full_disk_anonymous_refusals_are_only_counted() {
        let mut queue = Queue::new();
        queue.push_refusal(refusal(CallerId::Anonymous), true);
        queue.push_refusal(refusal(CallerId::Owner), true);
        let owners = Event::Call(refusal(CallerId::Owner));
        assert_eq!(events(queue), [owners, Event::Skipped(1), Event::Stopped]);
    }

    #[test]
    fn refusals_take_bounded_memory_while_nothing_is_written() {
        let mut queue = Queue::new();
        (0..MAX_WAITING + 7).for_each(|_| queue.push_refusal(refusal(CallerId::Owner), false));
        assert_eq!(events(queue)[MAX_WAITING..], [Event::Skipped(7), Event::Stopped]);
    }
}
