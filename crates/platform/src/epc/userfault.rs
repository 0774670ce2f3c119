//! Linux's userfaultfd, for faults on shared memory whose pages are there but not mapped. Unmapping
//! such a page never changes what it holds. Faults of user code alone need no privilege.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use memmap2::{MmapMut, UncheckedAdvice};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{Advice, UserfaultfdFlags, madvise, userfaultfd};

use super::PAGE;

const API: u64 = 0xaa;
const USER_MODE_ONLY: u32 = 1;
const FEATURE_MINOR_SHMEM: u64 = 1 << 10;
const MODE_MINOR: u64 = 4;
const HANDSHAKE: Opcode = opcode::read_write::<[u64; 3]>(API as u8, 0x3f);
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(API as u8, 0);
const WAKE: Opcode = opcode::read::<[u64; 2]>(API as u8, 2);
const CONTINUE: Opcode = opcode::read_write::<[u64; 4]>(API as u8, 7);

pub(super) struct Faults(OwnedFd);

impl Faults {
    pub fn open() -> io::Result<Self> {
        if rustix::param::page_size() != PAGE {
            return Err(io::Error::other("it needs a kernel with pages of 4 KiB, as SGX has"));
        }
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: nothing here has the descriptor change the content of any memory.
        let opened = unsafe { userfaultfd(flags) }.map(Self).map_err(io::Error::from);
        let negotiated = opened.and_then(|faults| {
            faults.control::<HANDSHAKE, 3>([API, FEATURE_MINOR_SHMEM, 0]).map(|()| faults)
        });
        negotiated.map_err(|error| {
            io::Error::other(format!("it needs userfaultfd, in Linux 5.14 or later: {error}"))
        })
    }

    pub fn map(&self, len: usize) -> io::Result<MmapMut> {
        let file = File::from(memfd_create("epc", MemfdFlags::CLOEXEC)?);
        file.set_len(len as u64)?;
        // SAFETY: the mapping is all that refers to the file once this returns.
        let map = unsafe { MmapMut::map_mut(&file) }?;
        self.control::<REGISTER, 4>([map.as_ptr() as u64, len as u64, MODE_MINOR, 0])?;
        Ok(map)
    }

    /// The page that a thread waits for, if one does within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<usize> {
        let mut message = [[0; 8]; 4];
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout.try_into().ok()?)).ok()?;
        rustix::io::read(&self.0, message.as_flattened_mut()).ok()?;
        Some(usize::from_ne_bytes(message[2]) / PAGE * PAGE)
    }

    /// Maps the page, and wakes the threads that wait for it. It may be mapped already, if two
    /// threads faulted on it.
    pub fn resolve(&self, page: usize) {
        if self.control::<CONTINUE, 4>([page as u64, PAGE as u64, 0, 0]).is_err() {
            let _ = self.control::<WAKE, 2>([page as u64, PAGE as u64]);
        }
    }

    fn control<const CODE: Opcode, const N: usize>(&self, mut words: [u64; N]) -> io::Result<()> {
        // SAFETY: each code above has the size of its argument, which is plain numbers.
        Ok(unsafe { ioctl(&self.0, Updater::<CODE, _>::new(&mut words)) }?)
    }
}

/// # Safety
/// The pages must lie in a live mapping of [`Faults::map`].
pub(super) unsafe fn unmap(start: usize, pages: usize) {
    // SAFETY: on a shared mapping this keeps the content.
    let _ = unsafe { madvise(start as *mut _, pages * PAGE, Advice::LinuxDontNeed) };
}

/// Frees the pages from `start` on, which then read as zeros.
pub(super) fn remove(map: &mut MmapMut, start: usize) -> io::Result<()> {
    // SAFETY: `&mut` proves that nothing refers to their content.
    unsafe { map.unchecked_advise_range(UncheckedAdvice::Remove, start, map.len() - start) }
}
