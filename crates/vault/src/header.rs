//! The header, which is the only unencrypted part of a sealed file.
//!
//! ```text
//!  0 magic      8 version   10 cipher     11 kind   12 chunk length   16 index length
//! 24 chunks    32 file length   40 salt   72 key check   88 checksum   96 end
//! ```
//!
//! The checksum only distinguishes damage from a newer version or a wrong key. The header is
//! authenticated as the associated data of every chunk.
//!
//! Version 2 is for the results of an attested run. It has the run's ID at 72, and a shorter key
//! check at 84.

use std::fmt;
use std::path::Path;

use ring::digest::{SHA256, digest};

use crate::cipher::TAG_LEN;
use crate::{Cipher, Damage, Error, FileKey, Key, Kind, RunId};

pub(crate) const HEADER_LEN: usize = 96;
pub(crate) const MAGIC: &[u8; 8] = b"CLOISTER";
pub(crate) const MAX_INDEX_LEN: u64 = 64 << 20;
/// SHA-256 of a file's header and encrypted index. It takes no key to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub [u8; 32]);

pub(crate) struct Header {
    pub cipher: Cipher,
    pub kind: Kind,
    pub chunk_len: usize,
    pub index_len: u64,
    pub chunks: u64,
    pub file_len: u64,
    pub salt: [u8; 32],
    pub key_check: KeyCheck,
}

/// Identifies the key that sealed a file, without revealing it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyCheck {
    pub run: Option<RunId>,
    /// The field as it is stored. If there is a run, its ID replaces the first 12 bytes.
    bytes: [u8; 16],
}

/// The position of consecutive chunks: the index, or a section.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub offset: u64,
    pub first_chunk: u64,
    /// Bytes of plaintext.
    pub len: u64,
}

impl Extent {
    pub fn index(len: u64) -> Self {
        Self { offset: HEADER_LEN as u64, first_chunk: 0, len }
    }

    /// The extent of `len` bytes that follows this one, unless that overflows.
    pub fn next(self, len: u64, chunk_len: usize) -> Option<Self> {
        let chunks = self.len.div_ceil(chunk_len as u64);
        let offset = self.offset.checked_add(self.len)?.checked_add(chunks * TAG_LEN as u64)?;
        Some(Self { offset, first_chunk: self.first_chunk + chunks, len })
    }
}

impl Header {
    pub fn key_check(key: &Key, salt: &[u8]) -> KeyCheck {
        let mut bytes = field(key.derive("cloister/sealed/v1/key-check", salt).expose(), 0);
        key.run().inspect(|run| bytes[..run.0.len()].copy_from_slice(&run.0));
        KeyCheck { run: key.run(), bytes }
    }

    /// The key of this file's chunks, if `key` is the one that has sealed it.
    pub fn file_key(&self, key: &Key) -> Option<FileKey> {
        let key = self.key_check.run.map_or_else(|| key.clone(), |run| key.for_run(run));
        (Self::key_check(&key, &self.salt) == self.key_check)
            .then(|| self.cipher.file_key(&key, &self.salt))
    }

    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let version: u16 = if self.key_check.run.is_some() { 2 } else { 1 };
        let fields: [&[u8]; 9] = [
            MAGIC,
            &version.to_le_bytes(),
            &[self.cipher as u8, self.kind as u8],
            &(self.chunk_len as u32).to_le_bytes(),
            &self.index_len.to_le_bytes(),
            &self.chunks.to_le_bytes(),
            &self.file_len.to_le_bytes(),
            &self.salt,
            &self.key_check.bytes,
        ];
        let mut bytes = [0; HEADER_LEN];
        bytes[..88].copy_from_slice(&fields.concat());
        let sum = checksum(&bytes);
        bytes[88..].copy_from_slice(&sum);
        bytes
    }

    /// `start` is the file's first [`HEADER_LEN`] bytes, or all of a shorter file.
    pub fn decode(start: &[u8], path: &Path) -> Result<Self, Error> {
        let Ok(bytes) = <&[u8; HEADER_LEN]>::try_from(start) else {
            let (expected, found) = (HEADER_LEN as u64, start.len() as u64);
            return Err(if looks_sealed(start) {
                Damage::Truncated { expected, found }.at(path)
            } else {
                Error::NotSealed { path: path.into() }
            });
        };
        if !looks_sealed(bytes) {
            return Err(Error::NotSealed { path: path.into() });
        }
        if !bytes.starts_with(MAGIC) || checksum(bytes) != bytes[88..] {
            return Err(Damage::Header.at(path));
        }
        let too_new = |what, found| Error::TooNew { path: path.into(), what, found };
        let run = match u16::from_le_bytes(field(bytes, 8)) {
            1 => None,
            2 => Some(RunId(field(bytes, 72))),
            version => return Err(too_new("container format", version)),
        };
        let cipher = Cipher::ALL.into_iter().find(|&cipher| cipher as u8 == bytes[10]);
        let kind = Kind::ALL.into_iter().find(|&k| k as u8 == bytes[11]);
        let header = Self {
            cipher: cipher.ok_or_else(|| too_new("cipher", bytes[10].into()))?,
            kind: kind.ok_or_else(|| too_new("content kind", bytes[11].into()))?,
            chunk_len: u32::from_le_bytes(field(bytes, 12)) as usize,
            index_len: u64::from_le_bytes(field(bytes, 16)),
            chunks: u64::from_le_bytes(field(bytes, 24)),
            file_len: u64::from_le_bytes(field(bytes, 32)),
            salt: field(bytes, 40),
            key_check: KeyCheck { run, bytes: field(bytes, 72) },
        };
        let is_valid = header.kind.allows(header.chunk_len)
            && header.index_len <= MAX_INDEX_LEN.min(header.file_len);
        if is_valid { Ok(header) } else { Err(Damage::Header.at(path)) }
    }
}

/// Whether these are the first bytes of a sealed file, perhaps a damaged or a short one.
pub(crate) fn looks_sealed(start: &[u8]) -> bool {
    start.iter().zip(MAGIC).all(|(found, wanted)| found == wanted)
        || <&[u8; HEADER_LEN]>::try_from(start).is_ok_and(|bytes| checksum(bytes) == bytes[88..])
}

/// Computed with the correct magic, so that a file whose magic is damaged is still recognised.
fn checksum(bytes: &[u8; HEADER_LEN]) -> [u8; 8] {
    let mut covered: [u8; 88] = field(bytes, 0);
    covered[..8].copy_from_slice(MAGIC);
    field(digest(&SHA256, &covered).as_ref(), 0)
}

pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the field lies within its record")
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
