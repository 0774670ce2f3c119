//! Training in an enclave, with a key from the key service.

use std::path::{Path, PathBuf};

use cloister_net::{Endpoint, Network};
use cloister_protocol::{Lease, Prover, ServiceId};
use cloister_vault::{BlobStore, Error as VaultError, Key, Kind, Reader, digest_of};

use crate::results::{Results, Upload};
use crate::workers::{self, Links};
use crate::{
    Error, HostOptions, Peers, SealedInput, Timings, TrainJob, TrainOrder, Trainer, Worker,
    checkpoint,
};

const FILES: [&str; 3] = ["starting model (NAME.start.sealed)", "data set", "validation set"];
const RUN_FILE: &str = "run file (NAME.run)";

/// A run whose key the key service has released to this enclave.
pub struct AttestedRun {
    /// The digest of the sealed order.
    digest: [u8; 32],
    /// The key of the sealed order.
    key: Key,
    network: Network,
}

/// What the host may know of a finished run.
pub struct RunSummary {
    /// The total number of steps.
    pub steps: u64,
    /// This process's timings.
    pub spent: Timings,
}

/// The host's files, of which a run takes those that are pinned.
struct HostFiles<'a> {
    store: &'a dyn BlobStore,
    paths: Vec<PathBuf>,
    /// Where the trained model will be written.
    output: &'a Path,
}

impl AttestedRun {
    /// The trained model's name in the checkpoint's folder, unless the host names another file.
    pub const OUTPUT: &str = "trained.sealed";
    /// The report's name in the checkpoint's folder.
    pub const REPORT: &str = "report.sealed";
    /// The checkpoint's name in its folder.
    pub const CHECKPOINT: &str = checkpoint::FILE;

    /// Attests to the key service at `keys`, and receives the key of the order that is deployed as
    /// `service`.
    pub async fn fetch(prover: Prover, keys: Endpoint, service: ServiceId) -> Result<Self, Error> {
        let network = prover.context.network.clone();
        let (_, grant) = Lease::take(keys, service, prover.into(), None).await?;
        match (&grant.deployment.models[..], &grant.keys[..]) {
            ([order], [key]) if order.name.ends_with(TrainOrder::SUFFIX) => {
                Ok(Self::new(order.digest, key.clone(), network))
            }
            _ => Err(Error::Unfit(format!(
                "{} serves models; start a run that `cloister runs deploy` has made",
                grant.deployment.service
            ))),
        }
    }

    /// The run of the order with this `digest`, for a caller that already has that file's `key`.
    pub fn new(digest: [u8; 32], key: Key, network: Network) -> Self {
        Self { digest, key, network }
    }

    /// Finds the pinned files in `store`, and trains to the end, with `peers` if the order has
    /// several workers. Sealed reports are written to [`Self::REPORT`] along the way. If the folder
    /// does not outlast this process, `upload` gets the checkpoint and the report now and then, and
    /// the results.
    pub fn run(
        self,
        store: &dyn BlobStore,
        (host, peers): (HostOptions, Option<Peers>),
        upload: Option<Upload>,
    ) -> Result<RunSummary, Error> {
        let trainer = self.train(store, (host, peers), upload).map_err(Error::redacted)?;
        Ok(RunSummary { steps: trainer.report().steps[1], spent: trainer.spent() })
    }

    fn train(
        self,
        store: &dyn BlobStore,
        (host, peers): (HostOptions, Option<Peers>),
        upload: Option<Upload>,
    ) -> Result<Trainer, Error> {
        let Self { digest, key, network } = self;
        let files = HostFiles { store, paths: store.list()?, output: &host.output };
        let order = files.order(&digest, &key)?;
        Peers::check(peers.as_ref(), order.workers())?;
        let worker = Worker { rank: peers.as_ref().map_or(0, Peers::rank), count: order.workers() };
        let links = peers
            .filter(|_| worker.count > 1)
            .map(|peers| Links::open(&peers, worker, &order.ring_key(&key), network))
            .transpose()?;
        let (results, state_key) =
            (Results::new(order.results_key(&key), &host, upload), order.state_key(&key));
        let job = files.job(order)?;
        let mut trainer = Trainer::open_as(worker, job, state_key, host)?;
        if let Some(links) = links {
            return workers::train(trainer, links, &results);
        }
        results.take_steps(&mut trainer, None)?;
        results.save(&mut trainer)?;
        results.upload().map(|()| trainer)
    }
}

/// The host could swap any file after it was found, so each is compared again once it is open.
impl HostFiles<'_> {
    fn order(&self, digest: &[u8; 32], key: &Key) -> Result<TrainOrder, Error> {
        let SealedInput { blob, path, key } = self.find(RUN_FILE, digest, key.clone())?;
        let (reader, bytes) = Reader::of(blob, &path, &key, Kind::Run)?;
        if reader.digest().0 != *digest {
            return Err(missing(RUN_FILE, digest));
        }
        Ok(TrainOrder::decode(&bytes, &path)?)
    }

    fn job(self, TrainOrder { settings, files, .. }: TrainOrder) -> Result<TrainJob, Error> {
        let sources = files
            .iter()
            .zip(FILES)
            .map(|(file, what)| self.find(what, &file.digest, Key::from_bytes(*file.key)));
        let mut data = sources.collect::<Result<Vec<_>, _>>()?;
        let model = data.remove(0);
        let job = TrainJob::new(model, data, settings)?;
        for ((file, what), found) in files.iter().zip(FILES).zip(job.digests()) {
            if found.0 != file.digest {
                return Err(missing(what, &file.digest));
            }
        }
        Ok(job)
    }

    fn find(&self, what: &'static str, digest: &[u8; 32], key: Key) -> Result<SealedInput, Error> {
        let is_it = |path: &&PathBuf| {
            let found = self.store.open(path).and_then(|blob| digest_of(blob, path));
            found.is_ok_and(|found| found.0 == *digest)
        };
        let path = self.paths.iter().find(is_it).ok_or_else(|| missing(what, digest))?;
        let output = self.output.canonicalize();
        if path.canonicalize().is_ok_and(|path| output.is_ok_and(|output| output == path)) {
            let problem = "would be overwritten; name another output";
            return Err(VaultError::unsuitable(path, problem).into());
        }
        Ok(SealedInput { blob: self.store.open(path)?, path: path.clone(), key })
    }
}

fn missing(what: &'static str, digest: &[u8; 32]) -> Error {
    Error::Missing { what, digest: hex::encode(digest) }
}
