//! Emulates SGX's enclave page cache (EPC): a fixed number of pages that the simulated enclaves of
//! one node share.
//!
//! A page that is evicted is unmapped. Touching it then faults, and the thread sleeps until this
//! process's pager has made room and mapped it again. The node's oldest pages are evicted first,
//! whichever process has them. Only a [`Region`] is paged; the rest of a process counts as pinned.

mod bounce;
mod node;
mod pager;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod userfault;

use std::io;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

pub use bounce::BounceBuffered;
use memmap2::MmapMut;
pub use node::{EnclaveUsage, EpcUsage};
use pager::Pager;

const PAGE: usize = 4096;

/// This process's share in a node's emulated EPC.
#[derive(Clone)]
pub struct Epc(Arc<Pager>);

/// Zeroed memory that can be paged. Only the committed pages, at its start, count against the EPC.
pub struct Region {
    pager: Arc<Pager>,
    map: MmapMut,
    committed: usize,
}

impl Epc {
    /// Joins the EPC of `bytes` that all processes naming the file `node` share, until this process
    /// ends. The file is created if need be. `role` is one word, for a monitor to show.
    pub fn join(node: &Path, bytes: usize, role: &str) -> io::Result<Self> {
        let pager = Arc::new(Pager::new(node::Node::join(node, (bytes / PAGE) as u64, role)?)?);
        let serving = pager.clone();
        std::thread::Builder::new().name("pager".into()).spawn(move || serving.serve())?;
        Ok(Self(pager))
    }

    /// Reserves a region of `len` bytes, of which none is committed yet.
    pub fn map(&self, len: usize) -> io::Result<Region> {
        let map = self.0.faults.map(len.next_multiple_of(PAGE))?;
        Ok(Region { pager: self.0.clone(), map, committed: 0 })
    }

    /// How many of this process's pages were evicted and then paged back in.
    pub fn faults(&self) -> u64 {
        self.0.reloaded()
    }
}

impl Region {
    /// Makes the first `len` bytes usable, at the cost of the node's oldest pages.
    pub fn commit(&mut self, len: usize) {
        while self.committed < len {
            self.pager.make_room();
            let pages = self.committed..len.min(self.committed + 32 * PAGE).next_multiple_of(PAGE);
            self.map[pages.clone()]
                .iter_mut()
                .step_by(PAGE)
                .for_each(|byte| *std::hint::black_box(byte) = 0);
            self.pager.add(self.address(pages.start)..self.address(pages.end));
            self.committed = pages.end;
        }
    }

    /// Frees the pages from the offset `start` on, which must be a multiple of the page size.
    pub fn release(&mut self, start: usize) -> io::Result<()> {
        self.pager.forget(self.address(start)..self.address(self.committed));
        self.committed = start.min(self.committed);
        userfault::remove(&mut self.map, start)
    }

    fn address(&self, offset: usize) -> usize {
        self.map.as_ptr() as usize + offset
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.pager.forget(self.address(0)..self.address(self.committed));
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}
