use std::path::PathBuf;
use std::sync::Arc;

use cloister_client::Error;
use cloister_keys::ServiceId;
use cloister_keys::https::Endpoint;
use cloister_platform::epc::Bounced;
use cloister_serve::{Capacity, Launch, Server};
use cloister_vault::{Folders, Shelf};
use serde_json::json;

use crate::arguments::Budget;
use crate::console::Console;
use crate::paging::{self, Paging};
use crate::roles::{self, Hosting};

#[derive(clap::Args)]
pub struct Args {
    /// The folder with the sealed files. They are found by digest, under any name
    #[arg(long, value_name = "DIR", value_parser = folder)]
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

fn folder(text: &str) -> Result<PathBuf, &'static str> {
    if text.contains("://") {
        Err("this release takes only a local folder")
    } else {
        Ok(text.into())
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (prover, mut capacity) = (self.hosting.enclosure.enter()?, self.budget.capacity()?);
        let (epc, folders) =
            (self.paging.join(self.hosting.enclosure.is_simulated())?, Folders(vec![self.models]));
        let shelf: Arc<dyn Shelf> =
            if epc.is_some() { Arc::new(Bounced(folders)) } else { Arc::new(folders) };
        (capacity.queue, capacity.memory) = (self.queue.into(), epc.map(paging::memory));
        let (keys, service) = (self.keys, self.service.clone());
        roles::block_on(async {
            let server = Server::open(Launch { prover, keys, service, shelf, capacity }).await?;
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
