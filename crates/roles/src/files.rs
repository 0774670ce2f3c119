//! Where a server or a training run finds its sealed files.

use std::path::PathBuf;

use cloister_platform::Settings;
use cloister_protocol::Prover;
use cloister_vault::BlobStore;

use crate::Failure;

/// Opens a folder, the relay's files, or a copy of a bucket that is kept up to date.
#[cfg_attr(not(feature = "buckets"), allow(unused_variables))]
pub(crate) async fn sealed_files(
    place: PathBuf,
    settings: &Settings,
    prover: &Prover,
) -> Result<Box<dyn BlobStore>, Failure> {
    let network = &prover.context.network;
    #[cfg(feature = "buckets")]
    if let Some(location) = cloister_bucket::Location::of(&place)? {
        use cloister_bucket::{Access, BucketSync};
        let folder = settings.scratch().join("files");
        let mut sync = BucketSync::new(location, Access::of(settings, network), folder.clone())?;
        sync.update_patiently().await?;
        tokio::spawn(sync.follow(BucketSync::PERIOD));
        return Ok(Box::new(cloister_vault::FolderStore(vec![folder])));
    }
    if place.to_string_lossy().contains("://") {
        return Err("this build reads no bucket; have `cloister fleet sync` fill a folder".into());
    }
    if let cloister_platform::Origin::Cloud(_) = settings.origin {
        return Err(
            "this VM has no disk; `models` must be a bucket, such as s3://bucket/prefix".into()
        );
    }
    Ok(cloister_platform::relay::sealed_files(&*prover.enclave, network, place))
}
