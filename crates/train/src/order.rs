//! What an owner orders an enclave on an untrusted host to train.
//!
//! The owner deploys one sealed *order*, which has the settings and each file's digest and key. The
//! host starts the run, but can read neither the order nor the run's reports.

use std::path::Path;

use cloister_vault::{Digest, Error as VaultError, FileKey, Key, Kind, Reader, RunId, Writer};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

use crate::source::STATE_LABEL;
use crate::{Error, Settings};

/// The model, the training set and the validation set.
const MAX_FILES: usize = 3;
const MAX_WORKERS: usize = 256;

/// Everything that an enclave needs for a run: the settings, and which files to use with which
/// keys.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainOrder {
    /// The run's hyperparameters.
    pub settings: Settings,
    /// The model, the training set, and optionally a validation set.
    pub files: Vec<PinnedFile>,
    /// `None` in version 1, whose results are sealed under the order's own key.
    run: Option<RunKeys>,
    /// The number of workers, if there are several. Only then is the order of version 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    workers: Option<usize>,
}

/// A sealed file that an order identifies by its digest, with its key.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedFile {
    /// The sealed file's digest.
    #[serde(with = "hex")]
    pub digest: [u8; 32],
    pub(crate) key: Zeroizing<[u8; 32]>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RunKeys {
    #[serde(with = "hex")]
    id: [u8; 12],
    /// The key of the reports and the trained model.
    results: Zeroizing<[u8; 32]>,
    /// The key of the checkpoint.
    state: Zeroizing<[u8; 32]>,
}

impl PinnedFile {
    /// Pins a file. `key` opens that file and no other.
    pub fn new(Digest(digest): Digest, key: &FileKey) -> Self {
        Self { digest, key: (*key.as_key().expose()).into() }
    }
}

impl TrainOrder {
    /// The suffix of an order's name in a deployment, which tells it from a model.
    pub const SUFFIX: &str = ".run";

    /// Creates an order whose keys are derived from the owner's `key`, which is not itself
    /// included. `state` is the key of the checkpoint, unless this repeats the `earlier`
    /// order or makes it longer: that order's checkpoint then still resumes.
    pub fn new(
        settings: Settings,
        files: Vec<PinnedFile>,
        (key, run, state): (&Key, RunId, Key),
        earlier: Option<Self>,
    ) -> Self {
        let data = |files: &[PinnedFile]| Vec::from_iter(files[1..].iter().map(|file| file.digest));
        let is_same = |earlier: &Self, own: &Settings| {
            json!(own) == json!(settings) && data(&earlier.files) == data(&files)
        };
        let is_repeated = |earlier: &Self| match earlier.settings.lengthened(&settings) {
            Some(longer) => is_same(earlier, &longer),
            None => {
                earlier.run().map_or_else(|| is_same(earlier, &earlier.settings), |id| id == run)
            }
        };
        let results = key.for_run(run);
        let state = earlier.filter(is_repeated).map_or(state, |earlier| earlier.state_key(key));
        let [results, state] = [results, state].map(|key| Zeroizing::new(*key.expose()));
        Self { settings, files, run: Some(RunKeys { id: run.0, results, state }), workers: None }
    }

    /// Has `count` workers share each batch. That changes neither the run's ID nor its keys.
    pub fn with_workers(self, count: usize) -> Result<Self, Error> {
        Self::check_workers(count, &self.settings)?;
        Ok(Self { workers: Some(count).filter(|&count| count > 1), ..self })
    }

    /// Checks that `count` workers can share a run with these `settings`.
    pub fn check_workers(count: usize, settings: &Settings) -> Result<(), Error> {
        let batch = settings.batch;
        if !(1..=MAX_WORKERS).contains(&count) {
            return Err(Error::Unfit(format!("--workers must be from 1 to {MAX_WORKERS}")));
        } else if count > batch.max(1) {
            return Err(Error::Unfit(format!(
                "{count} workers cannot share a batch of {batch}; raise --batch, or lower --workers"
            )));
        }
        Ok(())
    }

    /// The number of workers that share each batch.
    pub fn workers(&self) -> usize {
        self.workers.unwrap_or(1)
    }

