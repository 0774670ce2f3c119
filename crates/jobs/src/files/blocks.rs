//! The content of all files, in one memory mapping whose size the policy fixes.
//!
//! Blocks are allocated in order, so that the system can back them with huge pages. They are copied
//! on write: a block from before the current transaction is not overwritten or reused until it
//! commits.

use std::io;

use cloister_protocol::job::BLOCK;
use memmap2::MmapMut;

/// The block that stands for a hole in a sparse file. It stays all zeros.
const HOLE: u32 = 0;

pub(super) struct Blocks {
    bytes: MmapMut,
    /// For each block that was ever used, the transaction that last allocated it.
    allocated_in: Vec<u32>,
    free: Vec<u32>,
    transaction: u32,
    /// Whether a transaction is in progress.
    in_transaction: bool,
    /// Blocks that this transaction has freed, but that a rollback would need.
    retained: Vec<u32>,
}

/// A file's length and its table of blocks.
#[derive(Clone, Default)]
pub struct Content {
    len: u64,
    blocks: Vec<u32>,
}

impl Content {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The number of blocks that the file is charged for. Holes count too, which bounds the table's
    /// size.
    pub(super) fn block_count(&self) -> usize {
        self.blocks.len()
    }
}

/// Splits a byte range by block. Yields each block's index, the offset within it, and the length.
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
        Ok(Self {
            bytes,
            allocated_in: vec![0],
            free,
            transaction: 0,
            in_transaction: false,
            retained,
        })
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

    /// How many more blocks the transaction would have to retain after writing this range.
    pub fn displaced(&self, content: &Content, offset: u64, len: usize) -> usize {
        let touched = pieces(offset, len).filter_map(|(number, ..)| content.blocks.get(number));
        touched.filter(|&&block| self.is_older(block)).count()
    }

    pub fn retained(&self) -> usize {
        self.retained.len()
    }

    /// Writes `bytes`, which must lie within the content's length.
    pub fn write(&mut self, content: &mut Content, offset: u64, mut bytes: &[u8]) {
        for (number, start, len) in pieces(offset, bytes.len()) {
            let old = content.blocks[number];
            if old == HOLE || self.is_older(old) {
                let new = self.allocate();
                if len < BLOCK {
                    let from = old as usize * BLOCK;
                    self.bytes.copy_within(from..from + BLOCK, new as usize * BLOCK);
                }
                self.deallocate(old);
                content.blocks[number] = new;
            }
            let piece = bytes.split_off(..len).expect("the pieces add up");
            self.bytes[content.blocks[number] as usize * BLOCK + start..][..len]
                .copy_from_slice(piece);
        }
    }

    /// Sets the length. Truncated bytes read as zeros if the file grows again.
    pub fn resize(&mut self, content: &mut Content, len: u64) {
        let count = (len as usize).div_ceil(BLOCK);
        if len < content.len {
            content.blocks.drain(count..).rev().for_each(|block| self.deallocate(block));
            content.blocks.shrink_to_fit();
            self.write(content, len, &[0; BLOCK][..count * BLOCK - len as usize]);
        }
        content.blocks.resize(count, HOLE);
        content.len = len;
    }

    pub fn begin(&mut self) {
        (self.transaction, self.in_transaction) = (self.transaction + 1, true);
    }

    pub fn commit(&mut self) {
        self.in_transaction = false;
        self.free.append(&mut self.retained);
    }

    /// Frees the transaction's blocks. The caller must restore every [`Content`] to its earlier
    /// state.
    pub fn roll_back(&mut self) {
        self.in_transaction = false;
        self.retained.clear();
        self.free.retain(|&block| self.allocated_in[block as usize] != self.transaction);
        let taken = (1..)
            .zip(&self.allocated_in[1..])
            .filter(|(_, allocated_in)| **allocated_in == self.transaction);
        self.free.extend(taken.map(|(block, _)| block));
    }

    /// Whether `block` dates from before the open transaction, and so must be copied on write.
    fn is_older(&self, block: u32) -> bool {
        self.in_transaction
            && block != HOLE
            && self.allocated_in[block as usize] != self.transaction
    }

    /// Allocates a block without clearing it. One is always free, since the mapping is as large as
    /// all quotas together.
    fn allocate(&mut self) -> u32 {
        let block = self.free.pop().unwrap_or_else(|| {
            self.allocated_in.push(0);
            self.allocated_in.len() as u32 - 1
        });
        self.allocated_in[block as usize] = self.transaction;
        block
    }

    fn deallocate(&mut self, block: u32) {
        match block {
            HOLE => {}
            _ if self.is_older(block) => self.retained.push(block),
            _ => self.free.push(block),
        }
    }
}
