//! Which weights stay in the pool between runs.
//!
//! A model's sections are lined up once, smallest first, and a plan keeps a prefix of that line.
//! Every byte saves the same decryption, so speed grows evenly with the budget, and a change of
//! plan keeps whatever the two prefixes share.

use std::ops::Range;

use crate::{ALIGN, Bytes};

pub struct Residency {
    /// Each section's place in the line.
    places: Vec<Range<usize>>,
    pub chunk_len: usize,
}

impl Residency {
    pub fn new(lens: &[u64], chunk_len: usize) -> Self {
        let mut order: Vec<usize> = (0..lens.len()).collect();
        order.sort_by_key(|&section| lens[section]);
        let (mut places, mut start) = (vec![0..0; lens.len()], 0);
        for section in order {
            places[section] = start..start + lens[section] as usize;
            start = places[section].end.next_multiple_of(ALIGN);
        }
        Self { places, chunk_len }
    }

    pub fn sections(&self) -> usize {
        self.places.len()
    }

    pub fn len(&self, section: usize) -> usize {
        self.places[section].len()
    }

    /// The length of the whole line.
    pub fn end(&self) -> usize {
        self.places.iter().map(|place| place.end).max().unwrap_or(0).next_multiple_of(ALIGN)
    }

    /// The longest prefix within `room` that ends with a whole chunk.
    pub fn end_within(&self, room: usize) -> usize {
        let room = room / ALIGN * ALIGN;
        let held = (0..self.sections()).map(|section| self.held(section, room));
        let ends = held.filter(|held| !held.is_empty()).map(|held| held.end);
        ends.max().unwrap_or(0).next_multiple_of(ALIGN)
    }

    /// The whole chunks of `section` that the prefix up to `end` holds, as a range of the line.
    pub fn held(&self, section: usize, end: usize) -> Range<usize> {
        let place = self.places[section].clone();
        match end.checked_sub(place.start) {
            None => 0..0,
            Some(room) if room >= place.len() => place,
            Some(room) => place.start..place.start + room / self.chunk_len * self.chunk_len,
        }
    }

    /// The bytes of weights within the prefix, and beyond it.
    pub fn split(&self, end: usize) -> (Bytes, Bytes) {
        let resident: usize = (0..self.sections()).map(|s| self.held(s, end).len()).sum();
        let all: usize = self.places.iter().map(Range::len).sum();
        (Bytes(resident), Bytes(all - resident))
    }
}
