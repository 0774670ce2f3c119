use std::path::PathBuf;

use cloister_fleet::monitor::{self, Sources};
use cloister_owner::Error;
use serde_json::json;

use crate::console::Console;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The address for /metrics and /sample, in plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// Monitor the emulated EPC of this file instead of an SGX driver
    #[arg(long, value_name = "FILE")]
    node: Option<PathBuf>,
    /// Estimate paging from the page faults of processes with this name, since the mainline SGX
    /// driver does not count it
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
        runtime::log();
        let sources = Sources::new(self.proc, self.sys, self.node, self.faults_of);
        runtime::block_on(async {
            let (listener, url) = runtime::listen("http", &self.listen).await?;
            let announce =
                || console.result(&json!({"url": url}), || format!("node monitor at {url}"));
            runtime::until_stopped(monitor::serve(sources, listener), announce).await
        })
    }
}
