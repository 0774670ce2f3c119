use std::path::PathBuf;

use cloister_client::Error;
use cloister_keys::ServiceId;
use cloister_keys::https::Endpoint;
use cloister_serve::{Server, sealed_files};
use serde_json::json;

use crate::arguments::Budget;
use crate::console::Console;
use crate::roles::{self, Hosting};

#[derive(clap::Args)]
pub struct Args {
    /// The folder with the sealed files. They are found by digest, under any name
    #[arg(long, value_name = "DIR", value_parser = super::keys::folder)]
    models: PathBuf,
    /// The key service, as https://host:port
    #[arg(long, value_name = "URL")]
    keys: Endpoint,
    /// The ID that `cloister deploy` printed
    #[arg(long, value_name = "ID")]
    service: ServiceId,
    #[command(flatten)]
    hosting: Hosting,
    #[command(flatten)]
    budget: Budget,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let enclave = self.hosting.enter()?;
        let (runner, files) = (self.budget.runner()?, sealed_files(&self.models)?);
        roles::block_on(async {
            let grant = cloister_keys::join(&self.keys, &self.service, &*enclave).await?;
            let models: Vec<String> =
                grant.deployment.models.iter().map(|m| m.name.clone()).collect();
            let server = Server::open(grant, &files, runner)?;
            let (listener, url) = roles::listen(&self.hosting.listen).await?;
            let json = json!({"url": url, "service": self.service, "models": models});
            let announce =
                || console.result(&json, || format!("serving {} at {url}", models.join(", ")));
            roles::until_stopped(server.serve(listener), announce).await
        })
    }
}
