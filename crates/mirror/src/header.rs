//! The header, which says which copy holds the last commit.
//!
//! ```text
//! 0 magic   8 version   16 commit   24 length of the content   32 CRC-32   36 end
//! ```

use std::io::{self, ErrorKind};

use crate::Store;

const MAGIC: u64 = u64::from_le_bytes(*b"CLMIRROR");
const VERSION: u64 = 1;
/// Headers and copies never share a disk block, so a torn write to one cannot damage another.
const BLOCK: u64 = 4096;
/// Keeps offsets and the count of commits far from overflow.
const MAX_NUMBER: u64 = 1 << 60;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The number of commits so far. Its parity selects the copy and the header's slot.
    pub commit: u64,
    pub len: u64,
}

impl Header {
    /// The intact header with the highest commit number.
    pub fn newest(store: &dyn Store) -> io::Result<Self> {
        let headers = [Self::read(store, 0)?, Self::read(store, 1)?].into_iter().flatten();
        let newest = headers.max_by_key(|header| header.commit);
        newest.ok_or_else(|| {
            io::Error::new(
                ErrorKind::InvalidData,
                "both copies of the checkpoint's header are damaged",
            )
        })
    }

    pub fn next(self) -> Self {
        Self { commit: self.commit + 1, ..self }
    }

    /// The offset of the copy that this header describes.
    pub fn copy_offset(self) -> u64 {
        2 * BLOCK + self.commit % 2 * self.len.next_multiple_of(BLOCK)
    }

    /// Writes the header to its slot, and fences.
    pub fn write(self, store: &mut dyn Store) -> io::Result<()> {
        let mut bytes = [MAGIC, VERSION, self.commit, self.len].map(u64::to_le_bytes).concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        store.write(self.commit % 2 * BLOCK, &bytes)?;
        store.fence()
    }

    fn read(store: &dyn Store, slot: u64) -> io::Result<Option<Self>> {
        let mut bytes = [0; 36];
        store.read(slot * BLOCK, &mut bytes)?;
        let (words, sum) = bytes.as_chunks();
        let [magic, version, commit, len] = [0, 1, 2, 3].map(|at| u64::from_le_bytes(words[at]));
        if magic != MAGIC || sum != crc32fast::hash(&bytes[..32]).to_le_bytes() {
            return Ok(None);
        }
        if version != VERSION {
            let problem = format!("it is in format {version}; upgrade Cloister");
            return Err(io::Error::new(ErrorKind::Unsupported, problem));
        }
        Ok(Some(Self { commit, len })
            .filter(|_| commit % 2 == slot && commit.max(len) < MAX_NUMBER))
    }
}
