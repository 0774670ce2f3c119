//! Opening the files that people name, and reading text as their editors save it.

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

/// The same for UTF-8 or UTF-16, without its byte order mark.
pub fn read_text(path: &Path, limit: usize, what: &str) -> Result<String, Error> {
    decode_text(&read_bytes(path, limit, what)?).ok_or_else(|| {
        Error::unsuitable(path, format!("is not UTF-8 text; if it is {what}, save it as UTF-8"))
    })
}

pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, []) = bytes.as_chunks() else { return None };
        char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    };
    text.filter(|text| !text.contains('\0'))
}
