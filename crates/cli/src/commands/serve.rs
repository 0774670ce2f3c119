use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_bucket::{Bucket, BucketSync, Location};
use cloister_client::ErrorKind;
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_platform::epc::BounceBuffered;
use cloister_protocol::{LogStore, ServiceId};
use cloister_serve::{Capacity, LogFolder, Server, ServerOptions};
use cloister_vault::{BlobStore, FolderStore};
use serde_json::json;

use crate::arguments::BudgetArgs;
use crate::bucket::{access, follower};
use crate::console::Console;
use crate::hosting::ServerArgs;
use crate::paging::{self, EpcArgs};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The folder with the sealed files, which are found by digest under any name. Or
    /// a bucket's URL, with the same environment variables as for `cloister keys`
    #[arg(long, value_name = "DIR|URL")]
    models: PathBuf,
    /// The key service, as https://host:port
    #[arg(long, value_name = "URL")]
    keys: Endpoint,
    /// The ID that `cloister deploy` printed
    #[arg(long, value_name = "ID")]
    service: ServiceId,
    #[command(flatten)]
    hosting: ServerArgs,
    /// The folder or the bucket's URL for the audit log, if the owner has deployed with --audit
    #[arg(long, value_name = "DIR|URL")]
    audit: Option<PathBuf>,
    /// An address for metrics and health, in plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    #[command(flatten)]
    budget: BudgetArgs,
    /// The most requests that may wait. Further ones are refused at once
    #[arg(long, value_name = "N", default_value_t = Capacity::DEFAULT_QUEUE as u16)]
    queue: u16,
    #[command(flatten)]
    paging: EpcArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (prover, mut capacity) = (self.hosting.enclosure.enter()?, self.budget.capacity()?);
        let (mut folder, mut bucket) = (self.models.clone(), None);
        if let Some(url) = self.models.to_str().filter(|text| text.contains("://")) {
            let copy =
                tempfile::tempdir().map_err(runtime::system("make a folder for the models"))?;
            folder = copy.path().into();
            bucket = Some((follower(url, folder.clone())?, copy));
        }
        let (epc, folders) = (
            self.paging.join(self.hosting.enclosure.is_simulated(), "serve")?,
            FolderStore(vec![folder]),
        );
        let store: Arc<dyn BlobStore> =
            if epc.is_some() { Arc::new(BounceBuffered(folders)) } else { Arc::new(folders) };
        (capacity.queue, capacity.memory) = (self.queue.into(), epc.map(paging::memory));
        let (keys, service) = (self.keys, self.service.clone());
        let (follower, _copy) = bucket.unzip();
        runtime::block_on(async {
            if let Some(mut follower) = follower {
                follower.update().await?;
                tokio::spawn(follower.follow(BucketSync::PERIOD));
            }
            let mut audit = None;
            if let Some(place) = &self.audit {
                audit = Some(audit_log(place).await?);
            }
            let options = ServerOptions { prover, keys, service, store, audit, capacity };
            let server = open(options).await?;
            let (listener, url) = runtime::listen("https", &self.hosting.listen).await?;
            let (metrics, metrics_url) = match &self.metrics {
                Some(address) => Some(runtime::listen("http", address).await?).unzip(),
                None => (None, None),
            };
            let (models, metrics_url) =
                (server.model_names(), metrics_url.map(|url| url + "/metrics"));
            let json = json!({"url": url, "grpc": listener.address, "service": self.service, "models": models, "metrics": metrics_url});
            let also = metrics_url.map_or(String::new(), |url| format!(", with metrics at {url}"));
            let stopped = runtime::stopped()?;
            console.result(&json, || format!("serving {} at {url}{also}", models.join(", ")))?;
            server.serve(listener, metrics, stopped).await;
            Ok(())
        })
    }
}

async fn audit_log(place: &Path) -> Result<Arc<dyn LogStore>, Error> {
    Ok(match Location::of(place)? {
        Some(location) => Arc::new(Bucket::for_audit_log(location, access()).await?),
        None => Arc::new(LogFolder::open(place)?),
    })
}

/// Opens a model server, and gives a failure the kind that decides the exit code.
pub(super) async fn open(options: ServerOptions) -> Result<Server, Error> {
    use cloister_serve::Error as ServeError;
    Server::open(options).await.map_err(|error| match error {
        ServeError::Keys(error) => error.into(),
        ServeError::Vault(error) => error.into(),
        ServeError::Memory(error) => error.into(),
        ServeError::Missing(_) | ServeError::NoAuditLog | ServeError::Unrunnable(_) => {
            Error::input(error)
        }
        ServeError::NotDeployed { .. } => Error::new(ErrorKind::Integrity, error),
        ServeError::Budget { .. } => Error::new(ErrorKind::Budget, error),
        ServeError::Thread(_) => Error::new(ErrorKind::System, error),
    })
}
