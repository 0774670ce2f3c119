//! Weights, from the pool if they are resident, and otherwise decrypted as they are needed.

use std::ops::Range;

use cloister_kernels::{Isa, ThreadPool, WeightRange};
use cloister_vault::Error;

use super::timing::StepTimer;
use crate::step::Quads;
use crate::{ALIGN, Model};

/// A model's weights during a run.
#[derive(Clone, Copy)]
pub(super) struct WeightStore<'a> {
    pub model: &'a Model,
    pub resident: &'a [u8],
    pub timer: Option<&'a StepTimer>,
}

/// One section, read from front to back through a window.
pub(super) struct WeightStream<'a> {
    store: WeightStore<'a>,
    section: usize,
    len: usize,
    resident: &'a [u8],
    window: &'a mut [u8],
    /// The part of the section that the window holds.
    held: Range<usize>,
}

/// Decrypts `model`'s resident weights into `resident`, whose first `loaded` bytes are already
/// there. The slice's length decides which weights those are: see [`Residency`](crate::Residency).
pub fn load(model: &Model, resident: &mut [u8], loaded: usize) -> Result<(), Error> {
    let residency = &model.outline().residency;
    for section in 0..residency.sections() {
        let (done, wanted) =
            (residency.held(section, loaded), residency.held(section, resident.len()));
        if done.len() < wanted.len() {
            model.read(section, done.len(), &mut resident[wanted][done.len()..])?;
        }
    }
    Ok(())
}

impl<'a> WeightStore<'a> {
    /// The resident part of `section`, which is a prefix of it.
    pub fn resident(self, section: usize) -> &'a [u8] {
        &self.resident[self.model.outline().residency.held(section, self.resident.len())]
    }

    pub fn len(self, section: usize) -> usize {
        self.model.outline().residency.len(section)
    }

    /// Whether an integer layer multiplies quads of bytes, and not pairs of `i16`.
    pub fn uses_quads(self, isa: Isa, quads: Option<Quads>) -> bool {
        quads.is_some_and(|Quads { section }| {
            isa.has_byte_dot(section.map_or(WeightRange::EightBits, |it| self.model.ranges[it]))
        })
    }

    pub fn stream(self, section: usize, window: &'a mut [u8]) -> WeightStream<'a> {
        let (len, resident) = (self.len(section), self.resident(section));
        WeightStream { store: self, section, len, resident, window, held: 0..0 }
    }

    /// Copies a whole section to the start of `out`.
    pub fn copy(
        self,
        thread_pool: &mut ThreadPool,
        section: usize,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let resident = self.resident(section);
        let (front, back) = out[..self.len(section)].split_at_mut(resident.len());
        front.copy_from_slice(resident);
        let share = back.len().div_ceil(thread_pool.threads()).max(1);
        let share = share.next_multiple_of(self.model.reader.chunk_len());
        let parts = back.chunks_mut(share).enumerate();
        thread_pool.try_for_each(parts, |(nth, part)| {
            self.read(section, resident.len() + nth * share, part)
        })
    }

    fn read(self, section: usize, start: usize, out: &mut [u8]) -> Result<(), Error> {
        let len = out.len();
        let mut read = || self.model.read(section, start, out);
        match self.timer {
            Some(timer) => timer.decrypt(len, read),
            None => read(),
        }
    }
}

impl WeightStream<'_> {
    /// Whether the whole section is resident.
    pub fn is_resident(&self) -> bool {
        self.resident.len() == self.len
    }

    /// Where a part that has whole `unit`s from `start` on should end: with the resident bytes, or
    /// else within `most` units, and just before the end of a chunk, so that little is left over to
    /// move.
    pub fn cheap_end(&self, start: usize, unit: usize, most: usize) -> usize {
        let chunk_len = self.store.model.reader.chunk_len();
        let end = match start + most * unit {
            _ if start + unit <= self.resident.len() => self.resident.len(),
            end if end >= self.len => self.len,
            end => end / chunk_len * chunk_len,
        };
        start + (end.saturating_sub(start) / unit).max(1) * unit
    }

    /// Returns the bytes `part` of the section. Each `part` must start at or after the one before
    /// it, so that no chunk is decrypted twice.
    pub fn fetch(&mut self, part: Range<usize>) -> Result<&[u8], Error> {
        if part.end <= self.resident.len() {
            return Ok(&self.resident[part]);
        }
        if part.end > self.held.end {
            let chunk_len = self.store.model.reader.chunk_len();
            let is_begun = part.start < self.held.end.max(self.resident.len());
            let unit = if is_begun { ALIGN } else { chunk_len };
            let (start, end) =
                (part.start / unit * unit, part.end.next_multiple_of(chunk_len).min(self.len));
            let kept = if self.held.contains(&start) {
                self.window.copy_within(start - self.held.start..self.held.len(), 0);
                self.held.end - start
            } else {
                let front = self.resident.get(start..).unwrap_or_default();
                self.window[..front.len()].copy_from_slice(front);
                front.len()
            };
            let fresh = &mut self.window[kept..end - start];
            self.store.read(self.section, start + kept, fresh)?;
            self.held = start..end;
        }
        Ok(&self.window[part.start - self.held.start..][..part.len()])
    }
}
