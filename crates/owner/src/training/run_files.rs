//! Prepares the files of an attested run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use cloister_train::{PinnedFile, TrainOrder, without_length};
use cloister_vault::file::Output;
use cloister_vault::{Cipher, Error as VaultError, Key, KeyFile, Kind, Reader, RunId};
use serde_json::Value;
use tempfile::TempDir;

use super::TrainRequest;
use crate::Error;
use crate::local::check_distinct;

/// The files of an attested run. The host gets all but the key.
pub struct RunFiles {
    /// The run file and the starting model wait here, so that a failed deployment does not replace
    /// the files of the run that is still deployed.
    staging: TempDir,
    /// The final paths of the run file, the starting model and the data sets, in that order.
    pub files: Vec<PathBuf>,
    /// The key file, which the owner keeps.
    pub key_path: PathBuf,
    /// Whether the key file was just created.
    pub key_is_new: bool,
    /// The schedule that this run lacks to go on from the checkpoint of the run that it replaces.
    pub schedule_to_continue: Option<String>,
}

impl RunFiles {
    /// The run file's temporary path, until [`RunFiles::commit`].
    pub fn staged_run_file(&self) -> PathBuf {
        staged(&self.staging, &self.files[0])
    }

    /// Moves the run file and the starting model to their final paths.
    pub fn commit(&self) -> Result<(), Error> {
        for path in &self.files[..2] {
            fs::rename(staged(&self.staging, path), path).map_err(VaultError::io("write", path))?;
        }
        let folder = self.staging.path().with_file_name("");
        let synced = File::open(&folder).and_then(|folder| folder.sync_all());
        Ok(synced.map_err(VaultError::io("sync", &folder))?)
    }
}

impl TrainRequest {
    /// Writes `NAME.key`, and prepares `NAME.run` and `NAME.start.sealed`, where `stem` is the path of `NAME`.
    /// That many `workers` will share each batch.
    pub fn prepare_run(&self, stem: &Path, workers: usize) -> Result<RunFiles, Error> {
        let parts = self.gather()?;
        parts.check_preprocessing()?;
        TrainOrder::check_workers(workers, &parts.settings)?;
        let [order, start, key_path] =
            [TrainOrder::SUFFIX, ".start.sealed", ".key"].map(|ending| {
                let mut path = stem.as_os_str().to_owned();
                path.push(ending);
                PathBuf::from(path)
            });
        self.sources(&parts).try_for_each(|source| {
            check_distinct(&start, source).and(check_distinct(&order, source))
        })?;
        Output::Sealed(Kind::Model).check(&start)?;
        Output::Sealed(Kind::Run).check(&order)?;
        // Refuse now whatever the enclave would refuse: it could not tell the host why.
        let job = parts.job(self.model_path())?;
        if self.options.new_head && !order.exists() {
            job.check_new_head()?;
        }
        let binding = job.binding()?;
        drop(job);
        let [content, lasting] =
            [binding.clone(), without_length(binding)].map(|it| Value::from(it).to_string());
        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        let id = key.derive("cloister/run/v2/id", content.as_bytes());
        let run = RunId(*id.expose().first_chunk().expect("a key is longer"));

        let folder =
            std::path::absolute(stem).map_err(VaultError::io("find", stem))?.with_file_name("");
        let staging = TempDir::with_prefix_in(".cloister-", &folder);
        let staging = staging.map_err(VaultError::io("write to", &folder))?;
        // Sealing keeps a file that is unchanged, so the host's copies stay good.
        let [new_order, new_start] = [&order, &start].map(|path| {
            let new = staged(&staging, path);
            let _ = fs::hard_link(path, &new);
            new
        });

        // `NAME.key` does not open it, so it cannot pass for the trained model.
        let start_key = key.for_run(run).derive("cloister/run/v2/start", &[]);
        parts.start.seal(&new_start, (&start_key, Cipher::default()), drop)?;
        let mut pinned = vec![pin(&new_start, &start_key, Kind::Model)?];
        let earlier = TrainOrder::open(&order, &key).ok();
        let mut files = vec![order, start];
        for (path, key) in parts.data {
            pinned.push(pin(&path, &key, Kind::Data)?);
            files.push(path);
        }
        let schedule_to_continue =
            earlier.as_ref().and_then(|earlier| earlier.schedule_to_continue(&parts.settings));
        let state = key.derive("cloister/run/v2/state", lasting.as_bytes());
        TrainOrder::new(parts.settings, pinned, (&key, run, state), earlier)
            .with_workers(workers)?
            .save(&new_order, &key)?;
        Ok(RunFiles { staging, files, key_path, key_is_new, schedule_to_continue })
    }
}

fn staged(staging: &TempDir, path: &Path) -> PathBuf {
    staging.path().join(path.file_name().unwrap_or_default())
}

fn pin(path: &Path, key: &Key, kind: Kind) -> Result<PinnedFile, Error> {
    let (reader, _) = Reader::open(path, key, kind)?;
    Ok(PinnedFile::new(reader.digest(), &reader.file_key()))
}
