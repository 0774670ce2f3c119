//! The one block of memory that a model runs in.
//!
//! It is mapped, not taken from the allocator, so that giving it back really lowers the RSS.

use std::io;
use std::ops::{DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapMut, UncheckedAdvice};

use crate::{Bytes, Error};

/// A multiple of the page size of every supported system.
const PAGE: usize = 64 << 10;

/// A source of memory for pools, in place of the system's anonymous mappings.
pub trait Memory: Send + Sync {
    /// Reserves `len` bytes of addresses.
    fn map(&self, len: usize) -> io::Result<Box<dyn Mapping>>;

    /// The number of pages that it has had to page back in.
    fn faults(&self) -> u64;
}

/// Zeroed pages, of which a part at the front is in use.
pub trait Mapping: DerefMut<Target = [u8]> + Send + Sync {
    /// Makes the first `len` bytes usable, if mapping them was not enough for that.
    fn grow(&mut self, _len: usize) -> io::Result<()> {
        Ok(())
    }

    /// Gives back the pages from `start` on.
    fn release(&mut self, start: usize) -> io::Result<()>;
}

/// A block of memory that can grow, and can give pages back to the system.
#[derive(Default)]
pub struct Pool {
    memory: Option<Arc<dyn Memory>>,
    map: Option<Box<dyn Mapping>>,
    /// The bytes that may have been touched.
    used: usize,
}

impl Mapping for MmapMut {
    #[allow(unsafe_code)]
    fn release(&mut self, start: usize) -> io::Result<()> {
        // SAFETY: this changes the pages' content, and `&mut self` proves that nothing refers to it.
        unsafe { self.unchecked_advise_range(UncheckedAdvice::DontNeed, start, self.len() - start) }
    }
}

fn map_plainly(len: usize) -> io::Result<Box<dyn Mapping>> {
    let map = MmapMut::map_anon(len)?;
    // Keeps plaintext out of core dumps, where the system can.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::DontDump);
    Ok(Box::new(map))
}

impl Pool {
    /// An empty pool that takes its pages from `memory`, or else from the system.
    pub fn new(memory: Option<Arc<dyn Memory>>) -> Self {
        Self { memory, map: None, used: 0 }
    }

    /// The number of usable bytes.
    pub fn len(&self) -> usize {
        self.used
    }

    /// Whether it has no usable bytes.
    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    /// The usable bytes, for reading.
    pub fn view(&self) -> &[u8] {
        self.map.as_ref().map_or(&[], |map| &map[..self.used])
    }

    /// The usable bytes, for writing.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.map.as_mut().map_or(&mut [], |map| &mut map[..self.used])
    }

    /// Makes `len` bytes usable, and returns how many kept their content. If that takes a new
    /// mapping, it reserves `spare` more bytes of addresses to grow into.
    pub fn extend(&mut self, len: usize, spare: usize) -> Result<usize, Error> {
        let failed = |error| Error::Reserve(Bytes(len), error);
        let map = match &mut self.map {
            Some(map) if map.len() >= len => map,
            map => {
                (*map, self.used) = (None, 0);
                let whole = (len + spare).max(1).next_multiple_of(PAGE);
                let new = self
                    .memory
                    .as_ref()
                    .map_or_else(|| map_plainly(whole), |memory| memory.map(whole));
                map.insert(new.map_err(failed)?)
            }
        };
        let kept = self.used;
        map.grow(len).map_err(failed)?;
        self.used = kept.max(len);
        Ok(kept)
    }

    /// Gives back what lies beyond `len`, and returns how many bytes kept their content.
    pub fn shrink(&mut self, len: usize) -> usize {
        if self.used > len {
            self.used = len / PAGE * PAGE;
            if self.used == 0 || self.map.as_mut().is_none_or(|map| map.release(self.used).is_err())
            {
                (self.map, self.used) = (None, 0);
            }
        }
        self.used
    }

    /// The bytes of addresses that it has reserved, which in SGX are as scarce as memory.
    pub fn span(&self) -> usize {
        self.map.as_ref().map_or(0, |map| map.len())
    }
}

// SAFETY: these are their signatures in glibc, and any arguments are valid.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
    safe fn mallopt(option: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
}

/// Tunes glibc's allocator for a process that promises its peak memory. Call it before starting any
/// thread. By default, glibc keeps a heap for each thread, and holds on to freed blocks as large as
/// the largest so far.
pub fn keep_heap_small() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let (mmap_threshold, arena_max) = (-3, -8);
        mallopt(mmap_threshold, 128 << 10);
        mallopt(arena_max, 1);
    }
}

/// Gives freed heap back to the system.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    malloc_trim(0);
}

/// The parts of the working memory that a step may only read.
#[derive(Clone, Copy)]
pub(super) struct ReadOnly<'a>([(usize, &'a [u8]); 3]);

/// Borrows two ranges for writing, and everything else for reading.
///
/// It panics if the two overlap, and so does a read that overlaps either. A faulty plan therefore
/// cannot corrupt a result within a step.
pub(super) fn split<'a>(
    mut bytes: &'a mut [u8],
    ranges: [&Range<usize>; 2],
) -> ([&'a mut [u8]; 2], ReadOnly<'a>) {
    let order = if ranges[0].start <= ranges[1].start { [0, 1] } else { [1, 0] };
    let (mut lent, mut rest) = (<[&mut [u8]; 2]>::default(), [(0, &[][..]); 3]);
    let mut position = 0;
    for which in order.into_iter().filter(|&which| !ranges[which].is_empty()) {
        let (before, from) = bytes.split_at_mut(ranges[which].start - position);
        (lent[which], bytes) = from.split_at_mut(ranges[which].len());
        rest[which] = (position, before);
        position = ranges[which].end;
    }
    rest[2] = (position, bytes);
    (lent, ReadOnly(rest))
}

/// An empty slice may have any address, which a cast would refuse.
pub(super) fn floats_mut(bytes: &mut [u8]) -> &mut [f32] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

impl<'a> ReadOnly<'a> {
    pub fn get(&self, range: &Range<usize>) -> &'a [u8] {
        let within = |&(start, bytes): &(usize, &'a [u8])| {
            bytes.get(range.start.checked_sub(start)?..range.end - start)
        };
        self.0.iter().find_map(within).expect("a step reads nothing that it writes")
    }
}
