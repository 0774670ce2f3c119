//! Keys as text files.

use std::io::{self, Write};
use std::path::Path;

use zeroize::Zeroizing;

use crate::{Access, AtomicFile, Error, Key, read_bytes};

const MAX_FILE_BYTES: usize = 4096;

/// The kinds of key file. Each is one line: a versioned label, a colon and 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFile {
    /// The key that an owner seals files with.
    Sealing,
    /// The secret behind an owner's or a party's signing key.
    Identity,
    /// A client's bearer token, which is the whole line.
    Token,
}

impl KeyFile {
    pub(crate) const ALL: [Self; 3] = [Self::Sealing, Self::Identity, Self::Token];

    /// What every version of this kind of file starts with.
    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Sealing => "cloister-key-v",
            Self::Identity => "cloister-identity-v",
            Self::Token => "cloister-token-v",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Sealing => "a key file made by `cloister seal`",
            Self::Identity => "an identity file made by `cloister init`",
            Self::Token => "a token made by `cloister services invite`",
        }
    }

    /// Reads the key at `path`. If the path is itself a key, the error does not repeat it.
    pub fn load(self, path: &Path) -> Result<Key, Error> {
        let name = self.name();
        let is_secret =
            |kind: &Self| path.to_string_lossy().contains(&format!("{}1:", kind.prefix()));
        if [Self::Sealing, Self::Identity, Self::Token].iter().any(is_secret) {
            let problem = format!("is a secret itself; give the path of {name}");
            return Err(Error::unsuitable("what was given".as_ref(), problem));
        }
        self.parse(&read_bytes(path, MAX_FILE_BYTES, name)?, path)
    }

    /// Whether there is a key file of any kind and version at `path`.
    pub(crate) fn is_at(path: &Path) -> bool {
        read_bytes(path, MAX_FILE_BYTES, "a key").is_ok_and(|file| {
            Self::ALL.iter().any(|kind| ascii(&file).trim_start().starts_with(kind.prefix()))
        })
    }

    /// Parses the content of a key file. `path` names it in errors.
    pub fn parse(self, file: &[u8], path: &Path) -> Result<Key, Error> {
        let text = ascii(file);
        let malformed = || Error::unsuitable(path, format!("is not {}", self.name()));
        let (version, digits) = (text.trim().strip_prefix(self.prefix()))
            .and_then(|rest| rest.split_once(':'))
            .ok_or_else(malformed)?;
        match version.parse().map_err(|_| malformed())? {
            1 => {}
            found => return Err(Error::TooNew { path: path.into(), what: "key format", found }),
        }
        Key::from_hex(digits).ok_or_else(malformed)
    }

    /// Formats `key` as the file's line, without a line ending.
    pub fn line(self, key: &Key) -> Zeroizing<String> {
        let digits = Zeroizing::new(hex::encode(key.expose()));
        Zeroizing::new([self.prefix(), "1:", &digits].concat())
    }

    /// Loads the key at `path`, or makes one there. Also tells whether it is new.
    pub fn load_or_create(self, path: &Path) -> Result<(Key, bool), Error> {
        match self.load(path) {
            Err(error) if error.is_not_found() => {}
            loaded => return Ok((loaded?, false)),
        }
        let key = Key::generate();
        let mut file = AtomicFile::create_new(path, Access::Owner)?;
        writeln!(file, "{}", *self.line(&key)).map_err(Error::io("write", path))?;
        match file.commit() {
            // Another process was faster. Its key may already be in use, so it wins.
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::AlreadyExists => {
                Ok((self.load(path)?, false))
            }
            committed => committed.map(|()| (key, true)),
        }
    }
}

/// Keeps only ASCII, which drops a byte order mark and the zero bytes of UTF-16.
fn ascii(file: &[u8]) -> Zeroizing<String> {
    // Sized up front, so that growing it leaves no copy of a key behind.
    let mut text = Zeroizing::new(String::with_capacity(file.len()));
    text.extend(file.iter().filter(|byte| matches!(byte, 1..=127)).map(|&byte| char::from(byte)));
    text
}
