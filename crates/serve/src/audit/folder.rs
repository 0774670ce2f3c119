//! An audit log in a local folder.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use cloister_protocol::{Error, LogPiece, LogStore, blocking};
use cloister_vault::{Access, AtomicFile, Error as VaultError};

/// A disk is nearly full with less than this free, or a twentieth of its size if that is less.
const RESERVE_BYTES: u64 = 1 << 30;

/// A folder in which each segment is a file.
pub struct LogFolder(Arc<Folder>);

struct Folder {
    path: PathBuf,
    /// The first piece of the file that is being appended to, without its bytes.
    current: Mutex<Option<LogPiece>>,
    is_nearly_full: AtomicBool,
}

impl LogFolder {
    /// Creates the folder if need be, and checks that it takes files.
    pub fn open(path: &Path) -> Result<Self, Error> {
        fs::create_dir_all(path).map_err(VaultError::io("create", path))?;
        drop(AtomicFile::create(&path.join("probe"), Access::Usual)?);
        let whole = path.canonicalize().map_err(VaultError::io("open", path))?;
        for parent in whole.ancestors().skip(1).map_while(|parent| File::open(parent).ok()) {
            let _ = parent.sync_all();
        }
        let (current, is_nearly_full) = Default::default();
        Ok(Self(Arc::new(Folder { path: whole, current, is_nearly_full })))
    }
}

impl Folder {
    /// If someone has moved the file away, the segment goes on in a piece of its own, as in a bucket.
    fn append(&self, piece: &LogPiece) -> Result<(), VaultError> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let open = |first: &LogPiece| {
            let file =
                File::options().write(true).open(self.path.join(first.object_name())).ok()?;
            let offset = piece.offset.checked_sub(first.offset)?;
            (first.stem == piece.stem && file.metadata().ok()?.len() >= offset)
                .then_some((file, offset))
        };
        if let Some((file, offset)) = current.as_ref().and_then(open) {
            let written = file.write_all_at(&piece.bytes, offset).and_then(|()| file.sync_data());
            written.map_err(VaultError::io("write to", &self.path))?;
        } else {
            // A kill must not leave a file without its header, which an audit would report.
            AtomicFile::save(&self.path.join(piece.object_name()), Access::Usual, &piece.bytes)?;
            *current = Some(LogPiece { bytes: Default::default(), ..piece.clone() });
        }
        if let Ok(disk) = rustix::fs::statvfs(&self.path) {
            let [free, all] =
                [disk.f_bavail, disk.f_blocks].map(|it| it.saturating_mul(disk.f_frsize));
            self.is_nearly_full.store(free < RESERVE_BYTES.min(all / 20), Ordering::Relaxed);
        }
        Ok(())
    }
}

impl LogStore for LogFolder {
    fn append(
        &self,
        piece: LogPiece,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>> {
        let folder = self.0.clone();
        Box::pin(blocking(move || Ok(folder.append(&piece)?)))
    }

    fn is_nearly_full(&self) -> bool {
        self.0.is_nearly_full.load(Ordering::Relaxed)
    }
}
