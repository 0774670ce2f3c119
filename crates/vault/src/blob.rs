//! Storage for sealed files. The host controls it, so nothing that it returns is trusted.

use std::fs::File;
use std::io::{self, IoSliceMut, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Error, cancel, is_sealed, open_regular};

/// How many levels of subfolders [`FolderStore`] searches.
const MAX_DEPTH: usize = 2;

/// Bytes that can be read at any offset.
pub trait Blob: Send + Sync {
    /// The current length and modification stamp.
    fn status(&self) -> io::Result<BlobStatus>;

    /// Reads into `parts`, perhaps only partly, and returns 0 only at the end. Does not allocate.
    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize>;
}

/// A blob's metadata, as the host reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlobStatus {
    /// The length in bytes.
    pub len: u64,
    /// Changes with each write, if the host is honest about it.
    pub stamp: u64,
}

/// A collection of sealed files, such as a folder or the host's relay.
pub trait BlobStore: Send + Sync {
    /// The paths of the sealed files.
    fn list(&self) -> Result<Vec<PathBuf>, Error>;

    /// Opens a path that [`list`](Self::list) returned.
    fn open(&self, path: &Path) -> Result<Box<dyn Blob>, Error>;
}

/// A [`BlobStore`] of the files at or below some paths that are sealed or end in `.sealed`.
pub struct FolderStore(pub Vec<PathBuf>);

/// Implements [`Read`] and [`Seek`] over a [`Blob`].
pub struct Cursor {
    blob: Arc<dyn Blob>,
    position: u64,
}

impl Cursor {
    /// Starts at offset 0.
    pub fn new(blob: Arc<dyn Blob>) -> Self {
        Self { blob, position: 0 }
    }

    /// Fills `out` from `position`, without moving the cursor.
    pub fn read_exact_at(&self, out: &mut [u8], position: u64) -> io::Result<()> {
        Self { blob: self.blob.clone(), position }.read_exact(out)
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.blob.read_at(self.position, &mut [IoSliceMut::new(out)])?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.blob.status()?.len.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl Blob for File {
    fn status(&self) -> io::Result<BlobStatus> {
        let found = self.metadata()?;
        Ok(BlobStatus {
            len: found.len(),
            stamp: (found.ctime() << 30 ^ found.ctime_nsec()) as u64,
        })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        cancel::check()?;
        match rustix::io::preadv(self, &mut *parts, offset) {
            // Gramine has `pread`, but not `preadv`.
            Err(rustix::io::Errno::NOSYS) => {
                let first = parts.iter_mut().find(|part| !part.is_empty());
                first.map_or(Ok(0), |part| Ok(rustix::io::pread(self, &mut part[..], offset)?))
            }
            read => Ok(read?),
        }
    }
}

impl Blob for Vec<u8> {
    fn status(&self) -> io::Result<BlobStatus> {
        Ok(BlobStatus { len: self.len() as u64, stamp: 0 })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.get(offset as usize..).unwrap_or_default().read_vectored(parts)
    }
}

impl BlobStore for FolderStore {
    fn list(&self) -> Result<Vec<PathBuf>, Error> {
        let (mut files, mut pending) = (Vec::new(), Vec::new());
        for path in &self.0 {
            std::fs::metadata(path).map_err(Error::io("open", path))?;
            pending.push((path.clone(), 0));
        }
        while let Some((path, depth)) = pending.pop() {
            if !path.is_dir() {
                let named = path.extension().is_some_and(|extension| extension == "sealed");
                if named || is_sealed(&path).unwrap_or(false) {
                    files.push(path);
                }
            } else if depth <= MAX_DEPTH {
                match std::fs::read_dir(&path) {
                    Ok(entries) => {
                        pending.extend(entries.flatten().map(|entry| (entry.path(), depth + 1)))
                    }
                    Err(error) if depth == 0 => return Err(Error::io("read", &path)(error)),
                    // Skip unreadable subfolders, such as a volume's `lost+found`.
                    Err(_) => {}
                }
            }
        }
        files.sort();
        Ok(files)
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Blob>, Error> {
        Ok(Box::new(open_regular(path)?))
    }
}
