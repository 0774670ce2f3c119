//! The sealed container that holds a run's state: in a checkpoint's mirror, or as a file of a job.

use std::io::Write;
use std::path::Path;

use cloister_vault::{Blob, Error as VaultError, FileSpec, Key, Kind, Reader, Writer};
use serde_json::{Map, Value};

use crate::{ARITHMETIC, Error, binding};

const VERSION: u32 = 1;

/// What a run's state must look like.
pub(crate) struct StateLayout {
    /// The settings and digests to which it is bound.
    run: Map<String, Value>,
    description: Vec<u8>,
    /// The length of each section.
    pub sections: Vec<u64>,
}

impl StateLayout {
    pub fn new(run: Map<String, Value>, sections: Vec<u64>) -> Self {
        let versions = [VERSION, ARITHMETIC].map(u32::to_le_bytes);
        let description =
            [versions.as_flattened(), Value::from(run.clone()).to_string().as_bytes()].concat();
        Self { run, description, sections }
    }

    /// Opens a state, and checks that it belongs to this run or to a shorter one that this
    /// continues. Also returns whether it is a shorter one's.
    pub fn open(
        &mut self,
        blob: Box<dyn Blob>,
        path: &Path,
        key: &Key,
    ) -> Result<(Reader, bool), Error> {
        let damaged = |cause: &str| Error::Damaged { path: path.into(), cause: cause.into() };
        let other_run = |difference| Error::OtherRun {
            folder: path.parent().unwrap_or(path).into(),
            difference,
        };
        let (reader, description) = match Reader::of(blob, path, key, Kind::TrainingState) {
            Err(VaultError::WrongKey { .. }) => {
                return Err(other_run("other data, or another key".into()));
            }
            Err(VaultError::NotSealed { .. }) => {
                return Err(damaged("it holds no sealed checkpoint"));
            }
            opened => opened?,
        };
        let Some(text) = description.strip_prefix(&self.description[..8]) else {
            let problem = "is from a newer release; upgrade Cloister";
            return Err(VaultError::unsuitable(path, problem).into());
        };
        let stored: Map<String, Value> =
            serde_json::from_slice(text).map_err(|_| damaged("its description cannot be read"))?;
        let is_shorter = binding::compare(&stored, &self.run).map_err(other_run)?;
        // The first section is the report, whose size depends on the number of steps.
        let skipped = usize::from(is_shorter);
        if !reader.section_lens().skip(skipped).eq(self.sections.iter().copied().skip(skipped)) {
            return Err(damaged("its sections do not fit the model"));
        }
        if !is_shorter {
            self.description = description.to_vec();
        }
        Ok((reader, is_shorter))
    }

    pub fn file_len(&self) -> Option<u64> {
        FileSpec::from(Kind::TrainingState).file_len(&self.description, &self.sections)
    }

    pub fn writer<Sink: Write>(
        &self,
        sink: Sink,
        path: &Path,
        key: &Key,
    ) -> Result<Writer<Sink>, VaultError> {
        Writer::start(
            sink,
            path,
            key,
            Kind::TrainingState.into(),
            &self.description,
            &self.sections,
        )
    }
}
