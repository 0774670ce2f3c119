use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cloister_attest::Policy;
use cloister_client::{Error, Trust};
use cloister_engine::Bytes;
use cloister_fleet::functions::{FunctionService, Launcher, Terms};
use cloister_keys::OwnerKey;
use cloister_platform::process;
use serde_json::json;

use crate::arguments::duration;
use crate::console::Console;
use crate::roles::{self, Hosting};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that keeps the functions
    #[arg(long, value_name = "DIR")]
    registry: PathBuf,
    #[command(flatten)]
    hosting: Hosting,
    /// The key of someone who may register functions, and use them
    #[arg(
        long = "publisher",
        value_name = "KEY",
        value_delimiter = ',',
        required_unless_present = "users"
    )]
    publishers: Vec<OwnerKey>,
    /// The key of someone who may start instances
    #[arg(long = "user", value_name = "KEY", value_delimiter = ',')]
    users: Vec<OwnerKey>,
    /// For all instances together
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    memory: Bytes,
    /// How long a start waits for others to give up memory
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    wait: Duration,
    /// The longest lifetime of an instance
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1day")]
    max_lifetime: Duration,
    /// The enclaves that drafted policies accept, written like a trust file [default: this very code]
    #[arg(long, value_name = "FILE")]
    enclave: Option<PathBuf>,
    /// A program that starts `cloister-enclave` with the settings file that it is given [default:
    /// each instance is a `cloister job serve`]
    #[arg(long, value_name = "PROGRAM", requires = "enclave")]
    launcher: Option<OsString>,
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        let (enclosure, chosen) =
            (&self.hosting.enclosure, self.enclave.as_deref().map(Trust::load_policy).transpose()?);
        let listen = format!("{}:0", self.hosting.listen.rsplit_once(':').unwrap_or_default().0);
        let (launcher, enclave) = match self.launcher.zip(chosen.clone()) {
            Some((program, enclave)) => {
                process::log_to(std::io::stderr(), enclosure.json_logs);
                let settings = [("listen", listen)]
                    .into_iter()
                    .chain(enclosure.collateral.clone().map(|url| ("collateral", url)));
                (Launcher { command: vec![program], settings: Some(settings.collect()) }, enclave)
            }
            None => {
                let own = Policy::only(enclosure.enter()?.measurement().clone());
                let flags = ["job", "serve", "--json", "--attached", "--listen", &listen]
                    .map(String::from)
                    .into_iter()
                    .chain(enclosure.flags());
                let command = itself.into_iter().chain(flags.map(OsString::from)).collect();
                (Launcher { command, settings: None }, chosen.unwrap_or(own))
            }
        };
        let measurements = enclave.measurements.clone();
        let Self { users, publishers, memory, wait: patience, max_lifetime, .. } = self;
        let terms = Terms { users, publishers, enclave, launcher, memory, patience, max_lifetime };
        let service = FunctionService::open(&self.registry, terms)?;
        roles::block_on(async {
            let (listener, url) = roles::listen("https", &self.hosting.listen).await?;
            let announce = || {
                console.result(&json!({"url": url, "measurements": measurements}), || {
                    format!("function service at {url}")
                })
            };
            roles::until_stopped(service.serve(listener), announce).await
        })
    }
}
