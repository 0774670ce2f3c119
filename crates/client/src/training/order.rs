//! Writing the order for an attested run.

use std::path::{Path, PathBuf};

use cloister_train::{Order, Pinned};
use cloister_vault::{Cipher, Key, KeyFile, Kind, Reader, RunId};
use serde_json::Value;

use super::Request;
use crate::Error;
use crate::local::check_distinct;

/// The files of an attested run. The host gets all but the key.
pub struct Ordered {
    pub order: PathBuf,
    pub files: Vec<PathBuf>,
    pub key_path: PathBuf,
    pub key_is_new: bool,
}

impl Request {
    /// Writes `NAME.run`, `NAME.start.sealed` and `NAME.key`, where `stem` is the path of `NAME`.
    pub fn order(&self, stem: &Path) -> Result<Ordered, Error> {
        let parts = self.gather()?;
        let [order, start, key_path] = [Order::SUFFIX, ".start.sealed", ".key"].map(|ending| {
            let mut path = stem.as_os_str().to_owned();
            path.push(ending);
            PathBuf::from(path)
        });
        self.sources(&parts).try_for_each(|source| {
            check_distinct(&start, source).and(check_distinct(&order, source))
        })?;
        cloister_vault::check_replaceable(&start, Kind::Model)?;
        cloister_vault::check_replaceable(&order, Kind::Run)?;
        // Whatever the enclave would refuse is refused now, to the one who may read why.
        let content = Value::from(parts.job(&self.model)?.binding()?).to_string();
        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        let id = key.derive("cloister/run/v2/id", content.as_bytes());
        let run = RunId(*id.expose().first_chunk().expect("a key is longer"));

        // `NAME.key` does not open it, so it cannot pass for the trained model.
        let start_key = key.for_run(run).derive("cloister/run/v2/start", &[]);
        parts.start.seal(&start, (&start_key, Cipher::default()), drop)?;
        let mut pinned = vec![pin(&start, &start_key, Kind::Model)?];
        let mut files = vec![start];
        for (path, key) in parts.data {
            pinned.push(pin(&path, &key, Kind::Data)?);
            files.push(path);
        }
        let earlier = Order::open(&order, &key).ok();
        Order::new(parts.settings, pinned, (&key, run), earlier).save(&order, &key)?;
        Ok(Ordered { order, files, key_path, key_is_new })
    }
}

fn pin(path: &Path, key: &Key, kind: Kind) -> Result<Pinned, Error> {
    let (reader, _) = Reader::open(path, key, kind)?;
    Ok(Pinned::new(reader.digest(), &reader.file_key()))
}
