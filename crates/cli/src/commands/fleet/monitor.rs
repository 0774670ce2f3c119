use std::path::PathBuf;

use cloister_fleet::monitor::{self, Sources};
use cloister_owner::Error;
use serde_json::json;

use crate::console::Console;
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    /// The address for /metrics and /sample, in plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// Watch the emulated EPC of this file, and no driver
    #[arg(long, value_name = "FILE")]
    node: Option<PathBuf>,
    /// The mainline driver counts no paging. Take the page faults of processes of this name for it
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "node")]
    faults_of: Vec<String>,
    /// Where the node's /proc is
    #[arg(long, value_name = "DIR", default_value = "/proc")]
    proc: PathBuf,
    /// Where the node's /sys is
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    sys: PathBuf,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        roles::log();
        let sources = Sources::new(self.proc, self.sys, self.node, self.faults_of);
        roles::block_on(async {
            let (listener, url) = roles::listen("http", &self.listen).await?;
            let announce =
                || console.result(&json!({"url": url}), || format!("node monitor at {url}"));
            roles::until_stopped(monitor::serve(sources, listener), announce).await
        })
    }
}
