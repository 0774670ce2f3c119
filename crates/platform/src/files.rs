//! The pseudo-files through which Gramine and Linux give out evidence.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::Error;

const MAX_BYTES: u64 = 1 << 20;

/// Access to a driver's pseudo-files, which a mock can replace.
pub trait PseudoFiles: Send + Sync {
    /// Reads a whole file.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// Writes to an existing file in a single call. The write takes effect when the file is closed.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// Creates a folder, which in configfs starts a request for a report.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Removes a folder that `create_dir` made.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
}

/// The real pseudo-files of Linux or Gramine.
pub struct KernelFiles;

impl PseudoFiles for KernelFiles {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        // Sized up front, so that growing it leaves no copy of a key behind.
        let mut bytes = Vec::with_capacity(8192);
        File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        File::options().write(true).open(path)?.write_all(bytes)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }
}

pub(crate) fn read(files: &impl PseudoFiles, path: &Path) -> Result<Vec<u8>, Error> {
    files.read(path).map_err(failed("read", path))
}

pub(crate) fn read_word(files: &impl PseudoFiles, path: &Path) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&read(files, path)?).trim_matches(['\n', '\0']).into())
}

pub(crate) fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Device(format!("cannot {action} {}: {error}", path.display()))
}

impl Error {
    /// Marks a failure to find a driver's device as meaning that this is not that TEE.
    pub(crate) fn absent(self, platform: cloister_attest::Platform) -> Self {
        match self {
            Self::Device(cause) => Self::Absent { platform, cause },
            absent => absent,
        }
    }
}
