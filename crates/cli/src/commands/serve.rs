use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_platform::epc::Bounced;
use cloister_protocol::ServiceId;
use cloister_serve::{Capacity, Server, ServerOptions};
use cloister_vault::{BlobStore, Folders};
use serde_json::json;

use crate::arguments::Budget;
use crate::bucket::follower;
use crate::console::Console;
use crate::paging::{self, Paging};
use crate::roles::{self, Hosting};

/// How often a bucket is checked for new models.
const SYNC_PERIOD: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The folder with the sealed files, which are found by digest under any name; or
    /// s3://BUCKET/PREFIX, with the variables that `cloister keys` takes
    #[arg(long, value_name = "DIR|URL")]
    models: PathBuf,
    /// The key service, as https://host:port
    #[arg(long, value_name = "URL")]
    keys: Endpoint,
    /// The ID that `cloister deploy` printed
    #[arg(long, value_name = "ID")]
    service: ServiceId,
    #[command(flatten)]
    hosting: Hosting,
    /// An address for metrics and health, in plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    #[command(flatten)]
    budget: Budget,
    /// The most requests that wait; further ones are refused at once
    #[arg(long, value_name = "N", default_value_t = Capacity::USUAL_QUEUE as u16)]
    queue: u16,
    #[command(flatten)]
    paging: Paging,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (prover, mut capacity) = (self.hosting.enclosure.enter()?, self.budget.capacity()?);
        let (mut folder, mut bucket) = (self.models.clone(), None);
        if let Some(url) = self.models.to_str().filter(|text| text.contains("://")) {
            let copy =
                tempfile::tempdir().map_err(roles::system("make a folder for the models"))?;
            folder = copy.path().into();
            bucket = Some((follower(url, folder.clone())?, copy));
        }
        let (epc, folders) = (
            self.paging.join(self.hosting.enclosure.is_simulated(), "serve")?,
            Folders(vec![folder]),
        );
        let shelf: Arc<dyn BlobStore> =
            if epc.is_some() { Arc::new(Bounced(folders)) } else { Arc::new(folders) };
        (capacity.queue, capacity.memory) = (self.queue.into(), epc.map(paging::memory));
        let (keys, service) = (self.keys, self.service.clone());
        let (follower, _copy) = bucket.unzip();
        roles::block_on(async {
            if let Some(mut follower) = follower {
                follower.update().await?;
                tokio::spawn(follower.follow(SYNC_PERIOD));
            }
            let server = Server::open(ServerOptions { prover, keys, service, shelf, capacity })
                .await
                .map_err(crate::roles::server_error)?;
            let (listener, url) = roles::listen("https", &self.hosting.listen).await?;
            let (metrics, metrics_url) = match &self.metrics {
                Some(address) => Some(roles::listen("http", address).await?).unzip(),
                None => (None, None),
            };
            let (models, metrics_url) =
                (server.model_names(), metrics_url.map(|url| url + "/metrics"));
            let json = json!({"url": url, "grpc": listener.address, "service": self.service, "models": models, "metrics": metrics_url});
            let also = metrics_url.map_or(String::new(), |url| format!(", with metrics at {url}"));
            let stopped = roles::stopped()?;
            console.result(&json, || format!("serving {} at {url}{also}", models.join(", ")))?;
            server.serve(listener, metrics, stopped).await;
            Ok(())
        })
    }
}
