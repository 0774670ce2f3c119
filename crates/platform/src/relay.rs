//! Sealed files through the relay.
//!
//! ```text
//! enclave   offset (8)  count (8)                       a count of 0 asks for the status
//! relay     count (8)   0 (8)      that many bytes      or length (8), stamp (8)
//! ```

use std::io::{self, IoSliceMut, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cloister_net::Network;
use cloister_net::relay::{Parent, Request};
use cloister_vault::{Blob, BlobStatus, BlobStore, Error};

use crate::{Enclave, lock};

/// The most that one read may ask for.
pub const MAX_READ_BYTES: usize = 1 << 20;
/// What the relay sends in place of a count or a length when it cannot read the file.
pub const FAILED: u64 = u64::MAX;

struct RelayedFile {
    parent: Parent,
    path: PathBuf,
    stream: Mutex<Option<UnixStream>>,
}

struct RelayedFiles(Parent);

/// Opens the sealed files in `folder`. With a relay, `folder` is ignored: the relay reads the same
/// setting on the host.
pub fn sealed_files(
    enclave: &dyn Enclave,
    network: &Network,
    folder: PathBuf,
) -> Box<dyn BlobStore> {
    match network {
        Network::Direct => enclave.folder(folder),
        Network::Relayed(parent) => Box::new(RelayedFiles(parent.clone())),
    }
}

impl BlobStore for RelayedFiles {
    fn list(&self) -> Result<Vec<PathBuf>, Error> {
        Ok(self.0.call(&Request::List).map_err(Error::io("list", "the relay's files".as_ref()))?.0)
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Blob>, Error> {
        let ((), stream) =
            self.0.call(&Request::Open(path.into())).map_err(Error::io("open", path))?;
        Ok(Box::new(RelayedFile {
            parent: self.0.clone(),
            path: path.into(),
            stream: Mutex::new(Some(stream)),
        }))
    }
}

impl RelayedFile {
    /// Tries once more on a new connection, since the relay may have been restarted.
    fn exchange(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<[u64; 2]> {
        let mut kept = lock(&self.stream);
        if let Some(answer) = kept.as_mut().and_then(|stream| exchange(stream, offset, parts).ok())
        {
            return Ok(answer);
        }
        *kept = None;
        let ((), mut stream) = self.parent.call(&Request::Open(self.path.clone()))?;
        let answer = exchange(&mut stream, offset, parts)?;
        *kept = Some(stream);
        Ok(answer)
    }
}

fn exchange(
    stream: &mut UnixStream,
    offset: u64,
    parts: &mut [IoSliceMut],
) -> io::Result<[u64; 2]> {
    let wanted = parts.iter().map(|part| part.len()).sum::<usize>().min(MAX_READ_BYTES);
    stream.write_all([offset, wanted as u64].map(u64::to_le_bytes).as_flattened())?;
    let mut head = [[0; 8]; 2];
    stream.read_exact(head.as_flattened_mut())?;
    let head = head.map(u64::from_le_bytes);
    if head[0] == FAILED || (wanted > 0 && head[0] > wanted as u64) {
        return Err(io::Error::other("the relay cannot read it; see its log"));
    }
    let mut left = head[0] as usize;
    for part in parts {
        let len = left.min(part.len());
        stream.read_exact(&mut part[..len])?;
        left -= len;
    }
    Ok(head)
}

impl Blob for RelayedFile {
    fn status(&self) -> io::Result<BlobStatus> {
        self.exchange(0, &mut []).map(|[len, stamp]| BlobStatus { len, stamp })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        if parts.iter().all(|part| part.is_empty()) {
            return Ok(0);
        }
        self.exchange(offset, parts).map(|[count, _]| count as usize)
    }
}
