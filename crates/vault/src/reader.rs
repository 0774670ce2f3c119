//! Random access to a sealed file. Bytes are copied in, authenticated, and only then used.

use std::io::{self, IoSliceMut};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use zeroize::Zeroizing;

use crate::cipher::{ChunkCipher, TAG_LEN, Tag};
use crate::header::{Extent, HEADER_LEN, Header, field, looks_sealed};
use crate::{
    Blob, BlobStatus, Cipher, Damage, Digest, Error, FileKey, Key, Kind, RunId, open_regular,
};

/// The most chunks that one read of the storage brings in. More would leave the L2 cache before
/// they are decrypted.
const READ_CHUNKS: usize = 4;

/// An open sealed file whose header and index are authenticated. Sections are decrypted on demand.
pub struct Reader {
    source: SealedFile,
    cipher: ChunkCipher,
    sections: Vec<Extent>,
    digest: Digest,
}

/// Computes the digest of the sealed file at `path`, without a key. Only [`Reader::digest`] is safe
/// to act on, since the file can change before it is opened again.
pub fn digest(path: &Path) -> Result<Digest, Error> {
    digest_of(Box::new(open_regular(path)?), path)
}

/// Computes the [`digest`] of a blob. `path` names it in errors.
pub fn digest_of(blob: Box<dyn Blob>, path: &Path) -> Result<Digest, Error> {
    SealedFile::open(blob, path)?.read_index(|_, _, _| Ok(()))
}

/// Whether `path` looks like a sealed file, whole or damaged. A folder does not.
pub fn is_sealed(path: &Path) -> Result<bool, Error> {
    if path.is_dir() {
        return Ok(false);
    }
    let start = read_header_bytes(&open_regular(path)?, path)?;
    let is_named = path.extension().is_some_and(|extension| extension == "sealed");
    Ok(if start.is_empty() { is_named } else { looks_sealed(&start) })
}

/// The kind in a blob's unauthenticated header, or `None` if the blob is not sealed.
pub fn kind_of(blob: &dyn Blob, path: &Path) -> Result<Option<Kind>, Error> {
    let start = read_header_bytes(blob, path)?;
    let is_sealed = !start.is_empty() && looks_sealed(&start);
    is_sealed.then(|| Ok(Header::decode(&start, path)?.kind)).transpose()
}

impl Reader {
    /// Opens a sealed file, and returns its decrypted description too. `key` is the key that sealed
    /// it, or its [`FileKey`].
    pub fn open(path: &Path, key: &Key, kind: Kind) -> Result<(Self, Zeroizing<Vec<u8>>), Error> {
        Self::of(Box::new(open_regular(path)?), path, key, kind)
    }

    /// Opens a blob as [`open`](Self::open) opens a file. `path` names it in errors.
    pub fn of(
        blob: Box<dyn Blob>,
        path: &Path,
        key: &Key,
        kind: Kind,
    ) -> Result<(Self, Zeroizing<Vec<u8>>), Error> {
        let source = SealedFile::open(blob, path)?;
        let header = &source.header;
        if header.kind != kind {
            return Err(Error::WrongKind { path: path.into(), expected: kind, found: header.kind });
        }
        // The key check cannot be derived from a `FileKey`, so only the first chunk's tag shows
        // whether such a key is right.
        let derived = header.file_key(key);
        let is_checked = derived.is_some();
        let file_key = derived.unwrap_or_else(|| FileKey(key.clone()));
        let cipher = ChunkCipher::with_key(header.cipher, file_key, header.encode());
        let mut index = Zeroizing::new(Vec::with_capacity(header.index_len as usize));
        let digest = source.read_index(|position, chunk, tag| {
            source.authenticate(&cipher, position, chunk, tag).map_err(|damaged| {
                let is_wrong = !is_checked && position.number == 0;
                if is_wrong { Error::WrongKey { path: path.into() } } else { damaged }
            })?;
            index.extend_from_slice(chunk);
            Ok(())
        })?;
        let sections = sections(header, &index).ok_or_else(|| Damage::Index.at(path))?;
        index.drain(..8 + 8 * sections.len());
        Ok((Self { source, cipher, sections, digest }, index))
    }

    /// The name of the file in errors.
    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// The digest of exactly the header and index that were authenticated.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The key that opens this file alone.
    pub fn file_key(&self) -> FileKey {
        self.cipher.file_key()
    }

    /// The attested training run that wrote the file, if one did.
    pub fn run(&self) -> Option<RunId> {
        self.source.header.key_check.run
    }

    /// The cipher of its chunks.
    pub fn cipher(&self) -> Cipher {
        self.source.header.cipher
    }

    /// The plaintext bytes in each chunk. A section's last chunk may be shorter.
    pub fn chunk_len(&self) -> usize {
        self.source.header.chunk_len
    }

    /// The plaintext length of each section, in bytes.
    pub fn section_lens(&self) -> impl ExactSizeIterator<Item = u64> {
        self.sections.iter().map(|section| section.len)
    }

