use std::collections::HashSet;

use cloister_fleet::control::{Controller, Fleet, Listeners, Release, Replica, Rules};
use cloister_owner::Error;
use serde_json::json;

use crate::console::Console;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The address for the controller's metrics, in plain HTTP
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
    /// Without Kubernetes: a server's name in HAProxy's agent-send, the URL of its --metrics, and
    /// the URL of its node's monitor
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
    /// Drain a replica when its node's paging rate is above this fraction of --breaks-at
    #[arg(long, value_name = "FRACTION", default_value_t = 0.7, value_parser = share)]
    share: f64,
    /// How many one-second samples in a row must be above that limit
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The fewest healthy replicas to keep in rotation
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    minimum: u16,
    /// The names of processes whose enclaves do not count as foreign, besides the release's servers
    /// and key service
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "serve,aesm_service")]
    own: Vec<String>,
    /// The average number of requests, waiting or running, to aim for on each replica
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
        runtime::log();
        let limit = self.breaks_at.map_or(f64::INFINITY, |rate| self.share * rate);
        let rules = Rules { limit, samples: self.samples, minimum: self.minimum.into() };
        runtime::block_on(async {
            let fleet = match &self.release {
                Some(name) => Fleet::Kubernetes(Box::new(Release::watch(name).await?)),
                None => Fleet::Listed(self.replicas),
            };
            let optional = async |address: &Option<String>| match address {
                Some(address) => {
                    runtime::listen("", address).await.map(|(listener, _)| Some(listener))
                }
                None => Ok(None),
            };
            let (metrics, url) = runtime::listen("http", &self.listen).await?;
            let (agent, api) = (optional(&self.agent).await?, optional(&self.api).await?);
            let [agent_address, api_address] =
                [&agent, &api].map(|it| it.as_ref().map(|it| &it.address));
            let json = json!({"url": url, "agent": agent_address, "api": api_address});
            let controller =
                Controller { fleet, rules, own: self.own, target_load: self.target_load };
            let stopped = runtime::stopped()?;
            console.result(&json, || format!("controller at {url}"))?;
            tokio::select! {
                failure = controller.run(Listeners { metrics, agent, api }) => match failure? {},
                () = stopped => Ok(()),
            }
        })
    }
}
