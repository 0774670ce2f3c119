//! One process's pages in the EPC. Each process evicts its own, when they are the node's oldest.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::PAGE;
use super::node::Node;
use super::userfault::{self, Faults};
use crate::lock;

/// Linux's SGX driver evicts this many pages at once.
const EVICTED_AT_ONCE: usize = 16;
/// An instruction needs several pages at once, so each process may keep these.
const LEAST_PAGES: usize = 64;
/// By how many pages the node may exceed its capacity while the process that has the oldest pages
/// is asleep.
const SLACK: i64 = 128;
/// Pages that came in this close together count as equally old.
const SAME_AGE: u64 = 512;
const TICK: Duration = Duration::from_millis(1);
const IDLE_TICK: Duration = Duration::from_millis(20);

pub(super) struct Pager {
    pub faults: Faults,
    node: Node,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    /// The arrival time and address of each resident page, the oldest first.
    order: VecDeque<(u64, usize)>,
    present: HashSet<usize>,
    pinned: usize,
    reloaded: u64,
}

impl Pager {
    pub fn new(node: Node) -> io::Result<Self> {
        Ok(Self { faults: Faults::open()?, node, pages: Mutex::default() })
    }

    pub fn serve(&self) {
        let (mut timeout, mut counted) = (TICK, None::<Instant>);
        loop {
            if counted.is_none_or(|counted| counted.elapsed() > 5 * IDLE_TICK) {
                (lock(&self.pages).pinned, counted) = (pinned_pages(), Some(Instant::now()));
            }
            let page = self.faults.next(timeout);
            timeout = if self.make_room() > -4 * SLACK { TICK } else { IDLE_TICK };
            if let Some(page) = page {
                // Under the lock, or it could be evicted before it is mapped, and then stay for good.
                let mut pages = lock(&self.pages);
                if pages.present.insert(page) {
                    pages.order.push_back((self.node.stamp(1), page));
                    pages.reloaded += 1;
                    self.node.count_reload();
                }
                self.faults.resolve(page);
            }
        }
    }

    pub fn reloaded(&self) -> u64 {
        lock(&self.pages).reloaded
    }

    pub fn add(&self, addresses: Range<usize>) {
        let mut pages = lock(&self.pages);
        let stamp = self.node.stamp(addresses.len() / PAGE);
        pages.order.extend(addresses.clone().step_by(PAGE).map(|page| (stamp, page)));
        pages.present.extend(addresses.step_by(PAGE));
        self.publish(&pages);
    }

    pub fn forget(&self, addresses: Range<usize>) {
        let mut pages = lock(&self.pages);
        pages.order.retain(|(_, page)| !addresses.contains(page));
        pages.present.retain(|page| !addresses.contains(page));
        self.publish(&pages);
    }

    /// Evicts pages, or waits for other processes to, until a page can come in. Returns the pages
    /// in use beyond the node's capacity.
    pub fn make_room(&self) -> i64 {
        loop {
            let mut pages = lock(&self.pages);
            let (own, totals) = (self.publish(&pages), self.node.totals());
            if totals.excess < 0 || totals.oldest == u64::MAX {
                return totals.excess;
            } else if own <= totals.oldest.saturating_add(SAME_AGE) {
                pages.evict();
            } else if totals.excess <= SLACK {
                return totals.excess;
            } else {
                drop(pages);
                std::thread::sleep(TICK / 10);
            }
        }
    }

    /// Tells the node this process's page count and the arrival time of its oldest page, and
    /// returns that time.
    fn publish(&self, pages: &Pages) -> u64 {
        let oldest = pages
            .order
            .front()
            .filter(|_| pages.order.len() > LEAST_PAGES)
            .map_or(u64::MAX, |(stamp, _)| *stamp);
        self.node.publish(pages.pinned + pages.order.len(), oldest);
        oldest
    }
}

impl Pages {
    #[allow(unsafe_code)]
    fn evict(&mut self) {
        let mut victims =
            [(); EVICTED_AT_ONCE].map(|()| self.order.pop_front().expect("more are kept").1);
        victims.iter().for_each(|page| _ = self.present.remove(page));
        victims.sort_unstable();
        for run in victims.chunk_by(|a, b| a + PAGE == *b) {
            // SAFETY: a region has its pages forgotten, under this lock, before it is unmapped.
            unsafe { userfault::unmap(run[0], run.len()) };
        }
    }
}

/// Counts the resident pages of the program, its stacks and its heap.
fn pinned_pages() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let lines =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("RssFile:"));
    lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<usize>().ok()).sum::<usize>()
        * 1024
        / PAGE
}
