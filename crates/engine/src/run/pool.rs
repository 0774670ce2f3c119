//! The one block of memory that a model runs in.
//!
//! It is mapped, not taken from the allocator, so that giving it back really lowers the RSS.

use std::ops::Range;

use memmap2::{MmapMut, UncheckedAdvice};

use crate::{Bytes, Error};

/// A multiple of the page size of every supported system.
const PAGE: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Pool {
    map: Option<MmapMut>,
    /// The bytes that may have been touched.
    used: usize,
}

impl Pool {
    pub fn bytes(&mut self) -> &mut [u8] {
        self.map.as_mut().map_or(&mut [], |map| &mut map[..self.used])
    }

    /// Makes `len` bytes usable, and returns how many kept their content. If that takes a new
    /// mapping, it has `spare` more bytes of addresses to grow into.
    pub fn extend(&mut self, len: usize, spare: usize) -> Result<usize, Error> {
        if self.map.as_ref().is_none_or(|map| map.len() < len) {
            *self = Self::default();
            let map = MmapMut::map_anon((len + spare).max(1).next_multiple_of(PAGE));
            let map = map.map_err(|error| Error::Reserve(Bytes(len), error))?;
            // Keeps plaintext out of core dumps, where the system can.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::DontDump);
            self.map = Some(map);
        }
        let kept = self.used;
        self.used = kept.max(len);
        Ok(kept)
    }

    /// Gives back what lies beyond `len`, and returns how many bytes kept their content.
    #[allow(unsafe_code)]
    pub fn shrink(&mut self, len: usize) -> usize {
        if self.used > len {
            let start = len / PAGE * PAGE;
            let released = self.map.as_mut().filter(|_| start > 0).is_some_and(|map| {
                let advice = UncheckedAdvice::DontNeed;
                // SAFETY: this changes the pages' content, and `&mut self` proves that nothing
                // refers to it.
                unsafe { map.unchecked_advise_range(advice, start, map.len() - start) }.is_ok()
            });
            if released {
                self.used = start;
            } else {
                *self = Self::default();
            }
        }
        self.used
    }
}

// SAFETY: these are their signatures in glibc, and any arguments are valid.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
    safe fn mallopt(option: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
}

/// For a process that promises its peak memory, before it starts any thread. Left alone, glibc
/// keeps a heap for each thread, and holds on to freed blocks as large as the largest so far.
pub fn keep_heap_small() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let (mmap_threshold, arena_max) = (-3, -8);
        mallopt(mmap_threshold, 128 << 10);
        mallopt(arena_max, 1);
    }
}

/// Gives freed heap back to the system.
pub(super) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    malloc_trim(0);
}

/// The parts of the working memory that a step may only read.
pub(super) struct Rest<'a>([(usize, &'a [u8]); 3]);

/// Lends out two ranges for writing and everything else for reading.
///
/// Panics if they overlap, as reading one of them does: a faulty plan cannot corrupt a result
/// within a step.
pub(super) fn split<'a>(
    mut bytes: &'a mut [u8],
    ranges: [&Range<usize>; 2],
) -> ([&'a mut [u8]; 2], Rest<'a>) {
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
    (lent, Rest(rest))
}

/// An empty slice may have any address, which a cast would refuse.
pub(super) fn floats_mut(bytes: &mut [u8]) -> &mut [f32] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

impl<'a> Rest<'a> {
    pub fn get(&self, range: &Range<usize>) -> &'a [u8] {
        let within = |&(start, bytes): &(usize, &'a [u8])| {
            bytes.get(range.start.checked_sub(start)?..range.end - start)
        };
        self.0.iter().find_map(within).expect("a step reads nothing that it writes")
    }
}
