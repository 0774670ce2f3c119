//! Crash-consistent transactions on two copies of the content, after the Romulus algorithm.
//!
//! ```text
//! ┌──────────┬──────────┬──────────────────┬──────────────────┐
//! │ header 0 │ header 1 │ copy 0           │ copy 1           │
//! └──────────┴──────────┴──────────────────┴──────────────────┘
//! ```
//!
//! One copy holds the last commit and is never written. A transaction writes the spare copy, fences
//! (waits until its writes are durable), writes that copy's header, and fences again: two fences,
//! whatever its size. The copies then swap roles, so nothing is copied back. A log in memory records
//! the ranges in which the spare copy is stale. [`Mirror::amend`] updates those first;
//! [`Mirror::replace`] overwrites everything, and so has no need to.

#![warn(missing_docs)]

mod file;
mod header;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod persistent;

use std::io::{self, ErrorKind, Write};
use std::ops::Range;

use header::Header;

/// With more stale ranges than this, the log marks the whole copy as stale.
const MAX_RANGES: usize = 1 << 16;
const COPY_BYTES: usize = 64 << 10;

/// The storage under a mirror. A power cut may keep any subset of the bytes that were written since
/// the last fence.
pub trait Store: Send {
    /// Fills `out` from `offset`, including writes that are not durable yet.
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    /// Writes all of `bytes` at `offset`. They need not be durable before the next fence.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Returns once all earlier writes are durable.
    fn fence(&mut self) -> io::Result<()>;
}

/// Content of a fixed length that changes atomically: after a crash it is that of a whole commit.
pub struct Mirror {
    store: Box<dyn Store>,
    header: Header,
    /// The ranges in which the spare copy may differ from the current one.
    stale: Vec<Range<u64>>,
    /// Whether `header` may not be durable yet, as after opening or after a failed commit. A crash
    /// could then bring back either copy.
    is_in_doubt: bool,
}

/// A transaction that changes parts of the content. Dropping it leaves the last commit in force.
pub struct Transaction<'a>(&'a mut Mirror);

/// A transaction that takes the whole new content in order through [`Write`], and writes each byte
/// once.
pub struct Replacement<'a> {
    mirror: &'a mut Mirror,
    position: u64,
}

/// Proof that the spare copy holds a whole transaction. Any thread may commit it.
#[must_use]
pub struct Staged(());

/// The size of the store that `len` bytes of content need.
pub fn store_len(len: u64) -> u64 {
    Header { commit: 1, len }.copy_offset() + len
}

impl Mirror {
    /// Creates a mirror whose content is `len` zeros. `store` must be all zeros.
    pub fn format(mut store: Box<dyn Store>, len: u64) -> io::Result<Self> {
        let header = Header { commit: 0, len };
        header.write(&mut *store)?;
        Ok(Self { store, header, stale: Vec::new(), is_in_doubt: false })
    }

    /// Opens the last commit. Writes nothing.
    pub fn open(store: Box<dyn Store>) -> io::Result<Self> {
        let header = Header::newest(&*store)?;
        // A killed process may have left this header in a cache, and any bytes in the spare copy.
        Ok(Self { store, header, stale: whole(header), is_in_doubt: true })
    }

    /// The content's length in bytes.
    pub fn content_len(&self) -> u64 {
        self.header.len
    }

    /// Fills `out` from the last commit's content at `offset`.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.check(offset, out.len())?;
        self.store.read(self.header.copy_offset() + offset, out)
    }

    /// Begins a transaction that starts from the last commit's content.
    pub fn amend(&mut self) -> io::Result<Transaction<'_>> {
        self.sync_header()?;
        let (from, to) = (self.header.copy_offset(), self.header.next().copy_offset());
        let longest = self.stale.iter().map(|range| range.end - range.start).max().unwrap_or(0);
        let mut buffer = vec![0; longest.min(COPY_BYTES as u64) as usize];
        for range in &self.stale {
            for start in range.clone().step_by(COPY_BYTES) {
                let piece = &mut buffer[..(range.end - start).min(COPY_BYTES as u64) as usize];
                self.store.read(from + start, piece)?;
                self.store.write(to + start, piece)?;
            }
        }
        self.stale.clear();
        Ok(Transaction(self))
    }

    /// Begins a transaction that overwrites all of the content.
    pub fn replace(&mut self) -> io::Result<Replacement<'_>> {
        self.sync_header()?;
        self.stale = whole(self.header);
        Ok(Replacement { mirror: self, position: 0 })
    }

    /// Makes a staged transaction durable. After an error, the store holds either this commit or
    /// the previous one.
    pub fn commit(&mut self, _: Staged) -> io::Result<()> {
        self.store.fence()?;
        (self.header, self.is_in_doubt) = (self.header.next(), true);
        self.sync_header()
    }

    /// Makes the current header durable. This must happen before the other copy is overwritten.
    fn sync_header(&mut self) -> io::Result<()> {
        if self.is_in_doubt {
            self.header.write(&mut *self.store)?;
            self.is_in_doubt = false;
        }
        Ok(())
    }

    fn write_spare(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.store.write(self.header.next().copy_offset() + offset, bytes)
    }

    fn check(&self, offset: u64, len: usize) -> io::Result<Range<u64>> {
        let end = offset.checked_add(len as u64).filter(|&end| end <= self.header.len);
        Ok(offset..end.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "past the end"))?)
    }
}

fn whole(header: Header) -> Vec<Range<u64>> {
    std::iter::once(0..header.len).collect()
}

impl Transaction<'_> {
    /// Writes `bytes` at `offset` of the content.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (range, is_full) =
            (self.0.check(offset, bytes.len())?, self.0.stale.len() >= MAX_RANGES);
        match self.0.stale.last_mut() {
            Some(last) if last.start <= range.end && range.start <= last.end => {
                *last = last.start.min(range.start)..last.end.max(range.end);
            }
            _ if is_full => self.0.stale = whole(self.0.header),
            _ => self.0.stale.push(range),
        }
        self.0.write_spare(offset, bytes)
    }

    /// Makes the transaction durable, as [`Mirror::commit`] does.
    pub fn commit(self) -> io::Result<()> {
        self.0.commit(Staged(()))
    }
}

impl Replacement<'_> {
    /// Checks that all of the content was written. Pass the result to [`Mirror::commit`].
    pub fn finish(self) -> io::Result<Staged> {
        match self.position == self.mirror.header.len {
            true => Ok(Staged(())),
            false => Err(io::Error::new(ErrorKind::InvalidInput, "the new content is too short")),
        }
    }
}

impl Write for Replacement<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let range = self.mirror.check(self.position, bytes.len())?;
        self.mirror.write_spare(range.start, bytes)?;
        self.position = range.end;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
