//! The record that says which copy is whole.
//!
//! ```text
//! 0 magic   8 version   16 commit   24 length of the content   32 CRC-32   36 end
//! ```

use std::io::{self, ErrorKind};

use crate::Store;

const MAGIC: u64 = u64::from_le_bytes(*b"CLMIRROR");
const VERSION: u64 = 1;
/// Heads and copies share no block of a disk, so a torn write to one leaves the others alone.
const BLOCK: u64 = 4096;
/// Keeps offsets and the count of commits far from overflow.
const MAX_NUMBER: u64 = 1 << 60;

#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub commit: u64,
    pub len: u64,
}

impl Head {
    pub fn newest(store: &dyn Store) -> io::Result<Self> {
        let heads = [Self::read(store, 0)?, Self::read(store, 1)?].into_iter().flatten();
        let newest = heads.max_by_key(|head| head.commit);
        newest.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "it has no whole head"))
    }

    pub fn next(self) -> Self {
        Self { commit: self.commit + 1, ..self }
    }

    /// Where its copy starts.
    pub fn copy(self) -> u64 {
        2 * BLOCK + self.commit % 2 * self.len.next_multiple_of(BLOCK)
    }

    /// With a fence.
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
