//! An attested run. Its owner deploys one sealed order, which pins the files and has their keys.
//! The host starts it, and can read neither the order nor how the run goes.

use std::path::Path;
use std::time::{Duration, Instant};

use cloister_keys::https::Endpoint;
use cloister_keys::{Lease, Prover, ServiceId};
use cloister_vault::{
    Access, AtomicFile, Error as VaultError, Key, Kind, Reader, Shelf, digest_of,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Error, Host, Job, Settings, Source, Trainer};

const VERSION: u32 = 1;
const REPORT_EVERY: Duration = Duration::from_secs(5);
const FILES: [&str; 3] = ["model", "data set", "validation set"];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub settings: Settings,
    /// The model, the training set, and perhaps a validation set.
    pub files: Vec<Pinned>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pinned {
    #[serde(with = "hex")]
    pub digest: [u8; 32],
    pub key: Zeroizing<[u8; 32]>,
}

/// What the key service has released for a run.
pub struct Attested {
    digest: [u8; 32],
    /// Of the order, the reports and the trained model.
    key: Key,
}

impl Order {
    /// A deployment calls its order by a name that ends so.
    pub const SUFFIX: &str = ".run";

    pub fn save(&self, path: &Path, key: &Key) -> Result<(), VaultError> {
        let mut bytes = Zeroizing::new(Vec::with_capacity(8192));
        bytes.extend(VERSION.to_le_bytes());
        serde_json::to_writer(&mut *bytes, self).expect("writing to memory succeeds");
        AtomicFile::save(path, Access::Usual, &cloister_vault::seal(path, key, Kind::Run, &bytes)?)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let order = serde_json::from_slice(bytes.strip_prefix(&VERSION.to_le_bytes())?).ok();
        order.filter(|order: &Self| (2..=FILES.len()).contains(&order.files.len()))
    }
}

impl Attested {
    /// What the trained model is called in the state's folder, unless the host names a file.
    pub const OUTPUT: &str = "trained.sealed";

    pub async fn fetch(prover: Prover, keys: Endpoint, service: ServiceId) -> Result<Self, Error> {
        let (_, grant) = Lease::take(keys, service, prover).await?;
        match (&grant.deployment.models[..], &grant.keys[..]) {
            ([order], [key]) if order.name.ends_with(Order::SUFFIX) => {
                Ok(Self { digest: order.digest, key: key.clone() })
            }
            _ => Err(Error::Unfit(format!(
                "{} serves models; start a run that `cloister runs deploy` has made",
                grant.deployment.service
            ))),
        }
    }

    /// Returns the steps that are done. Reports go to `report.sealed` in the state's folder.
    pub fn run(self, shelf: &dyn Shelf, host: Host) -> Result<u64, Error> {
        let path = host.state.join("report.sealed");
        let trainer = self.open(shelf, host).map_err(Error::redacted)?;
        let ([done, steps], mut last) = (trainer.report().steps, None::<Instant>);
        tracing::info!("training from step {done} of {steps}");
        // Not even a loss that has diverged ends the run, since the host would learn that.
        let outcome = trainer.run(&self.key, |_, report| {
            if last.is_none_or(|last| last.elapsed() > REPORT_EVERY) {
                report.save(&path, &self.key)?;
                last = Some(Instant::now());
            }
            Ok(())
        });
        outcome.map_err(Error::redacted)?.report.save(&path, &self.key)?;
        Ok(steps)
    }

    fn open(&self, shelf: &dyn Shelf, host: Host) -> Result<Trainer, Error> {
        let missing =
            |what, digest: &[u8; 32]| Error::Missing { what, digest: hex::encode(digest) };
        let paths = shelf.list()?;
        let find = |what, digest: &[u8; 32], key: Key| -> Result<Source, Error> {
            let is_it = |path: &&std::path::PathBuf| {
                shelf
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
            Ok(Source { blob: shelf.open(path)?, path: path.clone(), key })
        };
        // The host could swap any file after it was found, so each is compared again once it is open.
        let Source { blob, path, key } = find("order", &self.digest, self.key.clone())?;
        let (reader, bytes) = Reader::of(blob, &path, &key, Kind::Run)?;
        if reader.digest().0 != self.digest {
            return Err(missing("order", &self.digest));
        }
        let Order { settings, files } = Order::decode(&bytes).ok_or_else(|| {
            VaultError::unsuitable(&path, "is a newer kind of order; upgrade Cloister")
        })?;
        let sources = files
            .iter()
            .zip(FILES)
            .map(|(file, what)| find(what, &file.digest, Key::from_bytes(*file.key)));
        let mut data = sources.collect::<Result<Vec<_>, _>>()?;
        let model = data.remove(0);
        let state_key = data[0].state_key(Some(&self.key));
        let job = Job::new(model, data, settings)?;
        for ((file, what), found) in files.iter().zip(FILES).zip(job.digests()) {
            if found.0 != file.digest {
                return Err(missing(what, &file.digest));
            }
        }
        Trainer::open(job, state_key, host)
    }
}
