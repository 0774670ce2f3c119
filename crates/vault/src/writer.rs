//! Sealing as a stream, one chunk in memory at a time.

use std::io::Write;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::cipher::{ChunkCipher, TAG_LEN};
use crate::file::Output;
use crate::header::{Extent, Header, MAX_INDEX_LEN};
use crate::{Access, AtomicFile, Cipher, Error, Key, Kind, random};

/// The default chunk length. A decrypted chunk of this size stays in the L2 cache.
pub const CHUNK_LEN: usize = 64 << 10;

/// Writes a sealed file from its sections' bytes, in order. Nothing appears at the path before
/// [`Writer::finish`].
pub struct Writer<Sink = AtomicFile> {
    sink: Sink,
    path: PathBuf,
    key: Key,
    cipher: ChunkCipher,
    chunk: Zeroizing<Vec<u8>>,
    chunk_len: usize,
    number: u64,
    /// The bytes still missing from each unfinished section, last section first.
    remaining: Vec<u64>,
}

/// What a new file holds, and how it is encrypted.
#[derive(Clone, Copy)]
pub struct FileSpec {
    /// What the file holds.
    pub kind: Kind,
    /// The cipher of its chunks.
    pub cipher: Cipher,
    /// The plaintext bytes in each chunk.
    pub chunk_len: usize,
}

/// Seals only a description, without sections, in memory. `path` names the result in errors.
pub fn seal(path: &Path, key: &Key, kind: Kind, description: &[u8]) -> Result<Vec<u8>, Error> {
    Ok(Writer::start(Vec::new(), path, key, kind.into(), description, &[])?.into_sink())
}

impl FileSpec {
    /// The length of the whole file, unless that is past the limits.
    pub fn file_len(self, description: &[u8], sections: &[u64]) -> Option<u64> {
        self.measure(description, sections).map(|(_, end)| end.offset)
    }

    fn measure(self, description: &[u8], sections: &[u64]) -> Option<(u64, Extent)> {
        let index_len = (8 + 8 * sections.len() + description.len()) as u64;
        let end = (sections.iter().chain(&[0]))
            .try_fold(Extent::index(index_len), |extent, &len| extent.next(len, self.chunk_len))?;
        (index_len <= MAX_INDEX_LEN).then_some((index_len, end))
    }
}

impl From<(Kind, Cipher)> for FileSpec {
    fn from((kind, cipher): (Kind, Cipher)) -> Self {
        Self { kind, cipher, chunk_len: CHUNK_LEN }
    }
}

impl From<Kind> for FileSpec {
    fn from(kind: Kind) -> Self {
        (kind, Cipher::default()).into()
    }
}

impl Writer {
    /// Starts a sealed file at `path`. `sections` has the length of each section in bytes.
    pub fn create(
        path: &Path,
        key: &Key,
        form: impl Into<FileSpec>,
        description: &[u8],
        sections: &[u64],
    ) -> Result<Self, Error> {
        let form = form.into();
        let file = Output::Sealed(form.kind).create(path, Access::Usual)?;
        Self::start(file, path, key, form, description, sections)
    }

    /// Commits the file. An existing file with the same content is kept, and so is its digest.
    pub fn finish(self) -> Result<(), Error> {
        let key = self.key.clone();
        self.into_sink().commit_sealed(&key)
    }
}

impl<Sink: Write> Writer<Sink> {
    /// Writes the header and the index to `sink`. `path` names the sink in errors.
    pub fn start(
        mut sink: Sink,
        path: &Path,
        key: &Key,
        form: FileSpec,
        description: &[u8],
        sections: &[u64],
    ) -> Result<Self, Error> {
        let FileSpec { kind, cipher, chunk_len } = form;
        assert!(kind.allows(chunk_len));
        let too_large = || Error::unsuitable(path, "would exceed the limits of a sealed file");
        let (index_len, end) = form.measure(description, sections).ok_or_else(too_large)?;
        let salt = random();
        let header = Header {
            cipher,
            kind,
            chunk_len,
            index_len,
            chunks: end.first_chunk,
            file_len: end.offset,
            salt,
            key_check: Header::key_check(key, &salt),
        }
        .encode();

        sink.write_all(&header).map_err(Error::io("write", path))?;
        let lens = sections.iter().rev().chain([&index_len]);
        let mut writer = Self {
            sink,
            path: path.to_owned(),
            key: key.clone(),
            cipher: ChunkCipher::new(cipher, key, &salt, header),
            chunk: Zeroizing::new(Vec::with_capacity(chunk_len + TAG_LEN)),
            chunk_len,
            number: 0,
            remaining: lens.copied().filter(|&len| len > 0).collect(),
        };
        for number in [sections.len() as u64].iter().chain(sections) {
            writer.write(&number.to_le_bytes())?;
        }
        writer.write(description)?;
        Ok(writer)
    }

    /// Appends plaintext, which may cross the ends of sections.
    ///
    /// # Panics
    ///
    /// If it exceeds the declared lengths.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let remaining = self.remaining.last_mut().expect("no more bytes than were announced");
            let room = (*remaining).min((self.chunk_len - self.chunk.len()) as u64) as usize;
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.chunk.extend_from_slice(now);
            *remaining -= now.len() as u64;
            bytes = later;
            let section_ends = self.remaining.pop_if(|remaining| *remaining == 0).is_some();
            if section_ends || self.chunk.len() == self.chunk_len {
                self.seal_chunk()?;
            }
        }
        Ok(())
    }

    /// Returns the sink.
    ///
    /// # Panics
    ///
    /// If a section is incomplete.
    pub fn into_sink(self) -> Sink {
        assert!(self.remaining.is_empty(), "all the bytes that were announced are written");
        self.sink
    }

    fn seal_chunk(&mut self) -> Result<(), Error> {
        let tag = self.cipher.seal(self.number, &mut self.chunk);
        self.chunk.extend_from_slice(&tag);
        let written = self.sink.write_all(&self.chunk);
        self.chunk.clear();
        self.number += 1;
        written.map_err(Error::io("write", &self.path))
    }
}
