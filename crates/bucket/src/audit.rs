//! An audit log in a bucket. Each write is an object of its own, and none is ever changed.

use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use cloister_protocol::{Error, LogPiece, LogStore};
use cloister_vault::Error as VaultError;
use futures_util::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt};

use crate::transfer::{is_temporary, retry};
use crate::{Access, Bucket, Location};

/// Answers wait for a write, so one that hangs is soon repeated.
const WRITE_LIMIT: Duration = Duration::from_secs(4);
const PARALLEL_DOWNLOADS: usize = 32;

impl Bucket {
    /// Opens the bucket for a server's audit log, and checks that it takes objects.
    pub async fn for_audit_log(location: Location, access: Access) -> Result<Self, Error> {
        let bucket = Self::new(location, access, WRITE_LIMIT)?;
        bucket.check_writable().await.map(|()| bucket)
    }

    /// Copies all pieces of audit logs into `folder`.
    pub async fn download_logs(&self, folder: &Path) -> Result<(), Error> {
        let copy = async |object: ObjectMeta| {
            let name = object.location.filename().unwrap_or_default();
            if LogPiece::parse_name(name).is_none() || self.location.path(name) != object.location {
                return Ok(());
            }
            let get = async || {
                let whole = async { self.store().await.get(&object.location).await?.bytes().await };
                whole.await.map_err(|error| self.failure(error))
            };
            let (bytes, path) = (retry(is_temporary, get).await?, folder.join(name));
            Ok(std::fs::write(&path, bytes).map_err(VaultError::io("write", &path))?)
        };
        let objects = self.store().await.list(Some(&self.location.prefix));
        objects
            .map_err(|error| self.failure(error))
            .try_for_each_concurrent(PARALLEL_DOWNLOADS, copy)
            .await
    }
}

impl LogStore for Bucket {
    fn append(
        &self,
        piece: LogPiece,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>> {
        Box::pin(async move {
            let path = self.location.path(&piece.object_name());
            let written = self.store().await.put(&path, piece.bytes.into()).await;
            written.map(drop).map_err(|error| self.failure(error))
        })
    }
}
