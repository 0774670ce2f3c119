//! Files that users name as outputs. One replaces only a file of its own kind, told by content, so
//! that a slip in a command line cannot destroy a model, a data set or a key.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use zeroize::Zeroizing;

use crate::{Access, AtomicFile, Error, KeyFile, Kind, kind_of, open_regular};

/// The bytes that tell a file's kind.
const START_LEN: u64 = 4096;
const PRIVATE_KEY: &[u8] = b"PRIVATE KEY-----";

/// What a command writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Sealed(Kind),
    Onnx,
    /// NumPy's `.npy` or `.npz`.
    Arrays,
    /// PNG or JPEG.
    Image,
    Svg,
    /// In PEM, without a private key.
    Certificates,
    /// Whatever a job made or was given. Its kind is that of the bytes that are written.
    Any,
}

/// What a file holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Output(Output),
    /// Sealed, with a header that no longer says what.
    Damaged,
    Key,
    Tflite,
    Other,
}

impl Output {
    /// Refuses a `path` that this must not replace. Commands call it before long work.
    pub fn check(self, path: &Path) -> Result<(), Error> {
        self.check_as(path, (self != Self::Any).then_some(Content::Output(self)))
    }

    /// The commit checks again.
    pub fn create(self, path: &Path, access: Access) -> Result<AtomicFile, Error> {
        self.check(path)?;
        Ok(AtomicFile::create(path, access)?.holding(self))
    }

    /// Writes the whole file.
    pub fn save(self, path: &Path, access: Access, bytes: &[u8]) -> Result<(), Error> {
        let mut file = self.create(path, access)?;
        file.write_all(bytes).map_err(Error::io("write", path))?;
        file.commit()
    }

    /// `new` is about to become `path`.
    pub(crate) fn check_commit(self, new: &File, path: &Path) -> Result<(), Error> {
        match self {
            Self::Any => {
                self.check_as(path, Some(Content::of(new, path)?.unwrap_or(Content::Other)))
            }
            _ => self.check(path),
        }
    }

    /// `new` is `None` while it is unknown.
    fn check_as(self, path: &Path, new: Option<Content>) -> Result<(), Error> {
        if !path.is_file() {
            return Ok(());
        }
        let Some(old) = Content::of(&open_regular(path)?, path)? else { return Ok(()) };
        let is_replaceable = match (old, new) {
            (Content::Key, _) => false,
            (_, None) | (Content::Damaged, Some(Content::Output(Self::Sealed(_)))) => true,
            (_, Some(new)) => old == new,
        };
        if is_replaceable { Ok(()) } else { Err(refusal(path, old)) }
    }
}

/// Writes certificates and then a private key, as PEM. It replaces only a file with that same key.
pub fn save_private_key(path: &Path, pem: &str) -> Result<(), Error> {
    let key = find(pem.as_bytes(), PRIVATE_KEY).map_or(pem, |start| &pem[start..]);
    if path.is_file()
        && let Some(old) = Content::of(&open_regular(path)?, path)?
        && !Zeroizing::new(fs::read_to_string(path).unwrap_or_default()).ends_with(key)
    {
        return Err(refusal(path, old));
    }
    AtomicFile::save(path, Access::Owner, pem.as_bytes())
}

fn refusal(path: &Path, old: Content) -> Error {
    let advice = if old == Content::Key { "" } else { ", or remove it first" };
    let problem = format!("holds {old}, which would be overwritten; name another output{advice}");
    Error::unsuitable(path, problem)
}

impl Content {
    /// `None` if it is empty.
    fn of(mut file: &File, path: &Path) -> Result<Option<Self>, Error> {
        match kind_of(file, path) {
            Ok(Some(kind)) => return Ok(Some(Self::Output(Output::Sealed(kind)))),
            Ok(None) => {}
            Err(Error::Damaged { .. }) => return Ok(Some(Self::Damaged)),
            Err(other) => return Err(other),
        }
        let mut start = Zeroizing::new(Vec::with_capacity(START_LEN as usize));
        std::io::Seek::rewind(&mut file)
            .and_then(|()| file.take(START_LEN).read_to_end(&mut start))
            .map_err(Error::io("read", path))?;
        Ok((!start.is_empty()).then(|| Self::of_plaintext(&start)))
    }

    fn of_plaintext(start: &[u8]) -> Self {
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        let is_pem = text.starts_with(b"-----BEGIN ");
        let is_key = KeyFile::ALL.iter().any(|kind| text.starts_with(kind.prefix().as_bytes()));
        Self::Output(match start {
            _ if is_key || (is_pem && find(text, PRIVATE_KEY).is_some()) => return Self::Key,
            [_, _, _, _, b'T', b'F', b'L', b'3', ..] => return Self::Tflite,
            // Protobuf: `ir_version`, and then the tag of one of a model's next fields.
            [0x08, 1..=32, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Output::Onnx,
            [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => Output::Image,
            _ if start.starts_with(b"\x93NUMPY") || is_npz(start) => Output::Arrays,
            _ if text.starts_with(b"-----BEGIN CERTIFICATE-----") => Output::Certificates,
            _ if text.starts_with(b"<svg") => Output::Svg,
            _ if text.starts_with(b"<?xml") && find(text, b"<svg").is_some() => Output::Svg,
            _ => return Self::Other,
        })
    }
}

/// PyTorch's checkpoints are ZIP archives too, so the name of the first entry decides.
fn is_npz(start: &[u8]) -> bool {
    let name = || {
        let len = u16::from_le_bytes(*start.get(26..)?.first_chunk()?);
        start.get(30..)?.get(..len.into())
    };
    start.starts_with(b"PK\x03\x04") && name().is_some_and(|name| name.ends_with(b".npy"))
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Output(Output::Sealed(kind)) => return kind.fmt(f),
            Self::Output(Output::Onnx) => "an ONNX model",
            Self::Output(Output::Arrays) => "NumPy arrays",
            Self::Output(Output::Image) => "an image",
            Self::Output(Output::Svg) => "an SVG drawing",
            Self::Output(Output::Certificates) => "a certificate",
            Self::Damaged => "a damaged sealed file",
            Self::Key => "a key",
            Self::Tflite => "a TFLite model",
            Self::Output(Output::Any) | Self::Other => "another kind of content",
        })
    }
}
