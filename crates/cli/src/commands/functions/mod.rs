//! `cloister functions`.

mod serve;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cloister_client::jobs;
use cloister_client::jobs::functions::{Functions, Order};
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_protocol::job::function::api::{Listed, Running};
use cloister_protocol::job::policy::JobPath;
use serde_json::json;

use crate::arguments::{Identity, duration, placed};
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Run the function service
    Serve(serve::Args),
    /// Add a function with its programs, or replace your own
    Register {
        #[command(flatten)]
        service: Service,
        #[arg(value_name = "FUNCTION.toml")]
        function: PathBuf,
        /// Where its pinned files are [default: beside it, under their names]
        #[arg(value_name = "PATH=FILE", value_parser = placed)]
        files: Vec<(JobPath, PathBuf)>,
    },
    /// List the functions, and your instances
    List(Service),
    /// Say in plain words who can learn what under a function
    Show {
        #[command(flatten)]
        service: Service,
        /// Its name or its ID
        function: String,
    },
    /// Start an instance, check its policy, and attest it
    Start(Start),
    /// End an instance that you have started
    Stop {
        #[command(flatten)]
        service: Service,
        id: String,
    },
    /// Take your function out of the registry. Its instances go on
    Remove {
        #[command(flatten)]
        service: Service,
        function: String,
    },
}

#[derive(clap::Args)]
pub struct Service {
    /// The function service, as https://host:port
    url: Endpoint,
    #[command(flatten)]
    identity: Identity,
}

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    service: Service,
    /// The function's file, or its NAME@DIGEST
    function: String,
    /// Who has each of its roles: a key, or `me`
    #[arg(long = "party", value_name = "ROLE=KEY", value_parser = role)]
    parties: Vec<(String, String)>,
    /// A shorter one than the function's
    #[arg(long, value_name = "TIME", value_parser = duration)]
    lifetime: Option<Duration>,
    /// The enclaves that you accept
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

impl Service {
    fn open(self) -> Result<Functions, Error> {
        Ok(Functions::new(self.url, &self.identity.identity)?)
    }
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        match self {
            Self::Serve(args) => args.run(console, itself),
            Self::Register { service, function, files } => {
                let listed = roles::block_on_client(service.open()?.register(&function, &files))?;
                console.result(&listed, || listed.function.clone())
            }
            Self::List(service) => {
                let service = service.open()?;
                let (functions, instances) = roles::block_on(async {
                    Ok((service.list().await?, service.instances().await?))
                })?;
                console.result(&json!({"functions": functions, "instances": instances}), || {
                    listing(&functions, &instances)
                })
            }
            Self::Show { service, function } => {
                let function = roles::block_on_client(service.open()?.show(&function))?;
                let (mut json, text) = jobs::explain(function.terms(), ("function", function.id()));
                json["text"] = json!(function.text());
                console.result(&json, || text)
            }
            Self::Start(args) => args.run(console),
            Self::Stop { service, id } => {
                let stopped = roles::block_on_client(service.open()?.stop(&id))?;
                console.result(&stopped, || format!("stopped {id}"))
            }
            Self::Remove { service, function } => {
                let listed = roles::block_on_client(service.open()?.remove(&function))?;
                console.result(&listed, || format!("removed {}", listed.function))
            }
        }
    }
}

impl Start {
    fn run(self, console: Console) -> Result<(), Error> {
        let Self { service, function, parties, lifetime, trust, output } = self;
        let order =
            Order { function: &function, parties, lifetime, trust: &trust, output: &output };
        let started = roles::block_on_client(service.open()?.start(order))?;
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

fn listing(functions: &[Listed], instances: &[Running]) -> String {
    let functions = functions
        .iter()
        .map(|listed| format!("{}  roles: {}\n", listed.function, listed.roles.join(", ")));
    let instances = instances.iter().map(|Running { id, function, url, seconds_left, .. }| {
        format!(
            "{id}  an instance of {} at {url}, for {seconds_left} s more\n",
            function.split('@').next().unwrap_or_default()
        )
    });
    Some(functions.chain(instances).collect::<String>())
        .filter(|text| !text.is_empty())
        .unwrap_or("no functions".into())
}
