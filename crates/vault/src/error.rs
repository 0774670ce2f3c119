//! Why a file could not be read or written.

use std::io;
use std::path::{Path, PathBuf};

use crate::Kind;

/// A failure to read, write or authenticate a file. No message contains a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused an operation.
    #[error("cannot {action} {}: {source}", path.display())]
    Io {
        /// A verb for the message, such as "read".
        action: &'static str,
        /// The file that the operation was on.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The path names the wrong sort of thing, such as a folder where a file is needed.
    #[error("{} {problem}", path.display())]
    Unsuitable {
        /// The path as it was given.
        path: PathBuf,
        /// The rest of a sentence that starts with the path.
        problem: String,
    },
    /// The file does not start with a sealed file's header.
    #[error("{} is not a sealed file; make one with `cloister seal`", path.display())]
    NotSealed {
        /// The file that was expected to be sealed.
        path: PathBuf,
    },
    /// A later release wrote the file.
    #[error("{} uses {what} {found}, which this release cannot read; upgrade Cloister", path.display())]
    TooNew {
        /// The file that cannot be read.
        path: PathBuf,
        /// The field with the unknown value, such as "cipher".
        what: &'static str,
        /// The unknown value.
        found: u16,
    },
    /// The file is sealed, but holds something else than the caller needs.
    #[error("{} holds {found}, not {expected}", path.display())]
    WrongKind {
        /// The sealed file.
        path: PathBuf,
        /// What the caller asked for.
        expected: Kind,
        /// What the header says.
        found: Kind,
    },
    /// The file was sealed with another key.
    #[error("wrong key for {}: it was sealed with another one", path.display())]
    WrongKey {
        /// The sealed file.
        path: PathBuf,
    },
    /// The file was changed after it was sealed.
    #[error("{} failed its integrity check: {damage}; restore it from a good copy", path.display())]
    Damaged {
        /// The sealed file.
        path: PathBuf,
        /// Which check failed.
        damage: Damage,
    },
    /// Bytes that were read back from a [`Spill`](crate::Spill) failed authentication.
    #[error("what was spilled to {} came back changed; check that disk, and run again", folder.display())]
    Spilled {
        /// Where the spill file is.
        folder: PathBuf,
    },
}

/// The integrity check that a sealed file failed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    /// The header has a wrong checksum or impossible values.
    #[error("its header is damaged")]
    Header,
    /// The file is shorter than its header says.
    #[error("it is truncated to {found} of {expected} bytes")]
    Truncated {
        /// The length in the header, in bytes.
        expected: u64,
        /// The actual length.
        found: u64,
    },
    /// The file is this many bytes longer than its header says.
    #[error("it has {0} extra bytes at its end")]
    Extended(u64),
    /// A chunk's tag does not verify.
    #[error("chunk {number} (at byte {offset}) was changed, moved or taken from another file")]
    Chunk {
        /// The chunk's number in the file, from 0.
        number: u64,
        /// Where the chunk starts, in bytes.
        offset: u64,
    },
    /// The sections in the index do not add up to the lengths in the header.
    #[error("its index does not agree with its header")]
    Index,
}

impl Error {
    /// Returns a closure for `map_err` that makes an [`Error::Io`]. Allocates only on failure.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }

    /// Makes an [`Error::Unsuitable`].
    pub fn unsuitable(path: &Path, problem: impl Into<String>) -> Self {
        Self::Unsuitable { path: path.to_owned(), problem: problem.into() }
    }

    /// Whether the bytes or the key are not the ones that were sealed.
    pub fn is_integrity(&self) -> bool {
        matches!(self, Self::WrongKey { .. } | Self::Damaged { .. } | Self::Spilled { .. })
    }

    /// Whether the file does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

impl Damage {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::Damaged { path: path.to_owned(), damage: self }
    }
}
