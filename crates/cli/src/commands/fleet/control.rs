use std::collections::HashSet;

use cloister_fleet::control::{Controller, Fleet, Listeners, Release, Replica, Rules};
use cloister_owner::Error;
use serde_json::json;

use crate::console::Console;
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    /// The address for its metrics, in plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// On Kubernetes: the Helm release whose servers to control
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "replicas",
        conflicts_with = "replicas"
    )]
    release: Option<String>,
    /// Elsewhere: a server as HAProxy's agent-send names it, its --metrics, and its node's monitor
    #[arg(long = "replica", value_name = "NAME=METRICS_URL,MONITOR_URL")]
    replicas: Vec<Replica>,
    /// The address for HAProxy's agent checks
    #[arg(long, value_name = "HOST:PORT")]
    agent: Option<String>,
    /// The address for Kubernetes's custom metrics API, in HTTPS
    #[arg(long, value_name = "HOST:PORT")]
    api: Option<String>,
    /// The paging rate that `fleet profile` has found, in pages a second [default: drain nothing]
    #[arg(long, value_name = "RATE", value_parser = positive)]
    breaks_at: Option<f64>,
    /// Take a replica out above this share of that rate
    #[arg(long, value_name = "SHARE", default_value_t = 0.7, value_parser = share)]
    share: f64,
    /// After this many one-second samples in a row
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The fewest healthy replicas in rotation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    minimum: u16,
    /// Processes whose enclaves are not foreign, besides those of the release's servers and keys
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "serve,aesm_service")]
    own: Vec<String>,
    /// The requests that one replica should hold on average, waiting or running
    #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = positive)]
    target_load: f64,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (1e-6..1e12).contains(number)).ok_or("write a number above 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    positive(text).ok().filter(|share| *share <= 1.0).ok_or("write a number above 0, and up to 1")
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let mut names = HashSet::new();
        if let Some(twice) = self.replicas.iter().find(|replica| !names.insert(&replica.name)) {
            return Err(Error::input(format!(
                "two replicas are called {}; rename one",
                twice.name
            )));
        }
        roles::log();
        let limit = self.breaks_at.map_or(f64::INFINITY, |rate| self.share * rate);
        let rules = Rules { limit, samples: self.samples, minimum: self.minimum.into() };
        roles::block_on(async {
            let fleet = match &self.release {
                Some(name) => Fleet::Kubernetes(Box::new(Release::watch(name).await?)),
                None => Fleet::Listed(self.replicas),
            };
            let optional = async |address: &Option<String>| match address {
                Some(address) => {
                    roles::listen("", address).await.map(|(listener, _)| Some(listener))
                }
                None => Ok(None),
            };
            let (metrics, url) = roles::listen("http", &self.listen).await?;
            let (agent, api) = (optional(&self.agent).await?, optional(&self.api).await?);
            let [agent_address, api_address] =
                [&agent, &api].map(|it| it.as_ref().map(|it| &it.address));
            let json = json!({"url": url, "agent": agent_address, "api": api_address});
            let controller =
                Controller { fleet, rules, own: self.own, target_load: self.target_load };
            let stopped = roles::stopped()?;
            console.result(&json, || format!("controller at {url}"))?;
            tokio::select! {
                failure = controller.run(Listeners { metrics, agent, api }) => match failure? {},
                () = stopped => Ok(()),
            }
        })
    }
}
