//! Secret keys, their derivation and their files.

use std::io::{self, Write};
use std::path::Path;

use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};
use zeroize::Zeroizing;

use crate::{Access, AtomicFile, Error, read_bytes};

const MAX_FILE_BYTES: usize = 4096;

/// 256 secret bits. It is wiped when dropped and has no `Debug` output.
#[derive(Clone)]
pub struct Key {
    bytes: Zeroizing<[u8; 32]>,
    /// Set in the key of a training run. What it seals names the run.
    run: Option<RunId>,
}

/// Opens one sealed file and no other, so it is what an enclave is given.
#[derive(Clone)]
pub struct FileKey(pub(crate) Key);

/// Tells one attested training run from all others under the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunId(pub [u8; 12]);

/// The kinds of file that hold a key: one line of a versioned label and 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFile {
    Sealing,
    Identity,
    /// The whole line is a client's bearer token.
    Token,
}

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}

impl Key {
    pub fn generate() -> Self {
        Self::from_bytes(random())
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self { bytes: Zeroizing::new(bytes), run: None }
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.bytes
    }

    /// HKDF-SHA-256 with `label` as the info. Each purpose has a label of its own.
    pub fn derive(&self, label: &'static str, salt: &[u8]) -> Self {
        let mut derived = Self::from_bytes([0; 32]);
        hkdf::Salt::new(hkdf::HKDF_SHA256, salt)
            .extract(self.expose())
            .expand(&[label.as_bytes()], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut *derived.bytes))
            .expect("one hash is a valid length for HKDF");
        derived
    }

    /// The key under which `run` seals its results. This key opens them too, but a run's key opens
    /// nothing of another run's.
    pub fn for_run(&self, run: RunId) -> Self {
        match self.run {
            Some(own) if own == run => self.clone(),
            _ => Self::of_run(*self.derive("cloister/sealed/v2/run", &run.0).expose(), run),
        }
    }

    /// What [`for_run`](Self::for_run) gave, from its bytes.
    pub fn of_run(bytes: [u8; 32], run: RunId) -> Self {
        Self { run: Some(run), ..Self::from_bytes(bytes) }
    }

    pub(crate) fn run(&self) -> Option<RunId> {
        self.run
    }
}

impl FileKey {
    /// For [`Reader::open`](crate::Reader::open), which takes it in place of the sealing key.
    pub fn as_key(&self) -> &Key {
        &self.0
    }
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

    /// Reads the content of a key file. `path` is what errors call it.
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
        let mut key = Key::from_bytes([0; 32]);
        hex::decode_to_slice(digits, &mut *key.bytes).map_err(|_| malformed())?;
        Ok(key)
    }

    /// What the file holds, without the line's end.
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

/// A key is all ASCII. Whatever else an editor has saved is a byte order mark or UTF-16's zeros.
fn ascii(file: &[u8]) -> Zeroizing<String> {
    // Sized up front, so that growing it leaves no copy of a key behind.
    let mut text = Zeroizing::new(String::with_capacity(file.len()));
    text.extend(file.iter().filter(|byte| matches!(byte, 1..=127)).map(|&byte| char::from(byte)));
    text
}
