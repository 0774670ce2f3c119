//! The pseudo-files through which Gramine and Linux give out evidence.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::Error;

const MAX_BYTES: u64 = 1 << 20;

pub trait Files: Send + Sync {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// In one call, to a file that exists. It takes effect as the file is closed.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
}

/// The real ones.
pub struct Kernel;

impl Files for Kernel {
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

pub(crate) fn read(files: &impl Files, path: &Path) -> Result<Vec<u8>, Error> {
    files.read(path).map_err(failed("read", path))
}

pub(crate) fn read_word(files: &impl Files, path: &Path) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&read(files, path)?).trim_matches(['\n', '\0']).into())
}

pub(crate) fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Device(format!("cannot {action} {}: {error}", path.display()))
}

impl Error {
    /// For a failure while a back end looks for its device.
    pub(crate) fn absent(self, platform: cloister_attest::Platform) -> Self {
        match self {
            Self::Device(cause) => Self::Absent { platform, cause },
            absent => absent,
        }
    }
}