    /// Decrypts whole chunks of `section` into `out`, without allocating.
    ///
    /// `start` is a multiple of [`chunk_len`](Self::chunk_len), and `out` ends at such a
    /// multiple or at the end of the section.
    pub fn read(&self, section: usize, start: u64, out: &mut [u8]) -> Result<(), Error> {
        let (extent, chunk_len) = (self.sections[section], self.chunk_len());
        let end = start + out.len() as u64;
        assert!(start.is_multiple_of(chunk_len as u64) && end <= extent.len);
        assert!(end.is_multiple_of(chunk_len as u64) || end == extent.len);
        let firsts = (start / chunk_len as u64..).step_by(READ_CHUNKS);
        for (chunks, first) in out.chunks_mut(READ_CHUNKS * chunk_len).zip(firsts) {
            self.read_together(extent, first, chunks).inspect_err(|_| chunks.fill(0))?;
        }
        Ok(())
    }

    /// Decrypts up to [`READ_CHUNKS`] chunks, from number `first` of `extent` on.
    fn read_together(&self, extent: Extent, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let mut tags = [[0; TAG_LEN]; READ_CHUNKS];
        let count = out.len().div_ceil(self.chunk_len());
        let mut parts: [_; 2 * READ_CHUNKS] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let stored = out.chunks_mut(self.chunk_len()).zip(&mut tags);
        for (pair, (chunk, tag)) in parts.as_chunks_mut().0.iter_mut().zip(stored) {
            *pair = [IoSliceMut::new(chunk), IoSliceMut::new(tag)];
        }
        let offset = self.source.position(extent, first).offset;
        self.source.read_exact(offset, &mut parts[..2 * count])?;
        for ((chunk, tag), nth) in out.chunks_mut(self.chunk_len()).zip(tags).zip(first..) {
            self.source.authenticate(
                &self.cipher,
                self.source.position(extent, nth),
                chunk,
                tag,
            )?;
        }
        Ok(())
    }

    /// Decrypts any range of `section` into `out`. Partly covered chunks are decrypted in `buffer`,
    /// which must hold one chunk.
    pub fn read_range(
        &self,
        section: usize,
        mut start: u64,
        mut out: &mut [u8],
        buffer: &mut [u8],
    ) -> Result<(), Error> {
        let chunk_len = self.chunk_len() as u64;
        while !out.is_empty() {
            let (first, skipped) = (start / chunk_len * chunk_len, (start % chunk_len) as usize);
            let whole = chunk_len.min(self.sections[section].len - first) as usize;
            let now = out.split_off_mut(..out.len().min(whole - skipped)).expect("within it");
            if now.len() == whole {
                self.read(section, first, now)?;
            } else {
                self.read(section, first, &mut buffer[..whole])?;
                now.copy_from_slice(&buffer[skipped..][..now.len()]);
            }
            assert!(!now.is_empty(), "the range lies in the section");
            start += now.len() as u64;
        }
        Ok(())
    }

    /// Passes each chunk of `section` to `consume`. `buffer` holds at least one chunk.
    pub fn stream<E: From<Error>>(
        &self,
        section: usize,
        buffer: &mut [u8],
        consume: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.stream_extent(self.sections[section], buffer, consume)
    }

    fn stream_extent<E: From<Error>>(
        &self,
        extent: Extent,
        buffer: &mut [u8],
        mut consume: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.source.each_chunk(extent, buffer, |position, chunk, tag| {
            self.source.authenticate(&self.cipher, position, chunk, tag)?;
            consume(chunk)
        })
    }

    /// Checks every byte of the file as it is now. `buffer` holds at least one chunk.
    pub fn verify(&self, buffer: &mut [u8]) -> Result<(), Error> {
        self.verify_with(buffer, |_, _| {})
    }

    /// Like [`verify`](Self::verify), and shows `inspect` each authenticated chunk of each section,
    /// with that section's index.
    pub fn verify_with(
        &self,
        buffer: &mut [u8],
        mut inspect: impl FnMut(usize, &[u8]),
    ) -> Result<(), Error> {
        let SealedFile { header, path, .. } = &self.source;
        self.source.check_len()?;
        let mut start = [0; HEADER_LEN];
        self.source.read_exact(0, &mut [IoSliceMut::new(&mut start)])?;
        if start != self.source.header_bytes {
            return Err(Damage::Header.at(path));
        }
        self.stream_extent(Extent::index(header.index_len), buffer, |_| Ok::<_, Error>(()))?;
        (0..self.sections.len()).try_for_each(|section| {
            self.stream(section, buffer, |chunk| {
                inspect(section, chunk);
                Ok(())
            })
        })
    }

    /// The file's current metadata, which is not authenticated.
    pub fn status(&self) -> Result<BlobStatus, Error> {
        self.source.blob.status().map_err(Error::io("read", self.path()))
    }
}

