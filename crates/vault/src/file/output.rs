//! Output files at paths that users choose. An output overwrites only a file of the same type,
//! detected by content, so that a slip in a command line cannot destroy a model, a data set or a
//! key.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use zeroize::Zeroizing;

use crate::{Access, AtomicFile, Error, KeyFile, Kind, kind_of, open_regular};

/// How many leading bytes are read to detect a file's type.
const START_LEN: u64 = 4096;
const PRIVATE_KEY: &[u8] = b"PRIVATE KEY-----";
/// Extensions under which no program would open arrays or a CSV file.
const OTHER_FORMATS: [&str; 10] =
    ["gz", "jpg", "json", "nii", "ods", "parquet", "png", "tsv", "xls", "xlsx"];

/// The type of file that a command writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A sealed file of this kind.
    Sealed(Kind),
    /// An ONNX model.
    Onnx,
    /// A language model in GGUF.
    Gguf,
    /// NumPy's `.npy` or `.npz`.
    Arrays,
    /// PNG or JPEG.
    Image,
    /// An SVG drawing.
    Svg,
    /// A CSV file of a model's answers. No other table is replaced by one.
    Answers,
    /// Receipts, in COSE.
    Receipts,
    /// Receipts with their content, in JSON.
    Transcript,
    /// The records of an audit log, as CSV or JSON lines.
    AuditRecords,
    /// PEM certificates, without a private key.
    Certificates,
    /// A job's input or result. Its type is detected from the bytes that are written.
    Any,
}

/// The detected type of an existing file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FileType {
    Output(Output),
    /// A sealed file whose header is too damaged to tell its kind.
    Damaged,
    Key,
    Tflite,
    Other,
}

impl Output {
    /// Fails if this output must not overwrite `path`. Commands call it before long work.
    pub fn check(self, path: &Path) -> Result<(), Error> {
        let extension = path.extension().unwrap_or_default();
        if matches!(self, Self::Arrays | Self::Answers)
            && OTHER_FORMATS.iter().any(|other| extension.eq_ignore_ascii_case(other))
        {
            let problem = "has the extension of a format that is not written; name an .npz file, \
                           or a .csv file for a table's answers";
            return Err(Error::unsuitable(path, problem));
        }
        self.check_as(path, (self != Self::Any).then_some(FileType::Output(self)))
    }

    /// Checks `path` and starts writing to it. The commit checks it again.
    pub fn create(self, path: &Path, access: Access) -> Result<AtomicFile, Error> {
        self.check(path)?;
        Ok(AtomicFile::create(path, access)?.with_output(self))
    }

    /// Writes the whole file.
    pub fn save(self, path: &Path, access: Access, bytes: &[u8]) -> Result<(), Error> {
        let mut file = self.create(path, access)?;
        file.write_all(bytes).map_err(Error::io("write", path))?;
        file.commit()
    }

    /// Checks that the finished file `new` may overwrite `path`.
    pub(crate) fn check_commit(self, new: &File, path: &Path) -> Result<(), Error> {
        match self {
            Self::Any => {
                self.check_as(path, Some(FileType::of(new, path)?.unwrap_or(FileType::Other)))
            }
            _ => self.check(path),
        }
    }

    /// Checks that a file of type `new` may overwrite `path`. With `None`, the type is not known
    /// yet, and only keys are protected.
    fn check_as(self, path: &Path, new: Option<FileType>) -> Result<(), Error> {
        if !path.is_file() {
            return Ok(());
        }
        let Some(old) = FileType::of(&open_regular(path)?, path)? else { return Ok(()) };
        let is_replaceable = match (old, new) {
            (FileType::Key, _) => false,
            (_, None) | (FileType::Damaged, Some(FileType::Output(Self::Sealed(_)))) => true,
            (_, Some(new)) => old == new,
        };
        if is_replaceable { Ok(()) } else { Err(refusal(path, old)) }
    }
}

/// Writes certificates and then a private key, as PEM. It replaces only a file with that same key.
pub fn save_private_key(path: &Path, pem: &str) -> Result<(), Error> {
    let key = find(pem.as_bytes(), PRIVATE_KEY).map_or(pem, |start| &pem[start..]);
    if path.is_file()
        && let Some(old) = FileType::of(&open_regular(path)?, path)?
        && !Zeroizing::new(fs::read_to_string(path).unwrap_or_default()).ends_with(key)
    {
        return Err(refusal(path, old));
    }
    AtomicFile::save(path, Access::Owner, pem.as_bytes())
}

fn refusal(path: &Path, old: FileType) -> Error {
    let advice = if old == FileType::Key { "" } else { ", or remove it first" };
    let problem = format!("holds {old}, which would be overwritten; name another output{advice}");
    Error::unsuitable(path, problem)
}

impl FileType {
    /// Detects the type, or returns `None` for an empty file.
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
            [b'G', b'G', b'U', b'F', ..] => Output::Gguf,
            // Protobuf: `ir_version`, and then the tag of one of a model's next fields.
            [0x08, 1..=32, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Output::Onnx,
            [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => Output::Image,
            _ if start.starts_with(b"\x93NUMPY") || is_npz(start) => Output::Arrays,
            _ if text.starts_with(b"-----BEGIN CERTIFICATE-----") => Output::Certificates,
            _ if text.starts_with(b"row,prediction") => Output::Answers,
            [0xd2, 0x84, ..] => Output::Receipts,
            _ if text.starts_with(br#"{"receipts":"#) => Output::Transcript,
            _ if text.starts_with(b"time,service,caller,role,") => Output::AuditRecords,
            _ if text.starts_with(br#"{"time":"#) && find(text, br#"Z","service":"#).is_some() => {
                Output::AuditRecords
            }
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

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Output(Output::Sealed(kind)) => return kind.fmt(f),
            Self::Output(Output::Onnx) => "an ONNX model",
            Self::Output(Output::Gguf) => "a GGUF model",
            Self::Output(Output::Arrays) => "NumPy arrays",
            Self::Output(Output::Image) => "an image",
            Self::Output(Output::Svg) => "an SVG drawing",
            Self::Output(Output::Certificates) => "a certificate",
            Self::Output(Output::Answers) => "a table of answers",
            Self::Output(Output::Receipts) => "a receipt",
            Self::Output(Output::Transcript) => "a transcript",
            Self::Output(Output::AuditRecords) => "records of an audit log",
            Self::Damaged => "a damaged sealed file",
            Self::Key => "a key",
            Self::Tflite => "a TFLite model",
            Self::Output(Output::Any) | Self::Other => "another kind of content",
        })
    }
}
