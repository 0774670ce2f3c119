//! Durable transactions on twin copies, after Romulus.
//!
//! ```text
//! ┌────────┬────────┬──────────────────┬──────────────────┐
//! │ head 0 │ head 1 │ copy 0           │ copy 1           │
//! └────────┴────────┴──────────────────┴──────────────────┘
//! ```
//!
//! One copy holds the last commit and is never written. A transaction writes the other, fences,
//! writes that copy's head, and fences again: two fences, whatever its size. The copies then change
//! roles, so nothing is copied back. A log in memory has the ranges in which the spare copy is
//! behind, and only a transaction that keeps some of the old content makes up for them.

mod file;
mod head;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod persistent;

use std::io::{self, ErrorKind, Write};
use std::ops::Range;

use head::Head;

/// Past this many ranges, the log says that all has changed.
const MAX_RANGES: usize = 1 << 16;
const COPY_BYTES: usize = 64 << 10;

/// Bytes of which a power cut may keep any that were written since the last fence.
pub trait Store: Send {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Returns once all earlier writes are durable.
    fn fence(&mut self) -> io::Result<()>;
}

pub struct Mirror {
    store: Box<dyn Store>,
    head: Head,
    /// Where the spare copy may differ from the current one.
    behind: Vec<Range<u64>>,
    /// A commit failed after its head was written, so either copy may be the durable one.
    is_in_doubt: bool,
}

/// Dropping it leaves the last commit in force.
pub struct Transaction<'a>(&'a mut Mirror);

/// Takes the whole new content in order, and writes each byte once.
pub struct Replacement<'a> {
    mirror: &'a mut Mirror,
    position: u64,
}

/// Proof that the spare copy holds a whole transaction. Any thread may commit it.
#[must_use]
pub struct Staged(());

/// The bytes that a store needs for `len` of content.
pub fn store_len(len: u64) -> u64 {
    Head { commit: 1, len }.copy() + len
}

impl Mirror {
    /// On a store of zeros. The content is then `len` zeros.
    pub fn format(mut store: Box<dyn Store>, len: u64) -> io::Result<Self> {
        let head = Head { commit: 0, len };
        head.write(&mut *store)?;
        Ok(Self { store, head, behind: Vec::new(), is_in_doubt: false })
    }

    /// Finds the last commit.
    pub fn open(store: Box<dyn Store>) -> io::Result<Self> {
        let head = Head::newest(&*store)?;
        // A killed process may have left this head in a cache, and any bytes in the spare copy.
        Ok(Self { store, head, behind: whole(head), is_in_doubt: true })
    }

    pub fn content_len(&self) -> u64 {
        self.head.len
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.check(offset, out.len())?;
        self.store.read(self.head.copy() + offset, out)
    }

    /// Begins with the last commit's content.
    pub fn amend(&mut self) -> io::Result<Transaction<'_>> {
        self.settle()?;
        let (from, to) = (self.head.copy(), self.head.next().copy());
        let longest = self.behind.iter().map(|range| range.end - range.start).max().unwrap_or(0);
        let mut buffer = vec![0; longest.min(COPY_BYTES as u64) as usize];
        for range in &self.behind {
            for start in range.clone().step_by(COPY_BYTES) {
                let piece = &mut buffer[..(range.end - start).min(COPY_BYTES as u64) as usize];
                self.store.read(from + start, piece)?;
                self.store.write(to + start, piece)?;
            }
        }
        self.behind.clear();
        Ok(Transaction(self))
    }

    pub fn replace(&mut self) -> io::Result<Replacement<'_>> {
        self.settle()?;
        self.behind = whole(self.head);
        Ok(Replacement { mirror: self, position: 0 })
    }

    /// After an error, the store holds this commit or the last one.
    pub fn commit(&mut self, _: Staged) -> io::Result<()> {
        self.store.fence()?;
        (self.head, self.is_in_doubt) = (self.head.next(), true);
        self.settle()
    }

    /// Makes the current head durable, before the copy that the other one names is overwritten.
    fn settle(&mut self) -> io::Result<()> {
        if self.is_in_doubt {
            self.head.write(&mut *self.store)?;
            self.is_in_doubt = false;
        }
        Ok(())
    }

    fn write_spare(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.store.write(self.head.next().copy() + offset, bytes)
    }

    fn check(&self, offset: u64, len: usize) -> io::Result<Range<u64>> {
        let end = offset.checked_add(len as u64).filter(|&end| end <= self.head.len);
        Ok(offset..end.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "past the end"))?)
    }
}

fn whole(head: Head) -> Vec<Range<u64>> {
    std::iter::once(0..head.len).collect()
}

impl Transaction<'_> {
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (range, is_full) =
            (self.0.check(offset, bytes.len())?, self.0.behind.len() >= MAX_RANGES);
        match self.0.behind.last_mut() {
            Some(last) if last.start <= range.end && range.start <= last.end => {
                *last = last.start.min(range.start)..last.end.max(range.end);
            }
            _ if is_full => self.0.behind = whole(self.0.head),
            _ => self.0.behind.push(range),
        }
        self.0.write_spare(offset, bytes)
    }

    pub fn commit(self) -> io::Result<()> {
        self.0.commit(Staged(()))
    }
}

impl Replacement<'_> {
    pub fn finish(self) -> io::Result<Staged> {
        match self.position == self.mirror.head.len {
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
