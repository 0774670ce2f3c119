//! A program's linear memory. Every address is checked.

use crate::files::Errno;

/// As in POSIX, a call takes no more buffers than this.
const MAX_BUFFERS: u32 = 1024;

pub struct Memory<'a>(pub &'a mut [u8]);

impl Memory<'_> {
    pub fn slice(&self, at: u32, len: u32) -> Result<&[u8], Errno> {
        self.0.get(at as usize..at as usize + len as usize).ok_or(Errno::Fault)
    }

    pub fn slice_mut(&mut self, at: u32, len: u32) -> Result<&mut [u8], Errno> {
        self.0.get_mut(at as usize..at as usize + len as usize).ok_or(Errno::Fault)
    }

    pub fn text(&self, at: u32, len: u32) -> Result<&str, Errno> {
        str::from_utf8(self.slice(at, len)?).map_err(|_| Errno::Encoding)
    }

    /// Entry `index` of an array.
    pub fn record<const N: usize>(&self, at: u32, index: u32) -> Result<[u8; N], Errno> {
        let rest = self.0.get(at as usize + index as usize * N..).unwrap_or_default();
        rest.first_chunk().copied().ok_or(Errno::Fault)
    }

    /// Entry `index` of an array of addresses with lengths.
    pub fn buffer(&self, at: u32, index: u32) -> Result<[u32; 2], Errno> {
        self.record::<8>(at, index).map(bytemuck::cast)
    }

    /// Checks them all first, so that a call does not fail half way.
    pub fn count_buffers(&self, at: u32, count: u32) -> Result<u32, Errno> {
        let count = count.min(MAX_BUFFERS);
        (0..count).try_for_each(|index| {
            self.buffer(at, index).and_then(|[at, len]| self.slice(at, len)).map(drop)
        })?;
        Ok(count)
    }

    pub fn put(&mut self, at: u32, bytes: &[u8]) -> Result<(), Errno> {
        self.slice_mut(at, bytes.len() as u32).map(|to| to.copy_from_slice(bytes))
    }

    pub fn put_u32(&mut self, at: u32, value: u32) -> Result<(), Errno> {
        self.put(at, &value.to_le_bytes())
    }

    /// WASI's structures are of aligned 64-bit fields, or of smaller ones that share such a word.
    pub fn put_words(&mut self, at: u32, words: &[u64]) -> Result<(), Errno> {
        self.put(at, bytemuck::cast_slice(words))
    }
}
