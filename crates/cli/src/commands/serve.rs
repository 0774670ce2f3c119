use std::path::PathBuf;
use std::sync::Arc;

use cloister_client::Error;
use cloister_keys::ServiceId;
use cloister_keys::https::Endpoint;
use cloister_serve::{Launch, Server};
use cloister_vault::Folders;
use serde_json::json;

use crate::arguments::Budget;
use crate::console::Console;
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
        let (prover, runner) = (self.hosting.enter()?, self.budget.runner()?);
        let (keys, service, shelf) =
            (self.keys, self.service.clone(), Arc::new(Folders(vec![self.models])));
        roles::block_on(async {
            let server = Server::open(Launch { prover, keys, service, shelf, runner }).await?;
            let (listener, url) = roles::listen("https", &self.hosting.listen).await?;
            let (metrics, metrics_url) = match &self.metrics {
                Some(address) => Some(roles::listen("http", address).await?).unzip(),
                None => (None, None),
            };
            let (models, metrics_url) =
                (server.model_names(), metrics_url.map(|url| url + "/metrics"));
            let json = json!({"url": url, "service": self.service, "models": models, "metrics": metrics_url});
            let also = metrics_url.map_or(String::new(), |url| format!(", with metrics at {url}"));
            let announce = || {
                console.result(&json, || format!("serving {} at {url}{also}", models.join(", ")))
            };
            roles::until_stopped(server.serve(listener, metrics), announce).await
        })
    }
}
