//! What the enclaves of a node tell each other, in a file that all of them map.

use std::fs::OpenOptions;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;
use rustix::time::{ClockId, clock_gettime};

const MAGIC: u64 = u64::from_le_bytes(*b"CLOISEPC");
const MEMBERS: usize = 64;
/// In milliseconds. A member that has been silent for this long is gone, or stopped.
const SILENCE: u64 = 1000;

#[repr(C)]
struct Table {
    magic: AtomicU64,
    capacity: AtomicU64,
    /// Counts the pages that have come in.
    clock: AtomicU64,
    members: [Member; MEMBERS],
}

#[repr(C)]
struct Member {
    heard: AtomicU64,
    pages: AtomicU64,
    /// When the oldest page that it can evict came in.
    oldest: AtomicU64,
}

pub(super) struct Node {
    map: MmapRaw,
    place: usize,
}

pub(super) struct Census {
    /// The pages in use over the capacity; negative if there is room.
    pub excess: i64,
    pub oldest: u64,
}

impl Node {
    pub fn join(path: &Path, capacity: u64) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        let (len, foreign) = (file.metadata()?.len(), || {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                "the file has other content; name a new one",
            )
        });
        match len {
            0 => file.set_len(size_of::<Table>() as u64)?,
            _ if len != size_of::<Table>() as u64 => return Err(foreign()),
            _ => {}
        }
        let mut node = Self { map: MmapRaw::map_raw(&file)?, place: 0 };
        let (table, now) = (node.table(), now());
        if len > 0 && table.magic.load(Relaxed) != MAGIC {
            return Err(foreign());
        }
        let theirs = table.capacity.load(Relaxed);
        if theirs != capacity && table.members.iter().any(|member| member.is_alive(now)) {
            let problem = format!(
                "its other enclaves have {} MiB; give all the same size",
                theirs as f64 / 256.0
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        table.magic.store(MAGIC, Relaxed);
        table.capacity.store(capacity, Relaxed);
        let free = table.members.iter().position(|member| !member.is_alive(now));
        node.place = free
            .ok_or_else(|| io::Error::other(format!("it has its limit of {MEMBERS} enclaves")))?;
        node.publish(0, u64::MAX);
        // The mapping would keep the lock.
        file.unlock().map(|()| node)
    }

    /// The time of the first of `pages` that come in now.
    pub fn stamp(&self, pages: usize) -> u64 {
        self.table().clock.fetch_add(pages as u64, Relaxed)
    }

    pub fn publish(&self, pages: usize, oldest: u64) {
        let own = &self.table().members[self.place];
        own.pages.store(pages as u64, Relaxed);
        own.oldest.store(oldest, Relaxed);
        own.heard.store(now(), Relaxed);
    }

    pub fn census(&self) -> Census {
        let (table, now) = (self.table(), now());
        let alive = table.members.iter().filter(|member| member.is_alive(now));
        let pages: u64 = alive.clone().map(|member| member.pages.load(Relaxed)).sum();
        let oldest = alive.map(|member| member.oldest.load(Relaxed)).min().unwrap_or(u64::MAX);
        Census { excess: pages as i64 - table.capacity.load(Relaxed) as i64, oldest }
    }

    #[allow(unsafe_code)]
    fn table(&self) -> &Table {
        // SAFETY: the mapping is aligned and has that size, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

impl Member {
    fn is_alive(&self, now: u64) -> bool {
        self.heard.load(Relaxed).abs_diff(now) < SILENCE
    }
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
