//! A sealed model that is open for running.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use cloister_vault::{Blob, Digest, Key, Kind, Reader, Status, open_regular};
use zeroize::Zeroizing;

use crate::{Error, Outline};

pub struct Model {
    pub(crate) reader: Reader,
    outline: Outline,
    /// The file's state when all of it was last found whole.
    verified: Mutex<Option<Status>>,
    decrypted: AtomicU64,
}

impl Model {
    /// Authenticates the whole file, in the memory of one chunk.
    pub fn open(path: &Path, key: &Key) -> Result<Self, Error> {
        Self::of(Box::new(open_regular(path)?), path, key)
    }

    /// The same for a file that is not on this machine. `path` is what errors call it.
    pub fn of(blob: Box<dyn Blob>, path: &Path, key: &Key) -> Result<Self, Error> {
        let (reader, description) = Reader::of(blob, path, key, Kind::Model)?;
        let sections: Vec<u64> = reader.section_lens().collect();
        let description = cloister_graph::Model::decode(&description, &sections)?;
        let outline = Outline::with_chunks(description, reader.chunk_len())?;
        let model =
            Self { reader, outline, verified: Mutex::new(None), decrypted: AtomicU64::new(0) };
        model.check_unchanged()?;
        Ok(model)
    }

    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    pub fn description(&self) -> &cloister_graph::Model {
        self.outline.description()
    }

    pub fn digest(&self) -> Digest {
        self.reader.digest()
    }

    /// The bytes of weights that runs have decrypted since this was last asked.
    pub fn take_decrypted(&self) -> u64 {
        self.decrypted.swap(0, Ordering::Relaxed)
    }

    pub(crate) fn read(
        &self,
        section: usize,
        start: usize,
        out: &mut [u8],
    ) -> Result<(), cloister_vault::Error> {
        self.decrypted.fetch_add(out.len() as u64, Ordering::Relaxed);
        self.reader.read(section, start as u64, out)
    }

    /// Authenticates the file again if it looks changed.
    ///
    /// No answer depends on this: every chunk is authenticated whenever it is read. But damage
    /// to a resident weight would otherwise go unnoticed until the next start.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        let now = Some(self.reader.status()?);
        let mut verified = self.verified.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if *verified != now {
            self.reader.verify(&mut Zeroizing::new(vec![0; self.reader.chunk_len()]))?;
            *verified = now;
        }
        Ok(())
    }
}
