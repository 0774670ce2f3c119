//! What the enclaves of a node tell each other, in a file that all of them map.

use std::fs::OpenOptions;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use rustix::time::{ClockId, clock_gettime};

const MAGIC: u64 = u64::from_le_bytes(*b"CLOISEPC");
const MEMBERS: usize = 64;
const TAG_BYTES: usize = 96;
const SIZES: [u64; 2] = [offset_of!(Table, reloaded) as u64, size_of::<Table>() as u64];
/// A member that has published nothing for this many milliseconds has exited or is stopped.
const HEARTBEAT_TIMEOUT_MS: u64 = 1000;

#[repr(C)]
struct Table {
    magic: AtomicU64,
    capacity: AtomicU64,
    /// Counts the pages that were paged in. It serves as the time by which pages age.
    clock: AtomicU64,
    members: [Member; MEMBERS],
    /// Counts the pages that were paged in again after eviction. An older file ends before this
    /// field.
    reloaded: AtomicU64,
    /// For each member: its process ID, role and host name, separated by spaces.
    tags: [[AtomicU8; TAG_BYTES]; MEMBERS],
}

#[repr(C)]
struct Member {
    heartbeat: AtomicU64,
    pages: AtomicU64,
    /// When the oldest page that it can evict came in.
    oldest: AtomicU64,
}

pub(super) struct Node {
    map: MmapRaw,
    place: usize,
}

pub(super) struct NodeTotals {
    /// The pages in use over the capacity; negative if there is room.
    pub excess: i64,
    pub oldest: u64,
}

/// The state of a node's EPC, as a monitor reads it.
pub struct EpcUsage {
    /// The size of the EPC.
    pub capacity_bytes: u64,
    /// How many evicted pages were paged back in, over all enclaves.
    pub reloaded_pages: u64,
    /// The enclaves that are running.
    pub tenants: Vec<EnclaveUsage>,
}

/// One enclave's use of the EPC.
pub struct EnclaveUsage {
    /// Its process ID as it sees it, which in a container differs from the node's view.
    pub process: u32,
    /// The role that it gave when it joined.
    pub role: String,
    /// Its host name, which in Kubernetes is the name of its pod.
    pub host_name: String,
    /// The pages that it has in the EPC, including pinned ones.
    pub pages: u64,
}

impl EpcUsage {
    /// Reads the node's file without joining the node.
    pub fn of(path: &Path) -> io::Result<Self> {
        if std::fs::metadata(path)?.len() != SIZES[1] {
            return Err(foreign());
        }
        let file = OpenOptions::new().read(true).open(path)?;
        // Relaxed loads of this size are sound on memory that is mapped read-only.
        let node = Node { map: MmapOptions::new().map_raw_read_only(&file)?, place: 0 };
        let (table, now) = (node.table(), now());
        if table.magic.load(Relaxed) != MAGIC {
            return Err(foreign());
        }
        let tenant = |(member, tag): (&Member, &[AtomicU8; TAG_BYTES])| {
            let tag = tag.each_ref().map(|byte| byte.load(Relaxed));
            let tag = String::from_utf8_lossy(&tag);
            let mut words = tag.trim_end_matches('\0').splitn(3, ' ').map(String::from);
            let mut word = || words.next().unwrap_or_default();
            let (process, pages) = (word().parse().unwrap_or(0), member.pages.load(Relaxed));
            EnclaveUsage { process, role: word(), host_name: word(), pages }
        };
        let alive =
            table.members.iter().zip(&table.tags).filter(|(member, _)| member.is_alive(now));
        Ok(Self {
            capacity_bytes: table.capacity.load(Relaxed).saturating_mul(super::PAGE as u64),
            reloaded_pages: table.reloaded.load(Relaxed),
            tenants: alive.map(tenant).collect(),
        })
    }
}

impl Node {
    pub fn join(path: &Path, capacity: u64, role: &str) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        let (len, mut magic) = (file.metadata()?.len(), [0; 8]);
        if len > 0 {
            let is_read = SIZES.contains(&len) && file.read_exact_at(&mut magic, 0).is_ok();
            if !is_read || u64::from_ne_bytes(magic) != MAGIC {
                return Err(foreign());
            }
        }
        file.set_len(SIZES[1])?;
        let mut node = Self { map: MmapRaw::map_raw(&file)?, place: 0 };
        let (table, now) = (node.table(), now());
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
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let tag = format!("{} {role} {}", std::process::id(), host.trim());
        let bytes = tag.bytes().chain(std::iter::repeat(0));
        node.table().tags[node.place].iter().zip(bytes).for_each(|(to, b)| to.store(b, Relaxed));
        node.publish(0, u64::MAX);
        // The mapping would keep the lock.
        file.unlock().map(|()| node)
    }

    /// Advances the node's clock by `pages`, and returns the time of the first of them.
    pub fn stamp(&self, pages: usize) -> u64 {
        self.table().clock.fetch_add(pages as u64, Relaxed)
    }

    pub fn count_reload(&self) {
        self.table().reloaded.fetch_add(1, Relaxed);
    }

    pub fn publish(&self, pages: usize, oldest: u64) {
        let own = &self.table().members[self.place];
        own.pages.store(pages as u64, Relaxed);
        own.oldest.store(oldest, Relaxed);
        own.heartbeat.store(now(), Relaxed);
    }

    pub fn totals(&self) -> NodeTotals {
        let (table, now) = (self.table(), now());
        let alive = table.members.iter().filter(|member| member.is_alive(now));
        let pages: u64 = alive.clone().map(|member| member.pages.load(Relaxed)).sum();
        let oldest = alive.map(|member| member.oldest.load(Relaxed)).min().unwrap_or(u64::MAX);
        NodeTotals { excess: pages as i64 - table.capacity.load(Relaxed) as i64, oldest }
    }

    #[allow(unsafe_code)]
    fn table(&self) -> &Table {
        // SAFETY: the mapping is aligned and has that size, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

impl Member {
    fn is_alive(&self, now: u64) -> bool {
        self.heartbeat.load(Relaxed).abs_diff(now) < HEARTBEAT_TIMEOUT_MS
    }
}

fn foreign() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the file has other content; name a new one")
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
