//! Where a server stores its audit log.

use std::pin::Pin;

use bytes::Bytes;

use crate::Error;

/// The next bytes of one of a log's files.
#[derive(Clone)]
pub struct LogPiece {
    /// The file's name, without [`Self::EXTENSION`].
    pub stem: String,
    /// Where in the file they belong.
    pub offset: u64,
    /// The header, or whole records.
    pub bytes: Bytes,
}

/// A folder or a bucket.
pub trait LogStore: Send + Sync {
    /// Returns once `piece` would survive a crash. After a failure, the same piece is given again.
    fn append(
        &self,
        piece: LogPiece,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>>;

    /// Whether the remaining space should be kept for callers whom the owner has invited.
    fn is_nearly_full(&self) -> bool {
        false
    }
}

impl LogPiece {
    /// The extension of a log's files and objects.
    pub const EXTENSION: &str = "log";

    /// The name of the whole file.
    pub fn file_name(&self) -> String {
        format!("{}.{}", self.stem, Self::EXTENSION)
    }

    /// The name of this piece in a bucket, where nothing can be appended.
    pub fn object_name(&self) -> String {
        match self.offset {
            0 => self.file_name(),
            offset => format!("{}_{offset:010}.{}", self.stem, Self::EXTENSION),
        }
    }

    /// The stem and the offset in the name of a file or an object.
    pub fn parse_name(name: &str) -> Option<(&str, u64)> {
        let name = name.strip_suffix(Self::EXTENSION)?.strip_suffix('.')?;
        let (stem, offset) = name.split_once('_').unwrap_or((name, "0"));
        let (server, segment) = stem.split_once('-')?;
        let is_stem = hex::decode(server).is_ok_and(|id| id.len() == 12);
        Some((stem, offset.parse().ok()?)).filter(|_| is_stem && segment.parse::<u64>().is_ok())
    }
}
