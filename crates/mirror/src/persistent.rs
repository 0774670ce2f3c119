//! Persistent memory, where flushing a cache line makes it durable without a system call.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _mm_clflush, _mm_sfence};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::Store;

const LINE: usize = 64;

/// A [`Store`] in a file that is mapped into memory. Other processes can write the file, so no Rust
/// reference into the mapping is ever created.
pub struct Persistent {
    start: *mut u8,
    len: usize,
    /// Whether the CPU has `clwb`, which writes a cache line back without evicting it.
    has_clwb: bool,
}

// SAFETY: it owns the mapping. Handing it to another thread takes a locked instruction, which
// orders earlier flushes as a fence does.
unsafe impl Send for Persistent {}

impl Persistent {
    /// Maps `file`. Fails unless its file system gives direct access (DAX) to persistent memory.
    pub fn map(file: &File) -> io::Result<Self> {
        Self::with(file, MapFlags::SHARED_VALIDATE | MapFlags::SYNC)
    }

    /// Maps any file and runs the same instructions on it, for tests and benchmarks. **Nothing is
    /// durable.**
    pub fn pretend(file: &File) -> io::Result<Self> {
        Self::with(file, MapFlags::SHARED)
    }

    // Older compilers take `__cpuid_count` to be unsafe.
    #[allow(unused_unsafe)]
    fn with(file: &File, flags: MapFlags) -> io::Result<Self> {
        let (len, access) = (file.metadata()?.len() as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the system picks addresses that nothing else uses.
        let start = unsafe { mmap(ptr::null_mut(), len, access, flags, file, 0) }?.cast();
        // SAFETY: every x86-64 CPU has the instruction.
        let has_clwb = unsafe { __cpuid_count(7, 0) }.ebx >> 24 & 1 == 1;
        Ok(Self { start, len, has_clwb })
    }

    fn at(&self, offset: u64, len: usize) -> io::Result<*mut u8> {
        let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= self.len as u64);
        is_inside
            .then(|| self.start.wrapping_add(offset as usize))
            .ok_or(ErrorKind::UnexpectedEof.into())
    }
}

impl Store for Persistent {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        // SAFETY: `at` has checked the range, and `out` is not in the mapping.
        unsafe { self.at(offset, out.len())?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (to, before) = (self.at(offset, bytes.len())?, offset as usize % LINE);
        // SAFETY: as above. The mapping starts at a page, so each line lies in it.
        unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            for line in (0..before + bytes.len()).step_by(LINE).map(|at| to.sub(before).add(at)) {
                match self.has_clwb {
                    true => asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags)),
                    false => _mm_clflush(line),
                }
            }
        }
        Ok(())
    }

    #[allow(unused_unsafe)]
    fn fence(&mut self) -> io::Result<()> {
        // SAFETY: SSE is part of x86-64.
        unsafe { _mm_sfence() };
        Ok(())
    }
}

impl Drop for Persistent {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
