use std::io;
use std::path::{Path, PathBuf};

use crate::Kind;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    /// The path names something that cannot serve the purpose.
    #[error("{} {problem}", path.display())]
    Unsuitable { path: PathBuf, problem: String },
    #[error("{} is not a sealed file; make one with `cloister seal`", path.display())]
    NotSealed { path: PathBuf },
    #[error("{} uses {what} {found}, which this release cannot read; upgrade Cloister", path.display())]
    TooNew { path: PathBuf, what: &'static str, found: u16 },
    #[error("{} holds {found}, not {expected}", path.display())]
    WrongKind { path: PathBuf, expected: Kind, found: Kind },
    #[error("wrong key for {}: it was sealed with another one", path.display())]
    WrongKey { path: PathBuf },
    #[error("{} failed its integrity check: {damage}; restore it from a good copy", path.display())]
    Damaged { path: PathBuf, damage: Damage },
    #[error("what was spilled to {} came back changed; check that disk, and run again", folder.display())]
    Spilled { folder: PathBuf },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("its header is damaged")]
    Header,
    #[error("it is truncated to {found} of {expected} bytes")]
    Truncated { expected: u64, found: u64 },
    #[error("it has {0} extra bytes at its end")]
    Extended(u64),
    #[error("chunk {number} (at byte {offset}) was changed, moved or taken from another file")]
    Chunk { number: u64, offset: u64 },
    #[error("its index does not agree with its header")]
    Index,
}

impl Error {
    /// For `map_err`. Allocates only on failure.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }

    pub fn unsuitable(path: &Path, problem: impl Into<String>) -> Self {
        Self::Unsuitable { path: path.to_owned(), problem: problem.into() }
    }

    /// Whether the bytes or the key are not the ones that were sealed.
    pub fn is_integrity(&self) -> bool {
        matches!(self, Self::WrongKey { .. } | Self::Damaged { .. } | Self::Spilled { .. })
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

impl Damage {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::Damaged { path: path.to_owned(), damage: self }
    }
}
