//! A folder that follows the sealed files in a bucket. They are encrypted, and a server
//! authenticates what it reads, so this needs no trust.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cloister_keys::storage::Bucket;
use cloister_net::Network;
use cloister_platform::S3Settings;
use cloister_protocol::Error;
use cloister_vault::{Access, AtomicFile, Error as VaultError};
use futures_util::TryStreamExt;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

use crate::failure_log::FailureLog;

/// The size of one download. It is held in memory, outside a server's budget.
const PIECE_BYTES: u64 = 1 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_OBJECTS: usize = 100_000;

/// Keeps a folder in step with the sealed files under a bucket's prefix.
pub struct BucketSync {
    bucket: Bucket,
    folder: PathBuf,
    /// The files that came from the bucket, with their ETags. No others are ever removed.
    held: HashMap<PathBuf, Option<String>>,
}

impl BucketSync {
    /// `url` is `s3://BUCKET/PREFIX`. Nothing is fetched yet.
    pub fn new(url: &str, settings: S3Settings, folder: PathBuf) -> Result<Self, Error> {
        let location = url
            .strip_prefix("s3://")
            .ok_or_else(|| Error::Invalid(format!("{url} is not like s3://bucket/prefix")))?;
        let bucket = Bucket::new(location, settings, &Network::Direct, TIME_LIMIT)?;
        Ok(Self { bucket, folder, held: HashMap::new() })
    }

    /// Fetches new and changed files, and removes those that have left the bucket. Returns the
    /// number of sealed files in the bucket.
    pub async fn update(&mut self) -> Result<usize, Error> {
        std::fs::create_dir_all(&self.folder).map_err(VaultError::io("create", &self.folder))?;
        let (mut listed, mut failure) = (self.list().await?, None);
        for (path, object) in &listed {
            let is_same = self.held.get(path).is_none_or(|tag| *tag == object.e_tag);
            let fetched = if is_same && is_copy(path, object) {
                Ok(())
            } else {
                self.fetch(path, object).await
            };
            match fetched {
                Ok(()) => drop(self.held.insert(path.clone(), object.e_tag.clone())),
                // One failed download must not hold up the others.
                Err(error) => failure = Some(error),
            }
        }
        let count = listed.len();
        self.held.retain(|path, _| {
            listed.remove(path).is_some() || (std::fs::remove_file(path).is_err() && path.exists())
        });
        failure.map_or(Ok(count), Err)
    }

    /// Updates the folder at each interval, until the future is dropped.
    pub async fn follow(mut self, every: Duration) -> Infallible {
        let mut failures = FailureLog::default();
        loop {
            tokio::time::sleep(every).await;
            failures.note(self.update().await.err());
        }
    }

    async fn list(&self) -> Result<HashMap<PathBuf, ObjectMeta>, Error> {
        let (Bucket { store, prefix, .. }, mut found) = (&self.bucket, HashMap::new());
        let (mut objects, mut count) = (store.list(Some(prefix)), 0);
        while let Some(object) = objects.try_next().await.map_err(|e| self.bucket.failure(e))? {
            count += 1;
            if count > MAX_OBJECTS {
                return Err(Error::Invalid(format!(
                    "the prefix has over {MAX_OBJECTS} objects; give the models one of their own"
                )));
            }
            // The library has refused names with `..` or an empty part.
            let parts = object.location.prefix_match(prefix).into_iter().flatten();
            let path = parts.fold(self.folder.clone(), |path, part| path.join(part.as_ref()));
            if object.location.extension() == Some("sealed") && path != self.folder {
                found.insert(path, object);
            }
        }
        Ok(found)
    }

    async fn fetch(&self, path: &Path, object: &ObjectMeta) -> Result<(), Error> {
        let folder = path.parent().expect("it is below the folder");
        std::fs::create_dir_all(folder).map_err(VaultError::io("create", folder))?;
        let mut file = AtomicFile::create(path, Access::Usual)?;
        for start in (0..object.size).step_by(PIECE_BYTES as usize) {
            let options = GetOptions {
                range: Some((start..object.size.min(start + PIECE_BYTES)).into()),
                if_match: object.e_tag.clone(),
                ..GetOptions::default()
            };
            let get = async {
                self.bucket.store.get_opts(&object.location, options).await?.bytes().await
            };
            let piece = get.await.map_err(|error| {
                Error::Network(format!("cannot fetch {}: {error}", object.location))
            })?;
            file.write_all(&piece).map_err(VaultError::io("write", path))?;
        }
        file.commit()?;
        let dated = std::fs::File::open(path)
            .and_then(|file| file.set_modified(object.last_modified.into()));
        dated.map_err(VaultError::io("write", path))?;
        tracing::info!("fetched {}", object.location);
        Ok(())
    }
}

/// Compares by size and modification time, so that a restart does not fetch everything again.
fn is_copy(path: &Path, object: &ObjectMeta) -> bool {
    path.metadata().is_ok_and(|file| {
        file.len() == object.size
            && file.modified().ok() == Some(SystemTime::from(object.last_modified))
    })
}
