//! Text files as editors save them: UTF-8, or UTF-16 with a byte order mark.

#![warn(missing_docs)]

use std::io::Read;
use std::path::Path;

use cloister_vault::{Error, read_bytes};

/// Reads a file of up to `limit` bytes. `what` says what it should be, such as "a trust file".
pub fn read_text(path: &Path, limit: usize, what: &str) -> Result<String, Error> {
    decode_text(&read_bytes(path, limit, what)?).ok_or_else(|| {
        Error::unsuitable(path, format!("is not UTF-8 text; if it is {what}, save it as UTF-8"))
    })
}

/// Decodes `bytes` and drops a byte order mark. Returns `None` if they are not text.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed && !text.contains('\0')).then(|| text.into_owned())
}

/// Decodes a file of any size into UTF-8. Invalid UTF-8 passes through, so that the caller can
/// name its line.
pub fn decode_stream(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Whether `character` is white space, Ctrl-Z or a byte order mark.
///
/// Old DOS tools end a file with Ctrl-Z, and joined files have byte order marks inside.
pub fn is_padding(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{1a}' | '\u{feff}')
}