/// The sections that `index` lists, if they fill the file exactly.
fn sections(header: &Header, index: &[u8]) -> Option<Vec<Extent>> {
    let (count, lens) = index.as_chunks().0.split_first()?;
    let lens = lens.get(..usize::try_from(u64::from_le_bytes(*count)).ok()?)?;
    let mut extent = Extent::index(header.index_len);
    let mut sections = Vec::with_capacity(lens.len());
    for &len in lens {
        extent = extent.next(u64::from_le_bytes(len), header.chunk_len)?;
        sections.push(extent);
    }
    let end = extent.next(0, header.chunk_len)?;
    (end.offset == header.file_len && end.first_chunk == header.chunks).then_some(sections)
}

fn read_header_bytes(blob: &dyn Blob, path: &Path) -> Result<Vec<u8>, Error> {
    let (mut start, mut len) = (vec![0; HEADER_LEN], 0);
    while len < HEADER_LEN {
        let rest = &mut [IoSliceMut::new(&mut start[len..])];
        match blob.read_at(len as u64, rest).map_err(Error::io("read", path))? {
            0 => break,
            count => len += count,
        }
    }
    start.truncate(len);
    Ok(start)
}

/// A file whose header has been parsed, though nothing of it is authenticated.
struct SealedFile {
    blob: Box<dyn Blob>,
    path: PathBuf,
    header: Header,
    header_bytes: [u8; HEADER_LEN],
}

#[derive(Clone, Copy)]
struct ChunkPosition {
    number: u64,
    offset: u64,
}

impl SealedFile {
    fn open(blob: Box<dyn Blob>, path: &Path) -> Result<Self, Error> {
        let start = read_header_bytes(&*blob, path)?;
        let header = Header::decode(&start, path)?;
        let source = Self { blob, path: path.to_owned(), header, header_bytes: field(&start, 0) };
        source.check_len()?;
        Ok(source)
    }

    fn check_len(&self) -> Result<(), Error> {
        let expected = self.header.file_len;
        match self.blob.status().map_err(Error::io("read", &self.path))?.len {
            found if found < expected => Err(Damage::Truncated { expected, found }.at(&self.path)),
            found if found > expected => Err(Damage::Extended(found - expected).at(&self.path)),
            _ => Ok(()),
        }
    }

    /// Passes each encrypted chunk of the index to `visit`, and returns the digest of those same
    /// bytes.
    fn read_index(
        &self,
        mut visit: impl FnMut(ChunkPosition, &mut [u8], Tag) -> Result<(), Error>,
    ) -> Result<Digest, Error> {
        let mut hash = Context::new(&SHA256);
        hash.update(&self.header_bytes);
        let mut buffer = Zeroizing::new(vec![0; self.header.chunk_len]);
        self.each_chunk(
            Extent::index(self.header.index_len),
            &mut buffer,
            |position, chunk, tag| {
                hash.update(chunk);
                hash.update(&tag);
                visit(position, chunk, tag)
            },
        )?;
        Ok(Digest(field(hash.finish().as_ref(), 0)))
    }

    fn each_chunk<E: From<Error>>(
        &self,
        extent: Extent,
        buffer: &mut [u8],
        mut visit: impl FnMut(ChunkPosition, &mut [u8], Tag) -> Result<(), E>,
    ) -> Result<(), E> {
        let chunk_len = self.header.chunk_len as u64;
        for nth in 0..extent.len.div_ceil(chunk_len) {
            let chunk = &mut buffer[..chunk_len.min(extent.len - nth * chunk_len) as usize];
            let position = self.position(extent, nth);
            let tag = self.copy_in(position, chunk)?;
            visit(position, chunk, tag)?;
        }
        Ok(())
    }

    fn position(&self, extent: Extent, nth: u64) -> ChunkPosition {
        let offset = extent.offset + nth * (self.header.chunk_len + TAG_LEN) as u64;
        ChunkPosition { number: extent.first_chunk + nth, offset }
    }

    fn copy_in(&self, position: ChunkPosition, chunk: &mut [u8]) -> Result<Tag, Error> {
        let mut tag = [0; TAG_LEN];
        self.read_exact(position.offset, &mut [IoSliceMut::new(chunk), IoSliceMut::new(&mut tag)])?;
        Ok(tag)
    }

    fn read_exact(&self, mut offset: u64, mut parts: &mut [IoSliceMut]) -> Result<(), Error> {
        while !parts.is_empty() {
            match self.blob.read_at(offset, parts) {
                Ok(0) => {
                    self.check_len()?;
                    let expected = self.header.file_len;
                    return Err(Damage::Truncated { expected, found: offset }.at(&self.path));
                }
                Ok(count) => {
                    IoSliceMut::advance_slices(&mut parts, count);
                    offset += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::io("read", &self.path)(error)),
            }
        }
        Ok(())
    }

    fn authenticate(
        &self,
        cipher: &ChunkCipher,
        ChunkPosition { number, offset }: ChunkPosition,
        chunk: &mut [u8],
        tag: Tag,
    ) -> Result<(), Error> {
        let genuine = cipher.open(number, chunk, tag);
        if genuine { Ok(()) } else { Err(Damage::Chunk { number, offset }.at(&self.path)) }
    }
}
