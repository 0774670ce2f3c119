use std::path::PathBuf;

use cloister_client::Error;
use cloister_keys::KeyService;
use serde_json::json;

use crate::console::Console;
use crate::roles::{self, Hosting};

#[derive(clap::Args)]
pub struct Args {
    /// The folder for its encrypted state
    #[arg(long, value_name = "DIR", value_parser = folder)]
    store: PathBuf,
    #[command(flatten)]
    hosting: Hosting,
}

/// A URL would otherwise become a local folder called `s3:`.
pub(super) fn folder(text: &str) -> Result<PathBuf, &'static str> {
    if text.contains("://") {
        Err("this release takes only a local folder")
    } else {
        Ok(text.into())
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let enclave = self.hosting.enter()?;
        let measurement = enclave.measurement();
        roles::block_on(async {
            let (listener, url) = roles::listen(&self.hosting.listen).await?;
            let service = KeyService::open(enclave, &self.store)?;
            let json = json!({"url": url, "measurement": measurement});
            let announce = || console.result(&json, || format!("key service at {url}"));
            roles::until_stopped(service.serve(listener), announce).await
        })
    }
}
