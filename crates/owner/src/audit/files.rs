//! Finds the segments in a folder. One that was copied from a bucket is in many pieces.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use cloister_protocol::LogPiece;
use cloister_vault::{Error, open_regular};

/// Twice the size at which a server begins a new segment.
const MAX_SEGMENT_BYTES: u64 = 64 << 20;

pub(super) struct SegmentFile {
    pub stem: String,
    /// By their offsets.
    pieces: BTreeMap<u64, PathBuf>,
}

/// Each server's segments are in their order.
pub(super) fn list(folder: &Path) -> Result<Vec<SegmentFile>, Error> {
    let mut found = BTreeMap::<String, BTreeMap<_, _>>::new();
    for entry in fs::read_dir(folder).map_err(Error::io("read", folder))? {
        let entry = entry.map_err(Error::io("read", folder))?;
        if let Some((stem, offset)) = entry.file_name().to_str().and_then(LogPiece::parse_name) {
            found.entry(stem.into()).or_default().insert(offset, entry.path());
        }
    }
    Ok(found.into_iter().map(|(stem, pieces)| SegmentFile { stem, pieces }).collect())
}

impl SegmentFile {
    pub fn name(&self) -> String {
        format!("{}.{}", self.stem, LogPiece::EXTENSION)
    }

    /// Joins the pieces. No server writes past the limit, so the rest would not verify anyway.
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for path in self.pieces.values() {
            let mut piece = open_regular(path)?.take(MAX_SEGMENT_BYTES - bytes.len() as u64);
            piece.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
        }
        Ok(bytes)
    }
}
