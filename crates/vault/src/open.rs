//! Opening files at paths that users give, with helpful errors.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use zeroize::Zeroizing;

use crate::{Error, cancel};

/// Opens a file for reading at any offset. Never waits, as opening a named pipe would.
pub fn open_regular(path: &Path) -> Result<File, Error> {
    cancel::check().map_err(Error::io("open", path))?;
    let flags = OFlags::NONBLOCK.bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path);
    let file = file.map_err(Error::io("open", path))?;
    let kind = file.metadata().map_err(Error::io("open", path))?.file_type();
    if kind.is_dir() {
        Err(Error::unsuitable(path, "is a folder; name a file in it"))
    } else if !kind.is_file() {
        Err(Error::unsuitable(path, "is a pipe or a device; save its content to a file first"))
    } else {
        Ok(file)
    }
}

/// Reads up to `limit` bytes. `what` says what the file should be, such as "a trust file".
pub fn read_bytes(path: &Path, limit: usize, what: &str) -> Result<Zeroizing<Vec<u8>>, Error> {
    if path.is_dir() {
        return Err(Error::unsuitable(path, format!("is a folder, not {what}")));
    }
    let file = File::open(path).map_err(Error::io("open", path))?;
    // Sized up front, so that growing it leaves no copy of a key behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(limit.min(8192)));
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    if bytes.len() > limit {
        return Err(Error::unsuitable(path, format!("is not {what}: it has over {limit} bytes")));
    }
    Ok(bytes)
}

/// Reads up to 128 leading bytes, for detecting a format. Refuses a Git LFS pointer.
pub fn read_start(path: &Path) -> Result<Vec<u8>, Error> {
    let mut start = Vec::new();
    open_regular(path)?.take(128).read_to_end(&mut start).map_err(Error::io("read", path))?;
    if start.starts_with(b"version https://git-lfs") {
        let problem = "is a Git LFS pointer, not the file itself; run `git lfs pull`";
        return Err(Error::unsuitable(path, problem));
    }
    Ok(start)
}
