//! A sealed model that is open for running.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use cloister_graph::{DType, Data, Layout};
use cloister_kernels::WeightRange;
use cloister_vault::{Blob, BlobStatus, Digest, Key, Kind, Reader, open_regular};
use zeroize::Zeroizing;

use crate::{Error, Planner};

/// An open sealed model. Its weights stay in the file until a run decrypts them.
pub struct Model {
    pub(crate) reader: Reader,
    outline: Planner,
    /// The range of each section's weights. It matters only for those of 8 bits.
    pub(crate) ranges: Vec<WeightRange>,
    /// The file's status when all of it was last authenticated.
    verified: Mutex<Option<BlobStatus>>,
    decrypted: AtomicU64,
}

impl Model {
    /// Opens the file and authenticates all of it, one chunk at a time.
    pub fn open(path: &Path, key: &Key) -> Result<Self, Error> {
        Self::of(Box::new(open_regular(path)?), path, key)
    }

    /// Like [`open`](Self::open), for any storage. Errors call the model `path`.
    pub fn of(blob: Box<dyn Blob>, path: &Path, key: &Key) -> Result<Self, Error> {
        let (reader, description) = Reader::of(blob, path, key, Kind::Model)?;
        let sections: Vec<u64> = reader.section_lens().collect();
        let description = cloister_graph::Model::decode(&description, &sections)?;
        let outline = Planner::with_chunks(description, reader.chunk_len())?;
        let verified = Mutex::new(Some(reader.status()?));
        let ranges = verify_and_find_ranges(&reader, outline.description())?;
        Ok(Self { reader, outline, ranges, verified, decrypted: AtomicU64::new(0) })
    }

    /// What planning needs to know about it.
    pub fn outline(&self) -> &Planner {
        &self.outline
    }

    /// Its graph, inputs and outputs.
    pub fn description(&self) -> &cloister_graph::Model {
        self.outline.description()
    }

    /// The digest that identifies the sealed file.
    pub fn digest(&self) -> Digest {
        self.reader.digest()
    }

    /// Returns the bytes of weights decrypted since the last call, and resets the count.
    pub fn take_decrypted(&self) -> u64 {
        self.decrypted.swap(0, Ordering::Relaxed)
    }

    /// The whole of an attached file, if the model has one of that name.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let Some((section, file)) = self.description().attachment(name) else { return Ok(None) };
        let mut bytes = vec![0; file.len as usize];
        self.read_attachment(section, 0, &mut bytes)?;
        Ok(Some(bytes))
    }

    /// Decrypts whole chunks of an attached file, as [`Reader::read`] does.
    pub fn read_attachment(&self, section: usize, start: u64, out: &mut [u8]) -> Result<(), Error> {
        Ok(self.reader.read(section, start, out)?)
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

    /// Authenticates the file again if its status has changed.
    ///
    /// No result depends on this: every chunk is authenticated whenever it is read. But resident
    /// weights are not read again, so damage to them would go unnoticed until the next start.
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

/// Authenticates the whole file, and looks at all of each section of signed 8-bit panels on the way,
/// whatever it finds.
fn verify_and_find_ranges(
    reader: &Reader,
    description: &cloister_graph::Model,
) -> Result<Vec<WeightRange>, Error> {
    let mut ranges = vec![None; reader.section_lens().len()];
    for constant in description.constants.iter().filter(|it| it.dtype == DType::Int8) {
        if let Data::Section { index, layout: Layout::Panels(_) } = constant.data {
            ranges[index] = Some(WeightRange::SevenBits);
        }
    }
    reader.verify_with(&mut Zeroizing::new(vec![0; reader.chunk_len()]), |section, chunk| {
        if let Some(range) = &mut ranges[section] {
            *range = WeightRange::of_signed(chunk).max(*range);
        }
    })?;
    Ok(ranges.into_iter().map(|range| range.unwrap_or(WeightRange::EightBits)).collect())
}
