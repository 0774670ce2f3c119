//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use tempfile::TempPath;
use zeroize::Zeroizing;

use crate::{Error, KeyFile, read_text};

/// Where a file without a name can be found, to give it one.
const OPEN_FILES: &str = "/proc/self/fd";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Mode 0600, for keys and plaintext.
    Owner,
    /// Whatever the umask allows.
    Usual,
}

/// Writes go to a temporary file beside the destination, which dropping removes. Where the system
/// allows, that file has no name, so that not even a killed process leaves it behind.
pub struct AtomicFile {
    file: File,
    name: Option<TempPath>,
    destination: PathBuf,
    replace: bool,
}

impl AtomicFile {
    /// On commit it replaces a file at `path`, unless that is a key.
    pub fn create(path: &Path, access: Access) -> Result<Self, Error> {
        let mut destination = path.to_owned();
        if let Ok(metadata) = fs::metadata(path) {
            if !metadata.is_file() {
                return Err(Error::unsuitable(path, "is not a regular file; name an output file"));
            }
            if holds_key(path) {
                return Err(Error::unsuitable(path, "holds a key; name another output file"));
            }
            // Write through a symbolic link instead of replacing it.
            destination = fs::canonicalize(path).map_err(Error::io("write", path))?;
        }
        Ok(Self { replace: true, ..Self::create_new(&destination, access)? })
    }

    /// The commit fails if `path` exists by then.
    pub(crate) fn create_new(path: &Path, access: Access) -> Result<Self, Error> {
        let mode = if access == Access::Owner { 0o600 } else { 0o666 };
        let (file, name) = match unnamed(folder(path), mode) {
            Some(file) => (file, None),
            None => {
                let open = |name: &Path| {
                    File::options().write(true).create_new(true).mode(mode).open(name)
                };
                let (file, name) = beside(path, open).map_err(Error::io("write", path))?;
                (file, Some(name))
            }
        };
        Ok(Self { file, name, destination: path.to_owned(), replace: false })
    }

    pub fn save(path: &Path, access: Access, bytes: &[u8]) -> Result<(), Error> {
        let mut file = Self::create(path, access)?;
        file.write_all(bytes).map_err(Error::io("write", path))?;
        file.commit()
    }

    pub fn path(&self) -> &Path {
        &self.destination
    }

    pub fn commit(self) -> Result<(), Error> {
        let Self { file, name, destination, replace } = self;
        let commit = || {
            file.sync_all()?;
            let link = |name: &Path| {
                let own = format!("{OPEN_FILES}/{}", file.as_raw_fd());
                Ok(rustix::fs::linkat(CWD, own, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
            };
            let name =
                name.map_or_else(|| beside(&destination, link).map(|((), name)| name), Ok)?;
            if replace {
                name.persist(&destination)?;
            } else {
                name.persist_noclobber(&destination)?;
            }
            File::open(folder(&destination))?.sync_all()
        };
        commit().map_err(Error::io("write", &destination))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for AtomicFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

#[cfg(target_os = "linux")]
fn unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = rustix::fs::OFlags::TMPFILE.bits() as i32;
    let file = File::options().write(true).custom_flags(flags).mode(mode).open(folder);
    file.ok().filter(|_| Path::new(OPEN_FILES).is_dir())
}

#[cfg(not(target_os = "linux"))]
fn unnamed(_: &Path, _: u32) -> Option<File> {
    None
}

/// Calls `make` with an unused name beside `path`.
fn beside<T>(path: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, TempPath)> {
    let made =
        tempfile::Builder::new().prefix(".cloister-").suffix(".tmp").make_in(folder(path), make);
    Ok(made?.into_parts())
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn holds_key(path: &Path) -> bool {
    read_text(path, 4096, "a key").map(Zeroizing::new).is_ok_and(|text| {
        KeyFile::ALL.iter().any(|kind| text.trim_start().starts_with(kind.prefix()))
    })
}
