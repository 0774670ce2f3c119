//! Training in an enclave on an untrusted host.
//!
//! The owner deploys one sealed *order*, which has the settings and each file's digest and key. The
//! host starts the run, but can read neither the order nor the run's reports.

use std::path::Path;
use std::time::{Duration, Instant};

use cloister_vault::{
    BlobStore, Digest, Error as VaultError, FileKey, Key, Kind, Reader, RunId, Writer, digest_of,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

use crate::source::{STATE_LABEL, SealedInput};
use crate::{Error, HostOptions, Report, Settings, TrainJob, Trainer, checkpoint};

const VERSION: u32 = 2;
const REPORT_EVERY: Duration = Duration::from_secs(5);
/// The least time between two uploads of the checkpoint. Training waits for each, so it also gets
/// this many times as long as the last one took.
const UPLOAD_EVERY: Duration = Duration::from_secs(5);
const UPLOAD_SHARE: u32 = 9;
const FILES: [&str; 3] = ["starting model (NAME.start.sealed)", "data set", "validation set"];
const RUN_FILE: &str = "run file (NAME.run)";

/// Copies a file of the checkpoint's folder to lasting storage.
type Upload<'a> = &'a dyn Fn(&Path) -> Result<(), Error>;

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
}

/// A sealed file that an order identifies by its digest, with its key.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedFile {
    /// The sealed file's digest.
    #[serde(with = "hex")]
    pub digest: [u8; 32],
    key: Zeroizing<[u8; 32]>,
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

/// A run whose key the key service has released to this enclave.
pub struct AttestedRun {
    /// The digest of the sealed order.
    pub(crate) digest: [u8; 32],
    /// The key of the sealed order.
    pub(crate) key: Key,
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
        Self { settings, files, run: Some(RunKeys { id: run.0, results, state }) }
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
        bytes.extend(VERSION.to_le_bytes());
        serde_json::to_writer(&mut *bytes, self).expect("writing to memory succeeds");
        Writer::create(path, key, Kind::Run, &bytes, &[])?.finish()
    }

    fn decode(bytes: &[u8], path: &Path) -> Result<Self, VaultError> {
        let read = || {
            let (version, json) = bytes.split_first_chunk()?;
            let order: Self = serde_json::from_slice(json).ok()?;
            let expected = if order.run.is_some() { VERSION } else { 1 };
            (*version == expected.to_le_bytes() && (2..=FILES.len()).contains(&order.files.len()))
                .then_some(order)
        };
        read().ok_or_else(|| {
            VaultError::unsuitable(path, "is a newer kind of order; upgrade Cloister")
        })
    }

    /// The key of the reports and the trained model. `key` is the one that opened the order.
    fn results_key(&self, key: &Key) -> Key {
        let own = |run: &RunKeys| Key::of_run(*run.results, RunId(run.id));
        self.run.as_ref().map_or_else(|| key.clone(), own)
    }

    fn state_key(&self, key: &Key) -> Key {
        match &self.run {
            Some(run) => Key::from_bytes(*run.state),
            None => Key::from_bytes(*self.files[1].key).derive(STATE_LABEL, key.expose()),
        }
    }
}

impl AttestedRun {
    /// The trained model's name in the checkpoint's folder, unless the host names another file.
    pub const OUTPUT: &str = "trained.sealed";
    /// The report's name in the checkpoint's folder.
    pub const REPORT: &str = "report.sealed";

    /// The checkpoint's name in its folder.
    pub const CHECKPOINT: &str = checkpoint::FILE;

    /// Finds the pinned files in `store`, trains to the end, and returns the total number of steps.
    /// Sealed reports are written to [`Self::REPORT`] along the way. If the folder does not outlast
    /// this process, `upload` gets the checkpoint and the report now and then, and the results.
    pub fn run(
        self,
        store: &dyn BlobStore,
        host: HostOptions,
        upload: Option<Upload>,
    ) -> Result<u64, Error> {
        let (path, output) = (host.state.join(Self::REPORT), host.output.clone());
        let checkpoint_path = host.state.join(Self::CHECKPOINT);
        let (trainer, key) = self.open(store, host).map_err(Error::redacted)?;
        let ([done, steps], mut last) = (trainer.report().steps, None::<Instant>);
        tracing::info!("training from step {done} of {steps}");
        // The run continues even if the loss diverges, since stopping would reveal that to the
        // host.
        let report = |_: &_, report: &Report| {
            if last.is_none_or(|last| last.elapsed() > REPORT_EVERY) {
                report.save(&path, &key)?;
                last = Some(Instant::now());
            }
            Ok(())
        };
        let mut due = Instant::now() + UPLOAD_EVERY;
        let outcome = trainer.run_with(&key, report, |checkpoint| {
            if let Some(upload) = upload.filter(|_| Instant::now() >= due) {
                let started = Instant::now();
                checkpoint.wait()?;
                upload(&checkpoint_path).and_then(|()| upload(&path))?;
                due = Instant::now() + UPLOAD_EVERY.max(UPLOAD_SHARE * started.elapsed());
            }
            Ok(())
        });
        outcome.map_err(Error::redacted)?.report.save(&path, &key)?;
        // The report is last, so that one that says "done" has its model beside it.
        for path in [checkpoint_path, output, path].iter().filter(|path| path.exists()) {
            upload.map_or(Ok(()), |upload| upload(path))?;
        }
        Ok(steps)
    }

    /// Finds and checks the pinned files. Also returns the key for the run's results.
    fn open(&self, store: &dyn BlobStore, host: HostOptions) -> Result<(Trainer, Key), Error> {
        let missing =
            |what, digest: &[u8; 32]| Error::Missing { what, digest: hex::encode(digest) };
        let paths = store.list()?;
        let find = |what, digest: &[u8; 32], key: Key| -> Result<SealedInput, Error> {
            let is_it = |path: &&std::path::PathBuf| {
                store
                    .open(path)
                    .and_then(|blob| digest_of(blob, path))
                    .is_ok_and(|found| found.0 == *digest)
            };
            let path = paths.iter().find(is_it).ok_or_else(|| missing(what, digest))?;
            if path
                .canonicalize()
                .is_ok_and(|path| host.output.canonicalize().is_ok_and(|output| output == path))
            {
                return Err(VaultError::unsuitable(
                    path,
                    "would be overwritten; name another output",
                )
                .into());
            }
            Ok(SealedInput { blob: store.open(path)?, path: path.clone(), key })
        };
        // The host could swap any file after it was found, so each is compared again once it is open.
        let SealedInput { blob, path, key } = find(RUN_FILE, &self.digest, self.key.clone())?;
        let (reader, bytes) = Reader::of(blob, &path, &key, Kind::Run)?;
        if reader.digest().0 != self.digest {
            return Err(missing(RUN_FILE, &self.digest));
        }
        let order = TrainOrder::decode(&bytes, &path)?;
        let (results_key, state_key) = (order.results_key(&key), order.state_key(&key));
        let TrainOrder { settings, files, .. } = order;
        let sources = files
            .iter()
            .zip(FILES)
            .map(|(file, what)| find(what, &file.digest, Key::from_bytes(*file.key)));
        let mut data = sources.collect::<Result<Vec<_>, _>>()?;
        let model = data.remove(0);
        let job = TrainJob::new(model, data, settings)?;
        for ((file, what), found) in files.iter().zip(FILES).zip(job.digests()) {
            if found.0 != file.digest {
                return Err(missing(what, &file.digest));
            }
        }
        Ok((Trainer::open(job, state_key, host)?, results_key))
    }
}
