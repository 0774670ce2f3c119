//! Sealed files under Gramine, read without leaving the enclave.
//!
//! ```text
//! host/models/m.sealed ─┬─ /host/models/m.sealed   an allowed file: its length, by `pread`
//!                       └─ /mapped/m.sealed        `untrusted_shm`: its bytes, by a shared mapping
//! ```
//!
//! The manifest mounts the folder twice, because an `untrusted_shm` mount can neither be listed nor
//! read. Its mappings lie outside the enclave, so they use no EPC and the host can write to them at
//! any time. Nothing here makes a reference to that memory: it is only copied.

#![allow(unsafe_code)]

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use cloister_vault::{Blob, BlobStatus, BlobStore, Error, FolderStore, cancel, open_regular};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// The size and the alignment of every read of the host's memory.
const WORD: usize = 8;
/// The bytes that tell two files apart. They include a sealed file's header, with its random salt.
const FINGERPRINT_LEN: usize = 256;
/// No file is taken to be longer.
const MAX_LEN: u64 = 1 << 42;

/// The sealed files of a folder under Gramine. Those that lie directly in `mounted` are read
/// through a mapping, and all others, or any that cannot be mapped, with `pread`.
pub struct MappedFolder {
    /// The files to list.
    pub files: FolderStore,
    /// The absolute path of the folder that is mounted twice.
    pub mounted: PathBuf,
    /// Where it is mounted as `untrusted_shm`.
    pub shared: PathBuf,
}

/// A host's file. Gramine's `stat` gives no times, and for ever the length that a path had when it
/// was first used, so the status comes from reading the file instead.
struct HostFile {
    file: File,
    mapping: Option<Mapping>,
    /// The length when it was last measured. To touch the mapping beyond the file's end is fatal.
    len: AtomicU64,
    fingerprint: u64,
}

/// A read-only, shared mapping of the start of a file.
struct Mapping {
    start: *const u8,
    len: usize,
}

impl BlobStore for MappedFolder {
    fn list(&self) -> Result<Vec<PathBuf>, Error> {
        self.files.list()
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Blob>, Error> {
        let mut file = HostFile::open(path)?;
        file.mapping = self.map(path, &file);
        Ok(Box::new(file))
    }
}

impl MappedFolder {
    fn map(&self, path: &Path, file: &HostFile) -> Option<Mapping> {
        if path::absolute(path).ok()?.parent()? != self.mounted {
            return None;
        }
        let shared = File::open(self.shared.join(path.file_name()?)).ok()?;
        // If the path was replaced in between, `shared` may be another file, and a shorter one.
        let (again, len) = (HostFile::open(path).ok()?, file.len.load(Ordering::Relaxed));
        if (again.fingerprint, again.len.into_inner()) != (file.fingerprint, len) {
            return None;
        }
        Mapping::new(&shared, len.try_into().ok()?).ok()
    }
}

impl HostFile {
    fn open(path: &Path) -> Result<Self, Error> {
        Self::of(open_regular(path)?).map_err(Error::io("read", path))
    }

    fn of(file: File) -> io::Result<Self> {
        let len = measure_len(&file, file.metadata()?.len())?;
        let (mut start, mut hash) = ([0; FINGERPRINT_LEN], DefaultHasher::new());
        pread(&file, &mut start, 0)?;
        hash.write(&start);
        Ok(Self { file, mapping: None, len: len.into(), fingerprint: hash.finish() })
    }
}

impl Blob for HostFile {
    fn status(&self) -> io::Result<BlobStatus> {
        let len = measure_len(&self.file, self.len.load(Ordering::Relaxed))?;
        self.len.store(len, Ordering::Relaxed);
        Ok(BlobStatus { len, stamp: self.file.status()?.stamp ^ self.fingerprint })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let len = self.len.load(Ordering::Relaxed);
        let end = self.mapping.as_ref().map_or(0, |mapping| len.min(mapping.len as u64));
        let Some(mapping) = self.mapping.as_ref().filter(|_| offset < end) else {
            return Blob::read_at(&self.file, offset, parts);
        };
        cancel::check()?;
        let (start, end) = (offset as usize, end as usize);
        let mut next = start;
        for part in parts {
            let count = part.len().min(end - next);
            mapping.copy(next, &mut part[..count]);
            next += count;
        }
        Ok(next - start)
    }
}

/// Finds a file's length by reading. It takes one read if `guess` is right.
fn measure_len(file: &File, guess: u64) -> io::Result<u64> {
    if (1..=MAX_LEN).contains(&guess) && pread(file, &mut [0; 2], guess - 1)? == 1 {
        return Ok(guess);
    }
    let (mut least, mut most) = (0, MAX_LEN);
    while least < most {
        let middle = least.midpoint(most);
        match pread(file, &mut [0], middle)? {
            0 => most = middle,
            _ => least = middle + 1,
        }
    }
    Ok(least)
}

fn pread(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    loop {
        match FileExt::read_at(file, out, offset) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => return read,
        }
    }
}

// SAFETY: the pointer is only read through, and the memory belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Gramine puts a shared mapping of an `untrusted_shm` file in a range that is outside the
    /// enclave, and checks that the host has put it there.
    fn new(file: &File, len: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the system's choice replaces nothing.
        let start =
            unsafe { mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), len })
    }

    /// Fills `out` from `offset`, which must lie in the mapping with all of `out`.
    ///
    /// The host could put the APIC's registers behind these pages, and a read of those that is not
    /// an aligned word may return stale data of the enclave (INTEL-SA-00657). So, as in Gramine's
    /// own copy, the words at both ends are read whole and then cut.
    fn copy(&self, offset: usize, out: &mut [u8]) {
        assert!(offset <= self.len && out.len() <= self.len - offset);
        let (skipped, first) = (offset % WORD, offset.div_ceil(WORD));
        let (head, rest) = out.split_at_mut(out.len().min(first * WORD - offset));
        let (words, tail) = rest.as_chunks_mut();
        let mut word = [[0; WORD]];
        if !head.is_empty() {
            self.copy_words(first - 1, &mut word);
            head.copy_from_slice(&word[0][skipped..][..head.len()]);
        }
        self.copy_words(first, words);
        if !tail.is_empty() {
            self.copy_words(first + words.len(), &mut word);
            tail.copy_from_slice(&word[0][..tail.len()]);
        }
    }

    /// In assembly, so that the compiler can neither change the size of the reads nor repeat one.
    fn copy_words(&self, first: usize, out: &mut [[u8; WORD]]) {
        assert!(first + out.len() <= self.len.div_ceil(WORD));
        // SAFETY: the mapping has whole pages, so it has these words, its last one included. `out`
        // has room for them, and any bytes are valid there. The direction flag is clear in `asm!`.
        unsafe {
            std::arch::asm!(
                "rep movsq",
                inout("rsi") self.start.wrapping_add(first * WORD) => _,
                inout("rdi") out.as_mut_ptr() => _,
                inout("rcx") out.len() => _,
                options(nostack, preserves_flags),
            );
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing else points into it.
        let _ = unsafe { munmap(self.start.cast_mut().cast(), self.len) };
    }
}