    /// If `settings` would make this order's run longer with another schedule, that schedule.
    pub fn schedule_to_continue(&self, settings: &Settings) -> Option<String> {
        let longer = self.settings.lengthened(settings)?;
        let mended = Settings { schedule: longer.schedule.clone(), ..settings.clone() };
        let is_near = longer.schedule != settings.schedule && json!(longer) == json!(mended);
        is_near.then_some(longer.schedule)
    }

    /// Opens a sealed order with the owner's `key`.
    pub fn open(path: &Path, key: &Key) -> Result<Self, VaultError> {
        Self::decode(&Reader::open(path, key, Kind::Run)?.1, path)
    }

    /// The run's ID, which its reports and its trained model carry. Orders of version 1 have none.
    pub fn run(&self) -> Option<RunId> {
        self.run.as_ref().map(|run| RunId(run.id))
    }

    /// Seals the order under the owner's `key`.
    pub fn save(&self, path: &Path, key: &Key) -> Result<(), VaultError> {
        let mut bytes = Zeroizing::new(Vec::with_capacity(8192));
        bytes.extend(self.version().to_le_bytes());
        serde_json::to_writer(&mut *bytes, self).expect("writing to memory succeeds");
        Writer::create(path, key, Kind::Run, &bytes, &[])?.finish()
    }

    /// The oldest version that can hold this order, so that older enclaves run all that they can.
    fn version(&self) -> u32 {
        match (&self.run, self.workers) {
            (None, _) => 1,
            (_, None) => 2,
            _ => 3,
        }
    }

    pub(crate) fn decode(bytes: &[u8], path: &Path) -> Result<Self, VaultError> {
        let read = || {
            let (version, json) = bytes.split_first_chunk()?;
            let order: Self = serde_json::from_slice(json).ok()?;
            let is_shareable =
                |count| order.run.is_some() && Self::check_workers(count, &order.settings).is_ok();
            let is_valid = *version == order.version().to_le_bytes()
                && (2..=MAX_FILES).contains(&order.files.len())
                && order.workers.is_none_or(is_shareable);
            is_valid.then_some(order)
        };
        read().ok_or_else(|| {
            VaultError::unsuitable(path, "is a newer kind of order; upgrade Cloister")
        })
    }

    /// The key of the reports and the trained model. `key` is the one that opened the order.
    pub(crate) fn results_key(&self, key: &Key) -> Key {
        let own = |run: &RunKeys| Key::of_run(*run.results, RunId(run.id));
        self.run.as_ref().map_or_else(|| key.clone(), own)
    }

    /// The secret by which workers know each other. It depends on `key`, which opens this order
    /// and no other, not even another order of the same run.
    pub(crate) fn ring_key(&self, key: &Key) -> Key {
        self.results_key(key).derive("cloister/run/v3/ring", key.expose())
    }

    pub(crate) fn state_key(&self, key: &Key) -> Key {
        match &self.run {
            Some(run) => Key::from_bytes(*run.state),
            None => Key::from_bytes(*self.files[1].key).derive(STATE_LABEL, key.expose()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TrainOptions;

    #[test]
    fn only_several_workers_need_version_3_and_they_change_no_key() {
        let key = Key::generate();
        let order = |workers, earlier, state| {
            let options: TrainOptions = serde_json::from_str("{}").unwrap();
            let files = [1, 2].map(|it| PinnedFile { digest: [it; 32], key: [it; 32].into() });
            let keys = (&key, RunId([3; 12]), Key::from_bytes([state; 32]));
            let order =
                TrainOrder::new(options.resolve(None, 100).unwrap(), files.into(), keys, earlier);
            order.with_workers(workers).unwrap()
        };
        let decode = |version: u32, order: &TrainOrder| {
            let bytes = [&version.to_le_bytes(), json!(order).to_string().as_bytes()].concat();
            TrainOrder::decode(&bytes, "it.run".as_ref()).ok().map(|order| order.workers())
        };
        let one = order(1, None, 4);
        assert!(json!(one).get("workers").is_none());
        assert_eq!([2, 3].map(|version| decode(version, &one)), [Some(1), None]);
        let three = order(3, Some(one), 5);
        assert_eq!([2, 3].map(|version| decode(version, &three)), [None, Some(3)]);
        assert_eq!(three.state_key(&key).expose(), &[4; 32]);
    }
}
