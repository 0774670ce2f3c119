//! Encrypted swap space, for data that does not fit in an enclave's memory budget.
//!
//! The key exists only in this process, and no two writes share a nonce. Each write's nonce and tag
//! stay in the enclave, so the host can neither replay older bytes nor substitute others.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::cipher::{ChunkCipher, Tag};
use crate::header::HEADER_LEN;
use crate::{Cipher, Error, Key};

/// A temporary file that holds encrypted buffers until they are needed again.
pub struct Spill {
    /// The file is unnamed, so nothing is left of it if the process is killed.
    file: File,
    folder: PathBuf,
    cipher: ChunkCipher,
    writes: u64,
    len: u64,
}

/// The offset, nonce and tag that are needed to read one buffer back.
#[derive(Clone, Copy)]
pub struct SpillHandle {
    offset: u64,
    number: u64,
    tag: Tag,
}

impl Spill {
    /// Creates an empty spill file in `folder`, under a fresh key.
    pub fn create(folder: &Path) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(folder).map_err(Error::io("spill to", folder))?;
        let cipher = ChunkCipher::new(Cipher::default(), &Key::generate(), &[], [0; HEADER_LEN]);
        Ok(Self { file, folder: folder.into(), cipher, writes: 0, len: 0 })
    }

    /// Encrypts `bytes` in place and writes them out. They overwrite `earlier`, which must have had
    /// the same length, or else are appended.
    pub fn put(
        &mut self,
        bytes: &mut [u8],
        earlier: Option<SpillHandle>,
    ) -> Result<SpillHandle, Error> {
        let offset = earlier.map_or(self.len, |earlier| earlier.offset);
        (self.len, self.writes) = (self.len.max(offset + bytes.len() as u64), self.writes + 1);
        let tag = self.cipher.seal(self.writes, bytes);
        self.file.write_all_at(bytes, offset).map_err(Error::io("spill to", &self.folder))?;
        Ok(SpillHandle { offset, number: self.writes, tag })
    }

    /// Reads a buffer back into `out`, which must have its length, and authenticates it.
    pub fn get(
        &self,
        SpillHandle { offset, number, tag }: SpillHandle,
        out: &mut [u8],
    ) -> Result<(), Error> {
        self.file.read_exact_at(out, offset).map_err(Error::io("read back from", &self.folder))?;
        let changed = || Error::Spilled { folder: self.folder.clone() };
        self.cipher.open(number, out, tag).then_some(()).ok_or_else(changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_write_is_not_taken_for_the_last() {
        let mut spill = Spill::create(&std::env::temp_dir()).unwrap();
        let (mut old, mut new, mut out) = ([1; 100], [1; 100], [0; 100]);
        let first = spill.put(&mut old, None).unwrap();
        let second = spill.put(&mut new, Some(first)).unwrap();
        assert_ne!(old, new);
        spill.get(second, &mut out).unwrap();
        assert_eq!(out, [1; 100]);
        spill.file.write_all_at(&old, 0).unwrap();
        assert!(spill.get(second, &mut out).unwrap_err().is_integrity());
    }
}
