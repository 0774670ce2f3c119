//! A mirror in a file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use crate::{Mirror, Store, store_len};

impl Store for File {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, offset)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    // Under Gramine, this reaches the disk and `msync` does not.
    fn fence(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}

impl Mirror {
    /// Creates a mirror in `file`, for `len` bytes of content. It allocates all of its space now,
    /// so that a disk that fills up later cannot stop a commit.
    pub fn format_file(file: File, len: u64) -> io::Result<Self> {
        let (zeros, total) = (vec![0; 64 << 10], store_len(len));
        for start in (0..total).step_by(zeros.len()) {
            file.write_all_at(&zeros[..(total - start).min(zeros.len() as u64) as usize], start)?;
        }
        file.sync_all()?;
        Self::format(store(file), len)
    }

    /// Opens the mirror in `file`, and writes nothing. A damaged file gives
    /// [`ErrorKind::InvalidData`].
    pub fn open_file(file: File) -> io::Result<Self> {
        let found = file.metadata()?.len();
        let mirror = (found >= store_len(0)).then(|| Self::open(store(file))).transpose()?;
        let whole = mirror.filter(|mirror| store_len(mirror.content_len()) <= found);
        whole.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "the file is truncated"))
    }
}

/// Uses persistent memory directly if `file` is on it.
fn store(file: File) -> Box<dyn Store> {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    if let Ok(memory) = crate::persistent::Persistent::map(&file) {
        return Box::new(memory);
    }
    Box::new(file)
}
