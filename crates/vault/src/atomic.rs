//! Atomic writes: a file appears complete at its path, or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use rustix::fs::{AtFlags, CWD};
use tempfile::TempPath;
use zeroize::Zeroizing;

use crate::file::Output;
use crate::{Error, Key, KeyFile, Reader};

/// The folder through which an unnamed file can be linked to a name.
const OPEN_FILES: &str = "/proc/self/fd";

/// Who may read a new file.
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
    /// The type of its content, if a user chose the path.
    output: Option<Output>,
}

impl AtomicFile {
    /// On commit it replaces a file at `path`, unless that is a key. This is for paths that
    /// Cloister chooses; one that a user names goes through [`Output`].
    pub fn create(path: &Path, access: Access) -> Result<Self, Error> {
        let mut destination = path.to_owned();
        if let Ok(metadata) = fs::metadata(path) {
            if !metadata.is_file() {
                return Err(Error::unsuitable(path, "is not a regular file; name an output file"));
            }
            if KeyFile::is_at(path) {
                return Err(Error::unsuitable(path, "holds a key; name another output file"));
            }
            // Write through a symbolic link instead of replacing it.
            destination = fs::canonicalize(path).map_err(Error::io("write", path))?;
        }
        Ok(Self { replace: true, ..Self::create_new(&destination, access)? })
    }

    /// Starts a file whose commit fails if `path` exists by then.
    pub(crate) fn create_new(path: &Path, access: Access) -> Result<Self, Error> {
        let mode = if access == Access::Owner { 0o600 } else { 0o666 };
        let (file, name) = match create_unnamed(folder(path), mode) {
            Some(file) => (file, None),
            None => {
                let open = |name: &Path| {
                    File::options().read(true).write(true).create_new(true).mode(mode).open(name)
                };
                let (file, name) =
                    with_temporary_name(path, open).map_err(Error::io("write", path))?;
                (file, Some(name))
            }
        };
        Ok(Self { file, name, destination: path.to_owned(), replace: false, output: None })
    }

    pub(crate) fn with_output(self, output: Output) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Writes and commits a whole file, as [`create`](Self::create) would.
    pub fn save(path: &Path, access: Access, bytes: &[u8]) -> Result<(), Error> {
        let mut file = Self::create(path, access)?;
        file.write_all(bytes).map_err(Error::io("write", path))?;
        file.commit()
    }

    /// Where the file will appear, with symbolic links resolved.
    pub fn path(&self) -> &Path {
        &self.destination
    }

    /// Commits a file that was sealed under `key`, unless the existing file opens with that key and
    /// has the same content. Keeping that file keeps its digest, which deployments and training
    /// runs are bound to.
    pub fn commit_sealed(self, key: &Key) -> Result<(), Error> {
        if self.is_unchanged(key) == Some(true) { Ok(()) } else { self.commit() }
    }

    /// Whether the existing file has the same plaintext, or `None` if either cannot be read.
    fn is_unchanged(&self, key: &Key) -> Option<bool> {
        let (Some(Output::Sealed(kind)), path) = (self.output, &self.destination) else {
            return None;
        };
        // Hashing lets each description be dropped before the next is read.
        let hashed = |(reader, description): (Reader, Zeroizing<Vec<u8>>)| {
            (reader, digest(&SHA256, &description))
        };
        let (old, described) = hashed(Reader::open(path, key, kind).ok()?);
        let blob = Box::new(self.file.try_clone().ok()?);
        let (new, description) = hashed(Reader::of(blob, path, key, kind).ok()?);
        let chunk_len = new.chunk_len();
        if (old.cipher(), old.chunk_len()) != (new.cipher(), chunk_len)
            || described.as_ref() != description.as_ref()
            || !old.section_lens().eq(new.section_lens())
        {
            return Some(false);
        }
        let [mut before, mut after] = [(); 2].map(|()| Zeroizing::new(vec![0; chunk_len]));
        for (section, len) in new.section_lens().enumerate() {
            for start in (0..len).step_by(chunk_len) {
                let part = ..(len - start).min(chunk_len as u64) as usize;
                old.read(section, start, &mut before[part]).ok()?;
                new.read(section, start, &mut after[part]).ok()?;
                if before[part] != after[part] {
                    return Some(false);
                }
            }
        }
        Some(true)
    }

    /// Syncs the file to disk and moves it to its destination.
    pub fn commit(self) -> Result<(), Error> {
        let Self { file, name, destination, replace, output } = self;
        output.map_or(Ok(()), |output| output.check_commit(&file, &destination))?;
        let commit = || {
            file.sync_all()?;
            crate::cancel::check()?;
            let link = |name: &Path| {
                let own = format!("{OPEN_FILES}/{}", file.as_raw_fd());
                Ok(rustix::fs::linkat(CWD, own, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
            };
            let name = name.map_or_else(
                || with_temporary_name(&destination, link).map(|((), name)| name),
                Ok,
            )?;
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
        crate::cancel::check()?;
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
fn create_unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = rustix::fs::OFlags::TMPFILE.bits() as i32;
    let file = File::options().read(true).write(true).custom_flags(flags).mode(mode).open(folder);
    file.ok().filter(|_| Path::new(OPEN_FILES).is_dir())
}

#[cfg(not(target_os = "linux"))]
fn create_unnamed(_: &Path, _: u32) -> Option<File> {
    None
}

/// Calls `make` with an unused name beside `path`.
fn with_temporary_name<T>(
    path: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let made =
        tempfile::Builder::new().prefix(".cloister-").suffix(".tmp").make_in(folder(path), make);
    Ok(made?.into_parts())
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
