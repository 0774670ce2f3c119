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

/// As Linux's driver evicts them.
const EVICTED_AT_ONCE: usize = 16;
/// An instruction needs several pages at once, so each process may keep these.
const LEAST_PAGES: usize = 64;
/// The pages by which the node may be over, while the process that has the oldest is asleep.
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
    /// The addresses of those that are in, each with when it came, the oldest first.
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
        let (mut patience, mut counted) = (TICK, None::<Instant>);
        loop {
            if counted.is_none_or(|counted| counted.elapsed() > 5 * IDLE_TICK) {
                (lock(&self.pages).pinned, counted) = (pinned_pages(), Some(Instant::now()));
            }
            let page = self.faults.next(patience);
            patience = if self.make_way() > -4 * SLACK { TICK } else { IDLE_TICK };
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

    /// Evicts, or waits for others to, until a page can come in. Gives the node's excess.
    pub fn make_way(&self) -> i64 {
        loop {
            let mut pages = lock(&self.pages);
            let (own, census) = (self.publish(&pages), self.node.census());
            if census.excess < 0 || census.oldest == u64::MAX {
                return census.excess;
            } else if own <= census.oldest.saturating_add(SAME_AGE) {
                pages.evict();
            } else if census.excess <= SLACK {
                return census.excess;
            } else {
                drop(pages);
                std::thread::sleep(TICK / 10);
            }
        }
    }

    /// Gives the age that it has told the others.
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

/// The program, its stacks and its heap.
fn pinned_pages() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let lines =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("RssFile:"));
    lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<usize>().ok()).sum::<usize>()
        * 1024
        / PAGE
}
