//! Sealed files in S3, Google Cloud Storage and Azure Blob Storage.
//!
//! A bucket is the host's, like a disk: all that goes there is encrypted, and all that comes back is
//! authenticated by its reader.

#![warn(missing_docs)]

mod audit;
mod clients;
mod credentials;
mod sync;
mod transfer;
mod transport;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloister_platform::storage::StorageSettings;
use cloister_protocol::{Error, blocking};
pub use credentials::{Access, variables_in};
use object_store::path::Path;
use object_store::{Error as StoreError, ObjectStore};
pub use sync::BucketSync;
use tokio::sync::Mutex;

/// How long credentials are used before their source is read again.
const REREAD: Duration = Duration::from_secs(2);

/// A kind of object storage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// S3, or a compatible server.
    S3,
    /// Google Cloud Storage.
    Gcs,
    /// Azure Blob Storage.
    Azure,
}

/// A bucket and a path in it, written like `s3://bucket/prefix`.
#[derive(Clone)]
pub struct Location {
    /// The kind of storage.
    pub service: Service,
    /// The bucket's name, or on Azure the container's.
    pub name: String,
    /// The path that all names are below.
    pub prefix: Path,
}

/// The objects at one [`Location`].
pub struct Bucket {
    /// Where they are.
    pub location: Location,
    access: Access,
    time_limit: Duration,
    client: Mutex<Client>,
}

/// A client, and the settings that it was made from.
struct Client {
    store: Arc<dyn ObjectStore>,
    settings: StorageSettings,
    read: Instant,
}

impl Service {
    const ALL: [Self; 3] = [Self::S3, Self::Gcs, Self::Azure];

    fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Gcs => "gs",
            Self::Azure => "az",
        }
    }
}

impl Location {
    /// Parses a bucket's URL. It gives `None` for a folder, and refuses what only looks like a URL.
    pub fn of(place: impl AsRef<std::path::Path>) -> Result<Option<Self>, Error> {
        let text = place.as_ref().to_string_lossy();
        let starts = |it: &Service| text.to_lowercase().starts_with(&format!("{}:", it.scheme()));
        let service = Service::ALL.into_iter().find(starts);
        if service.is_none() && !text.contains("://") {
            return Ok(None);
        }
        let read = || {
            let rest = text.strip_prefix(service?.scheme())?.strip_prefix("://")?;
            let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            let prefix = Path::parse(prefix).ok().filter(|_| is_plain && !name.is_empty())?;
            Some(Self { service: service?, name: name.into(), prefix })
        };
        read().map(Some).ok_or_else(|| Self::malformed(&text))
    }

    /// The error for `text` that should be a bucket's URL.
    pub fn malformed(text: &str) -> Error {
        Error::Invalid(format!(
            "{text} is not like s3://bucket/prefix, gs://bucket/prefix or az://container/prefix"
        ))
    }

    /// The path of the object `name`.
    pub fn path(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }
}

impl Bucket {
    /// Makes a client, without sending anything. `time_limit` applies to each request.
    pub fn new(location: Location, access: Access, time_limit: Duration) -> Result<Self, Error> {
        let settings = (access.read)(location.service)?;
        let store = clients::build(&location, &settings, &access, time_limit)?;
        let client = Mutex::new(Client { store, settings, read: Instant::now() });
        Ok(Self { location, access, time_limit, client })
    }

    /// A client with the newest credentials. Take it anew for each request.
    pub async fn store(&self) -> Arc<dyn ObjectStore> {
        let mut client = self.client.lock().await;
        if client.read.elapsed() > REREAD {
            client.read = Instant::now();
            let (read, service) = (self.access.read.clone(), self.location.service);
            // A file that is being replaced may be missing or incomplete. The old client stays then.
            if let Ok(settings) = blocking(move || read(service)).await
                && settings != client.settings
                && let Ok(store) =
                    clients::build(&self.location, &settings, &self.access, self.time_limit)
            {
                tracing::info!("using new credentials for {}", self.location);
                (client.store, client.settings) = (store, settings);
            }
        }
        client.store.clone()
    }

    /// Turns an error of the client into one that says what to do.
    pub fn failure(&self, error: StoreError) -> Error {
        let place = &self.location;
        match error {
            StoreError::PermissionDenied { .. } | StoreError::Unauthenticated { .. } => {
                Error::Invalid(format!(
                    "{place} refuses the credentials; they must be right, and allow get, put, delete and list"
                ))
            }
            StoreError::NotFound { .. } => {
                Error::Invalid(format!("there is no bucket {}; create it", place.name))
            }
            other => {
                // The message has the request's URL, whose query may be a shared access signature.
                let message = other.to_string();
                let words = message.split(' ').filter_map(|word| word.split('?').next());
                let cause = Vec::from_iter(words).join(" ");
                Error::Network(format!("{place} failed; check the endpoint: {cause}"))
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let slash = if self.prefix.as_ref().is_empty() { "" } else { "/" };
        write!(f, "{}://{}{slash}{}", self.service.scheme(), self.name, self.prefix)
    }
}
