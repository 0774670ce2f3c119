//! The host's storage, where replicas meet. It is trusted with nothing: what is put there is
//! sealed, and a store that breaks its word can only stop or fork the service.

mod folder;
mod s3;

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use cloister_net::{Network, jittered};
use cloister_platform::S3Settings;
use cloister_protocol::Error;
pub use s3::Bucket;
use tokio::time::{Instant, sleep};

/// How long a failing or contended store is tried, for one request.
const PATIENCE: Duration = Duration::from_secs(10);

/// Changes with each write. No two of our writes have the same bytes, so it never comes back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tag(pub String);

pub enum Fetched {
    Missing,
    /// It still has the tag that was given.
    Unchanged,
    Found(Vec<u8>, Tag),
}

#[derive(Clone)]
pub enum Condition {
    Always,
    Absent,
    Still(Tag),
}

/// [`Error::Network`] may pass, and after it a write may or may not have happened.
#[async_trait]
pub trait Storage: Send + Sync {
    /// What to call an object in a message.
    fn place(&self, name: &str) -> String;

    async fn get(&self, name: &str, known: Option<&Tag>) -> Result<Fetched, Error>;

    /// Durable when it returns. `None` if the condition does not hold, which may be because of an
    /// earlier attempt at this very write.
    async fn put(
        &self,
        name: &str,
        bytes: &[u8],
        condition: Condition,
    ) -> Result<Option<Tag>, Error>;

    async fn delete(&self, name: &str) -> Result<(), Error>;

    async fn list(&self) -> Result<Vec<String>, Error>;
}

/// Opens a folder or `s3://bucket/prefix`. `s3` is called only for the latter.
pub async fn open(
    location: &Path,
    network: &Network,
    s3: impl FnOnce() -> Result<S3Settings, Error>,
) -> Result<Box<dyn Storage>, Error> {
    match location.to_str().and_then(|text| text.split_once("://")) {
        Some(("s3", rest)) => Ok(Box::new(s3::Bucket::open(rest, s3()?, network).await?)),
        None if location.to_string_lossy().to_lowercase().starts_with("s3:") => {
            Err(Error::Invalid(format!("{} is not like s3://bucket/prefix", location.display())))
        }
        None if matches!(network, Network::Direct) => folder(location),
        None => Err(Error::Invalid(
            "this enclave has no disk; its store must be s3://bucket/prefix".into(),
        )),
        Some(_) => Err(Error::Invalid(format!(
            "{} is neither a folder nor s3://bucket/prefix",
            location.display()
        ))),
    }
}

pub fn folder(path: &Path) -> Result<Box<dyn Storage>, Error> {
    Ok(Box::new(folder::Folder::open(path)?))
}

/// Pauses that grow, until the patience is used up.
pub(crate) struct Backoff {
    pause: Duration,
    deadline: Instant,
}

impl Backoff {
    pub fn new() -> Self {
        Self::lasting(PATIENCE)
    }

    pub fn lasting(patience: Duration) -> Self {
        Self { pause: Duration::from_millis(4), deadline: Instant::now() + patience }
    }

    /// Gives `error` back if it is time to give up.
    pub async fn after(&mut self, error: Error) -> Result<(), Error> {
        if Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(jittered(self.pause)).await;
        self.pause = Duration::from_millis(250).min(2 * self.pause);
        Ok(())
    }

    /// Repeats `attempt` while it fails in a way that may pass.
    pub async fn retry<T, F>(&mut self, mut attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            match attempt().await {
                Err(error @ Error::Network(_)) => self.after(error).await?,
                done => return done,
            }
        }
    }
}

impl dyn Storage + '_ {
    pub(crate) async fn read(&self, name: &str) -> Result<Option<(Vec<u8>, Tag)>, Error> {
        Ok(match Backoff::new().retry(|| self.get(name, None)).await? {
            Fetched::Found(bytes, tag) => Some((bytes, tag)),
            Fetched::Missing | Fetched::Unchanged => None,
        })
    }

    pub(crate) async fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        Backoff::new().retry(|| self.put(name, bytes, Condition::Always)).await.map(drop)
    }

    /// What stays behind is harmless, so a failure is only logged.
    pub(crate) async fn discard(&self, name: &str) {
        if let Err(error) = Backoff::lasting(PATIENCE / 10).retry(|| self.delete(name)).await {
            tracing::warn!("{} is no longer needed, and stays: {error}", self.place(name));
        }
    }
}
