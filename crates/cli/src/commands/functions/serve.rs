use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use cloister_attest::{ImageRole, Policy};
use cloister_client::Trust;
use cloister_fleet::functions::{
    FunctionService, FunctionServiceOptions, JobLauncher, LaunchMethod, Launcher,
};
use cloister_graph::Bytes;
use cloister_owner::Error;
use cloister_platform::process;
use cloister_protocol::OwnerKey;
use serde_json::json;

use crate::arguments::duration;
use crate::console::Console;
use crate::hosting::ServerArgs;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The folder in which the functions are stored
    #[arg(long, value_name = "DIR")]
    registry: PathBuf,
    #[command(flatten)]
    hosting: ServerArgs,
    /// The public key of someone who may register functions and start instances
    #[arg(
        long = "publisher",
        value_name = "KEY",
        value_delimiter = ',',
        required_unless_present = "users"
    )]
    publishers: Vec<OwnerKey>,
    /// The public key of someone who may start instances
    #[arg(long = "user", value_name = "KEY", value_delimiter = ',')]
    users: Vec<OwnerKey>,
    /// The memory budget of all instances together
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    memory: Bytes,
    /// How long a new instance waits for others to free memory
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    wait: Duration,
    /// The longest lifetime of an instance
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1day")]
    max_lifetime: Duration,
    /// The enclaves that the instances' policies accept, written like a trust file [default: this
    /// program's own measurement]
    #[arg(long, value_name = "FILE")]
    enclave: Option<PathBuf>,
    /// A program that starts `cloister-enclave` with the settings file that it is given [default:
    /// each instance is a `cloister job serve`]
    #[arg(long, value_name = "PROGRAM", requires = "enclave")]
    launcher: Option<OsString>,
    /// Start each instance as a Kubernetes Job, from this template in JSON
    #[arg(long, value_name = "FILE", requires = "enclave", conflicts_with = "launcher")]
    job_template: Option<PathBuf>,
    /// Forward connections to those Jobs from these ports, one for each instance [default: parties
    /// connect to the pod directly]
    #[arg(long, value_name = "FIRST-LAST", requires = "job_template", value_parser = ports)]
    ports: Option<RangeInclusive<u16>>,
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let read = || {
        let (first, last) = text.split_once('-')?;
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|ports| !ports.is_empty())
    };
    read().ok_or("write a range such as 9500-9519")
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        let load = |path| Trust::load_policy(path, Some(ImageRole::Job));
        let chosen = self.enclave.as_deref().map(load).transpose()?;
        let enclave = match chosen {
            Some(chosen) if self.launcher.is_some() || self.job_template.is_some() => {
                process::log_to(std::io::stderr(), self.hosting.enclosure.json_logs);
                chosen
            }
            _ => {
                let own = Policy::only(self.hosting.enclosure.enter()?.measurement().clone());
                chosen.unwrap_or(own)
            }
        };
        runtime::block_on(async {
            let (launcher, measurements) =
                (self.launcher(itself).await?, enclave.measurements.clone());
            let Self { users, publishers, memory, wait: max_wait, max_lifetime, .. } = self;
            let options = FunctionServiceOptions {
                users,
                publishers,
                enclave,
                launcher,
                memory,
                max_wait,
                max_lifetime,
            };
            let service = FunctionService::open(&self.registry, options)?;
            let (listener, url) = runtime::listen("https", &self.hosting.listen).await?;
            let announce = || {
                console.result(&json!({"url": url, "measurements": measurements}), || {
                    format!("function service at {url}")
                })
            };
            runtime::until_stopped(service.serve(listener), announce).await
        })
    }

    async fn launcher(&self, itself: Vec<OsString>) -> Result<Launcher, Error> {
        let (enclosure, host) =
            (&self.hosting.enclosure, self.hosting.listen.rsplit_once(':').unwrap_or_default().0);
        let settings = |listen: String| {
            let collateral = enclosure.collateral.clone().map(|url| ("collateral", url));
            Some([("listen", listen)].into_iter().chain(collateral).collect())
        };
        let listen = format!("{host}:0");
        let (method, settings) = if let Some(template) = &self.job_template {
            let jobs =
                JobLauncher::open(template, self.ports.clone().map(|ports| (host.into(), ports)))
                    .await?;
            let settings = settings(format!("{host}:{}", jobs.port()));
            (LaunchMethod::Kubernetes(Box::new(jobs)), settings)
        } else if let Some(program) = &self.launcher {
            (LaunchMethod::Command(vec![program.clone()]), settings(listen))
        } else {
            let flags =
                ["job", "serve", "--json", "--attached", "--listen", &listen].map(String::from);
            let flags = flags.into_iter().chain(enclosure.flags()).map(OsString::from);
            (LaunchMethod::Command(itself.into_iter().chain(flags).collect()), None)
        };
        Ok(Launcher { method, settings })
    }
}
