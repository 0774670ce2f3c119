//! Weights, from the pool if they are resident, and otherwise decrypted as they are needed.

use std::ops::Range;

use cloister_vault::{Error, Reader};

use crate::Model;

#[derive(Clone, Copy)]
pub(super) struct Store<'a> {
    pub model: &'a Model,
    pub resident: &'a [u8],
}

/// One section, read from front to back through a window.
pub(super) struct Stream<'a> {
    reader: &'a Reader,
    section: usize,
    len: usize,
    resident: &'a [u8],
    window: &'a mut [u8],
    /// The part of the section that the window holds.
    held: Range<usize>,
}

/// Fills `resident`, whose first `loaded` bytes are already right.
pub(super) fn load(model: &Model, resident: &mut [u8], loaded: usize) -> Result<(), Error> {
    let residency = &model.outline().residency;
    for section in 0..residency.sections() {
        let (done, wanted) =
            (residency.held(section, loaded), residency.held(section, resident.len()));
        if done.len() < wanted.len() {
            model.reader.read(section, done.len() as u64, &mut resident[wanted][done.len()..])?;
        }
    }
    Ok(())
}

impl<'a> Store<'a> {
    pub fn stream(self, section: usize, window: &'a mut [u8]) -> Stream<'a> {
        let residency = &self.model.outline().residency;
        let resident = &self.resident[residency.held(section, self.resident.len())];
        let (reader, len) = (&self.model.reader, residency.len(section));
        Stream { reader, section, len, resident, window, held: 0..0 }
    }

    /// Copies a whole section to the start of `out`.
    pub fn copy(self, section: usize, out: &mut [u8]) -> Result<(), Error> {
        let Stream { reader, len, resident, .. } = self.stream(section, &mut []);
        let (front, back) = out[..len].split_at_mut(resident.len());
        front.copy_from_slice(resident);
        if back.is_empty() { Ok(()) } else { reader.read(section, resident.len() as u64, back) }
    }
}

impl Stream<'_> {
    /// Whether all of the section is.
    pub fn is_resident(&self) -> bool {
        self.resident.len() == self.len
    }

    /// Each `part` must start at or after the one before it. No chunk is then decrypted twice.
    pub fn fetch(&mut self, part: Range<usize>) -> Result<&[u8], Error> {
        if part.end <= self.resident.len() {
            return Ok(&self.resident[part]);
        }
        if part.end > self.held.end {
            let chunk_len = self.reader.chunk_len();
            let start = part.start / chunk_len * chunk_len;
            let end = part.end.next_multiple_of(chunk_len).min(self.len);
            let kept = if self.held.contains(&start) {
                self.window.copy_within(start - self.held.start..self.held.len(), 0);
                self.held.end - start
            } else {
                let front = self.resident.get(start..).unwrap_or_default();
                self.window[..front.len()].copy_from_slice(front);
                front.len()
            };
            let fresh = &mut self.window[kept..end - start];
            self.reader.read(self.section, (start + kept) as u64, fresh)?;
            self.held = start..end;
        }
        Ok(&self.window[part.start - self.held.start..][..part.len()])
    }
}
