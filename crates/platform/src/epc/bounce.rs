//! The kernel cannot write into an enclave, so a read is copied in, as it is in SGX.

use std::io::{self, IoSliceMut, Read};
use std::path::{Path, PathBuf};

use cloister_vault::{Blob, BlobStatus, BlobStore, CHUNK_LEN, Error};

/// Wraps a store or a file so that every read passes through a bounce buffer.
pub struct BounceBuffered<T>(pub T);

impl<T: BlobStore> BlobStore for BounceBuffered<T> {
    fn list(&self) -> Result<Vec<PathBuf>, Error> {
        self.0.list()
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Blob>, Error> {
        Ok(Box::new(BounceBuffered(self.0.open(path)?)))
    }
}

impl Blob for BounceBuffered<Box<dyn Blob>> {
    fn status(&self) -> io::Result<BlobStatus> {
        self.0.status()
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        // A chunk and its tag.
        let mut outside = [0; CHUNK_LEN + 16];
        let wanted = parts.iter().map(|part| part.len()).sum::<usize>().min(outside.len());
        let len = self.0.read_at(offset, &mut [IoSliceMut::new(&mut outside[..wanted])])?;
        (&outside[..len]).read_vectored(parts)
    }
}
