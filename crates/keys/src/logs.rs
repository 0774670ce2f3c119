//! The registry of a service's audit logs, by which an owner notices a log that is missing or cut.

use cloister_attest::Time;
use cloister_protocol::reports::{LogNumber, LogPosition, LogRegistry, RegisteredLog, ServerId};
use cloister_vault::random;

/// The registry is part of a record, which is read for each new client.
const MAX_LOGS: usize = 1024;

/// Notes how far a server's log has got. Returns the log's number, and whether anything is new.
pub(crate) fn note(
    registry: &mut LogRegistry,
    (server, position): (ServerId, LogPosition),
    time: Time,
) -> (LogNumber, bool) {
    let first = || LogNumber { series: u64::from_le_bytes(random()), number: 0 };
    let last = registry.last.get_or_insert_with(first);
    if let Some(log) = registry.logs.iter_mut().find(|log| log.server == server) {
        let is_news = position > log.position;
        if is_news {
            (log.position, log.time) = (position, time);
        }
        return (LogNumber { number: log.number, ..*last }, is_news);
    }
    last.number += 1;
    if registry.logs.len() >= MAX_LOGS {
        let quietest = (0..registry.logs.len()).min_by_key(|&at| registry.logs[at].time);
        registry.logs.remove(quietest.expect("there are some"));
    }
    registry.logs.push(RegisteredLog { number: last.number, server, position, time });
    (*last, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_registry_keeps_counting_and_keeps_the_servers_that_report() {
        let (mut registry, busy) = (LogRegistry::default(), ServerId([0; 12]));
        for nth in 1..=2 * MAX_LOGS as u64 {
            let position = LogPosition { records: nth, is_closed: false };
            assert_eq!(note(&mut registry, (busy, position), Time(nth)).0.number, 1);
            let new = (ServerId(random()), position);
            assert_eq!(note(&mut registry, new, Time(nth)).0.number, nth + 1);
        }
        assert_eq!(registry.logs.len(), MAX_LOGS);
        let earlier = (busy, LogPosition { records: 3, is_closed: true });
        assert!(!note(&mut registry, earlier, Time(0)).1);
    }
}
