//! The bytes of all files, in one mapping whose size the policy fixes.
//!
//! Blocks are handed out in order, so the system can back them with large pages. One from before
//! the current transaction is never overwritten or reused until that commits.

use std::io;

use cloister_protocol::job::BLOCK;
use memmap2::MmapMut;

/// Stands for a hole. It stays all zeros.
const HOLE: u32 = 0;

pub(super) struct Blocks {
    bytes: MmapMut,
    /// For each block that was ever used, the transaction that last took it.
    born: Vec<u32>,
    free: Vec<u32>,
    transaction: u32,
    is_open: bool,
    /// Given up in this transaction, and needed to undo it.
    retained: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct Content {
    len: u64,
    blocks: Vec<u32>,
}

impl Content {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Holes count too, which bounds the table.
    pub(super) fn span(&self) -> usize {
        self.blocks.len()
    }
}

/// For each block of a range: its number, the start within it, and the length.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let (start, end) = (offset as usize, offset as usize + len);
    (start / BLOCK..if len == 0 { 0 } else { end.div_ceil(BLOCK) }).map(move |number| {
        let from = start.max(number * BLOCK);
        (number, from % BLOCK, end.min((number + 1) * BLOCK) - from)
    })
}

impl Blocks {
    pub fn new(count: usize) -> io::Result<Self> {
        let bytes = MmapMut::map_anon((count + 1) * BLOCK)?;
        #[cfg(target_os = "linux")]
        for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontDump] {
            let _ = bytes.advise(advice);
        }
        let (free, retained) = Default::default();
        Ok(Self { bytes, born: vec![0], free, transaction: 0, is_open: false, retained })
    }

    pub fn read(&self, content: &Content, offset: u64, mut out: &mut [u8]) -> usize {
        let total = content.len.saturating_sub(offset).min(out.len() as u64) as usize;
        for (number, start, len) in pieces(offset.min(content.len), total) {
            let piece = out.split_off_mut(..len).expect("the pieces add up");
            piece.copy_from_slice(
                &self.bytes[content.blocks[number] as usize * BLOCK + start..][..len],
            );
        }
        total
    }

    /// The blocks that the transaction would come to retain by that write.
    pub fn displaced(&self, content: &Content, offset: u64, len: usize) -> usize {
        let touched = pieces(offset, len).filter_map(|(number, ..)| content.blocks.get(number));
        touched.filter(|&&block| self.is_older(block)).count()
    }

    pub fn retained(&self) -> usize {
        self.retained.len()
    }

    /// Within its length.
    pub fn write(&mut self, content: &mut Content, offset: u64, mut bytes: &[u8]) {
        for (number, start, len) in pieces(offset, bytes.len()) {
            let old = content.blocks[number];
            if old == HOLE || self.is_older(old) {
                let new = self.take();
                if len < BLOCK {
                    let from = old as usize * BLOCK;
                    self.bytes.copy_within(from..from + BLOCK, new as usize * BLOCK);
                }
                self.give_up(old);
                content.blocks[number] = new;
            }
            let piece = bytes.split_off(..len).expect("the pieces add up");
            self.bytes[content.blocks[number] as usize * BLOCK + start..][..len]
                .copy_from_slice(piece);
        }
    }

    /// What a file is cut short by reads as zeros if it grows again.
    pub fn resize(&mut self, content: &mut Content, len: u64) {
        let count = (len as usize).div_ceil(BLOCK);
        if len < content.len {
            content.blocks.drain(count..).rev().for_each(|block| self.give_up(block));
            content.blocks.shrink_to_fit();
            self.write(content, len, &[0; BLOCK][..count * BLOCK - len as usize]);
        }
        content.blocks.resize(count, HOLE);
        content.len = len;
    }

    pub fn begin(&mut self) {
        (self.transaction, self.is_open) = (self.transaction + 1, true);
    }

    pub fn commit(&mut self) {
        self.is_open = false;
        self.free.append(&mut self.retained);
    }

    /// Every content must go back to what it was at the beginning.
    pub fn roll_back(&mut self) {
        self.is_open = false;
        self.retained.clear();
        self.free.retain(|&block| self.born[block as usize] != self.transaction);
        let taken = (1..).zip(&self.born[1..]).filter(|(_, born)| **born == self.transaction);
        self.free.extend(taken.map(|(block, _)| block));
    }

    fn is_older(&self, block: u32) -> bool {
        self.is_open && block != HOLE && self.born[block as usize] != self.transaction
    }

    /// With whatever it held last. The accounts add up to the mapping, so there is one.
    fn take(&mut self) -> u32 {
        let block = self.free.pop().unwrap_or_else(|| {
            self.born.push(0);
            self.born.len() as u32 - 1
        });
        self.born[block as usize] = self.transaction;
        block
    }

    fn give_up(&mut self, block: u32) {
        match block {
            HOLE => {}
            _ if self.is_older(block) => self.retained.push(block),
            _ => self.free.push(block),
        }
    }
}
