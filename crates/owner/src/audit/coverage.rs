//! Whether the segments that were found are all of a service's logs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use cloister_attest::Time;
use cloister_protocol::ServiceId;
use cloister_protocol::audit::SegmentHeader;
use cloister_protocol::reports::{LogNumber, LogPosition, LogRegistry, RegisteredLog, ServerId};

use super::Audit;

/// What was found of one server's log.
#[derive(Default)]
pub(super) struct ServerLog {
    /// By number: when each was begun, and its records.
    segments: BTreeMap<u64, (Time, Range<u64>)>,
    /// The records of the segment that is being read.
    seen: HashSet<u64>,
    /// What key services have numbered the log.
    pub numbers: Vec<LogNumber>,
    pub is_closed: bool,
}

/// Checks one service, and adds its findings to `audit`.
pub(super) struct Coverage<'a> {
    pub service: &'a ServiceId,
    /// What lies before this time may have been deleted.
    pub since: Option<Time>,
    pub audit: &'a mut Audit,
}

impl ServerLog {
    /// Whether this record belongs to a segment that begins with `first`, and is new in it.
    pub fn mark(&mut self, record: u64, first: u64) -> bool {
        record >= first && self.seen.insert(record)
    }

    /// Ends a segment whose last record in the file is followed by number `next`.
    pub fn add_segment(&mut self, header: &SegmentHeader, next: u64) {
        let end = self.seen.drain().map(|record| record + 1).fold(next, u64::max);
        self.segments.insert(header.segment, (header.time, header.first_record..end));
    }

    pub fn end(&self) -> LogPosition {
        let records = self.segments.values().map(|(_, records)| records.end).max().unwrap_or(0);
        LogPosition { records, is_closed: self.is_closed }
    }

    fn begun(&self) -> Option<Time> {
        self.segments.values().next().map(|(time, _)| *time)
    }
}

impl Coverage<'_> {
    pub fn check(
        &mut self,
        logs: &BTreeMap<ServerId, ServerLog>,
        known: &BTreeMap<ServerId, RegisteredLog>,
        registry: Option<&LogRegistry>,
    ) {
        let mut open = 0;
        for (server, log) in logs {
            self.check_segments(*server, log);
            let reported = known.get(server).map(|it| it.position);
            match reported {
                Some(reported) if reported.records > log.end().records => self.problem(format!(
                    "the log of server {server} is cut: it has {} of at least {} records",
                    log.end().records,
                    reported.records
                )),
                _ => {
                    open += usize::from(!log.is_closed && !reported.is_some_and(|it| it.is_closed))
                }
            }
        }
        if open > 0 {
            self.audit.notes.push(format!(
                "{open} of {}'s logs have no last record, since their servers still run or were \
                 killed; the end of such a log could be cut unnoticed",
                self.service.name()
            ));
        }
        let gone = known.values().filter(|it| !logs.contains_key(&it.server));
        for RegisteredLog { server, time, .. } in gone {
            if self.since.is_none_or(|since| since <= *time) {
                self.problem(format!(
                    "the log of server {server} is missing; if you have archived it, give --since \
                     a time after {time}"
                ));
            }
        }
        self.check_numbers(logs, registry);
    }

    fn check_segments(&mut self, server: ServerId, log: &ServerLog) {
        let (mut segment, mut record) = (0, 0);
        for (&number, (begun, records)) in &log.segments {
            let is_past = self.since.is_some_and(|since| *begun <= since);
            if number != segment && !is_past {
                let missing = cloister_protocol::audit::stem(server, segment);
                self.problem(format!(
                    "{missing}.log is missing or damaged, which leaves a gap; if you have archived \
                     it, add --since {begun}"
                ));
            } else if records.start > record && !is_past {
                let (cut, count) =
                    (cloister_protocol::audit::stem(server, number - 1), records.start - record);
                self.problem(format!("{cut}.log is cut: {count} records are missing at its end"));
            }
            (segment, record) = (number + 1, records.end);
        }
    }

    /// The registry lists only the recent logs. An older one shows as a gap in their numbers.
    fn check_numbers(
        &mut self,
        logs: &BTreeMap<ServerId, ServerLog>,
        registry: Option<&LogRegistry>,
    ) {
        let last = registry.and_then(|registry| registry.last);
        let listed = registry
            .iter()
            .flat_map(|registry| &registry.logs)
            .filter_map(|log| Some((LogNumber { number: log.number, ..last? }, log.server)));
        let listed = BTreeMap::from_iter(listed);
        let mut found = BTreeMap::from_iter(listed.keys().map(|number| (*number, None)));
        for (server, log) in logs {
            for number in &log.numbers {
                if listed.get(number).is_some_and(|other| other != server) {
                    self.problem(format!(
                        "two servers' logs have number {}: the key service was rolled back or forked",
                        number.number
                    ));
                }
                found.insert(*number, log.begun());
            }
        }
        for series in BTreeSet::from_iter(found.keys().map(|number| number.series)) {
            let own = found.iter().filter(|(number, _)| number.series == series);
            let is_past = |begun: &Option<Time>| begun.zip(self.since).is_some_and(|(a, b)| a <= b);
            let start = own.clone().filter(|(_, begun)| is_past(begun)).map(|it| it.0.number).max();
            let own = Vec::from_iter(own.map(|it| it.0.number).filter(|it| Some(*it) > start));
            let missing = own.last().map_or(0, |last| last - start.unwrap_or(0) - own.len() as u64);
            if missing > 0 {
                self.problem(format!("the logs of {missing} earlier servers are missing"));
            }
            if last.is_some_and(|last| last.series != series) {
                self.audit.notes.push(format!(
                    "some of {}'s logs are from before a recovery; the last of those could be \
                     missing unnoticed",
                    self.service.name()
                ));
            }
        }
    }

    fn problem(&mut self, problem: String) {
        self.audit.problems.push(format!("{}: {problem}", self.service.name()));
    }
}
