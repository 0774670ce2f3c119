//! `cloister functions`.

mod serve;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cloister_client::jobs;
use cloister_client::jobs::functions::{Functions, StartOptions};
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_protocol::job::function::api::{FunctionInfo, InstanceInfo};
use cloister_protocol::job::policy::JobPath;
use serde_json::json;

use crate::arguments::{IdentityArgs, duration, path_and_file};
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Run the function service
    Serve(serve::Args),
    /// Register a function with its programs, or replace one of your own
    Register {
        #[command(flatten)]
        service: FunctionServiceArgs,
        /// The function's file
        #[arg(value_name = "FUNCTION.toml")]
        function: PathBuf,
        /// A pinned file's path in the job, and the local file to upload for it [default: the file
        /// of the same name beside the function]
        #[arg(value_name = "PATH=FILE", value_parser = path_and_file)]
        files: Vec<(JobPath, PathBuf)>,
    },
    /// List the functions, and your instances
    List(FunctionServiceArgs),
    /// Explain who can learn what under a function
    Show {
        #[command(flatten)]
        service: FunctionServiceArgs,
        /// The function's name or ID
        function: String,
    },
    /// Start an instance, check its policy, and attest it
    Start(Start),
    /// Stop an instance that you have started
    Stop {
        #[command(flatten)]
        service: FunctionServiceArgs,
        /// The instance's ID, from `functions start` or `functions list`
        id: String,
    },
    /// Remove your function from the registry. Its instances keep running
    Remove {
        #[command(flatten)]
        service: FunctionServiceArgs,
        /// The function's name or ID
        function: String,
    },
}

#[derive(clap::Args)]
pub struct FunctionServiceArgs {
    /// The function service, as https://host:port
    url: Endpoint,
    #[command(flatten)]
    identity: IdentityArgs,
}

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    service: FunctionServiceArgs,
    /// The function's file, or its NAME@DIGEST
    function: String,
    /// The party for one of the function's roles: a public key, or `me`
    #[arg(long = "party", value_name = "ROLE=KEY", value_parser = role)]
    parties: Vec<(String, String)>,
    /// A lifetime for the instance that is shorter than the function's
    #[arg(long, value_name = "TIME", value_parser = duration)]
    lifetime: Option<Duration>,
    /// A trust file that lists the enclaves that you accept, as job=PLATFORM:HEX
    #[arg(long, value_name = "FILE", default_value = "trust.toml")]
    trust: PathBuf,
    /// Where to save the policy, for you and the other parties
    #[arg(long, short, value_name = "FILE", default_value = "policy.toml")]
    output: PathBuf,
}

fn role(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(role, key)| (role.into(), key.into()))
        .ok_or("write a role and a key, as in camera=me")
}

impl FunctionServiceArgs {
    fn open(self) -> Result<Functions, Error> {
        Ok(Functions::new(self.url, &self.identity.identity)?)
    }
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        match self {
            Self::Serve(args) => args.run(console, itself),
            call => runtime::block_on(call.call(console)),
        }
    }

    async fn call(self, console: Console) -> Result<(), Error> {
        match self {
            Self::Serve(_) => unreachable!("`run` handles it"),
            Self::Register { service, function, files } => {
                let listed = service.open()?.register(&function, &files).await?;
                console.result(&listed, || listed.function.clone())
            }
            Self::List(service) => {
                let service = service.open()?;
                let (functions, instances) = (service.list().await?, service.instances().await?);
                console.result(&json!({"functions": functions, "instances": instances}), || {
                    listing(&functions, &instances)
                })
            }
            Self::Show { service, function } => {
                let function = service.open()?.show(&function).await?;
                let (mut json, text) = jobs::explain(function.terms(), ("function", function.id()));
                json["text"] = json!(function.text());
                console.result(&json, || text)
            }
            Self::Start(args) => args.run(console).await,
            Self::Stop { service, id } => {
                let stopped = service.open()?.stop(&id).await?;
                console.result(&stopped, || format!("stopped {id}"))
            }
            Self::Remove { service, function } => {
                let listed = service.open()?.remove(&function).await?;
                console.result(&listed, || format!("removed {}", listed.function))
            }
        }
    }
}

impl Start {
    async fn run(self, console: Console) -> Result<(), Error> {
        let Self { service, function, parties, lifetime, trust, output } = self;
        let options =
            StartOptions { function: &function, parties, lifetime, trust: &trust, output: &output };
        let started = service.open()?.start(options).await?;
        let [id, url] = ["id", "url"].map(|name| started[name].as_str().unwrap_or_default());
        console::warn_if_simulated(started["simulated"] == true);
        console::note(format_args!(
            "started {id} for {} s; give each party {} and this URL:",
            started["seconds_left"],
            output.display()
        ));
        console.result(&started, || url.into())
    }
}

fn listing(functions: &[FunctionInfo], instances: &[InstanceInfo]) -> String {
    let functions = functions
        .iter()
        .map(|listed| format!("{}  roles: {}\n", listed.function, listed.roles.join(", ")));
    let instances =
        instances.iter().map(|InstanceInfo { id, function, url, seconds_left, .. }| {
            format!(
                "{id}  an instance of {} at {url}, for {seconds_left} s more\n",
                function.split('@').next().unwrap_or_default()
            )
        });
    Some(functions.chain(instances).collect::<String>())
        .filter(|text| !text.is_empty())
        .unwrap_or("no functions".into())
}
