use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloister_client::Trust;
use cloister_client::load::{
    self, MAX_IN_FLIGHT, Percentiles, RequestStats, Rng, Traffic, Workload,
};
use cloister_owner::Error;

use super::request::PreprocessArgs;
use crate::arguments::{ClientArgs, duration};
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client_args: ClientArgs,
    /// Requests a second, with Poisson arrivals
    #[arg(long, value_name = "N", value_parser = rate, required_unless_present = "clients")]
    rate: Option<f64>,
    /// Instead of --rate: this many clients, each of which sends again when it has its answer
    #[arg(long, value_name = "N", conflicts_with = "rate", value_parser = clap::value_parser!(u16).range(1..=MAX_IN_FLIGHT as i64))]
    clients: Option<u16>,
    /// How long to send for
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    workload: WorkloadArgs,
}

/// What to send.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    /// A model to call. Each request picks one at random [default: all of the service's models]
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    /// The input files, as for `infer` [default: random values]
    #[arg(long = "input", short, value_name = "[NAME=]FILE", num_args = 1..)]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    preprocess_args: PreprocessArgs,
    /// Give up on a request after this long
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = duration)]
    timeout: Duration,
    /// The random seed for the arrival times, the choice of models and the inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Open a new connection for each request, so that a load balancer routes each one separately
    #[arg(long)]
    reconnect: bool,
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| *rate > 0.0 && *rate <= 1e5)
        .ok_or("write a number above 0, and up to 100000")
}

impl WorkloadArgs {
    pub async fn prepare(&self, client_args: &ClientArgs) -> Result<(Arc<Workload>, Rng), Error> {
        let (trust, mut rng) = (Trust::load(&client_args.trust_args.trust)?, Rng(self.seed));
        let (mut service, mut requests) = (client_args.connect(trust).await?, Vec::new());
        service.time_limit = self.timeout;
        if self.reconnect {
            service.connection_age = Duration::ZERO;
        }
        for name in if self.models.is_empty() { service.model_names() } else { self.models.clone() }
        {
            let metadata = service.metadata(&name).await?;
            let ports = metadata.ports();
            let inputs = match self.inputs.is_empty() {
                true => ports.iter().map(|port| rng.input(port)).collect(),
                false => self.preprocess_args.gather(&self.inputs, &ports, &metadata)?.finish(),
            };
            let request =
                service.prepare(&name, &ports, &inputs.map_err(|error| error.context(&name))?);
            requests.push((name, request));
        }
        Ok((Arc::new(Workload { service, requests }), rng))
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let report = runtime::block_on(async {
            let (workload, rng) = self.workload.prepare(&self.client_args).await?;
            let traffic = self
                .rate
                .map_or(Traffic::Clients(self.clients.unwrap_or(1).into()), Traffic::Poisson);
            Ok(load::drive(workload, traffic, self.duration, rng).await)
        })?;
        report
            .all
            .first_error
            .iter()
            .for_each(|error| console::warn(format_args!("the first failure: {error}")));
        console.result(&report, || {
            let head = [
                "sent",
                "answered",
                "overloaded",
                "failed",
                "per second",
                "p50 ms",
                "p90 ms",
                "p99 ms",
                "max ms",
            ];
            let rows = report.models.iter().map(|(name, stats)| line(cells(stats), name));
            let all = (report.models.len() > 1).then(|| line(cells(&report.all), "all"));
            [line(head.map(String::from).into(), "model")]
                .into_iter()
                .chain(rows)
                .chain(all)
                .collect()
        })
    }
}

fn cells(
    RequestStats { sent, answered, overloaded, failed, throughput, latency_ms, .. }: &RequestStats,
) -> Vec<String> {
    let times = latency_ms.as_ref().map(|Percentiles { p50, p90, p99, max, .. }| {
        [p50, p90, p99, max].map(|time| format!("{time:.1}"))
    });
    let counts = [sent, answered, overloaded, failed].map(usize::to_string);
    counts
        .into_iter()
        .chain([format!("{throughput:.1}")])
        .chain(times.unwrap_or_default())
        .collect()
}

fn line(cells: Vec<String>, name: &str) -> String {
    cells.iter().map(|cell| format!("{cell:>11}")).collect::<String>() + "  " + name + "\n"
}
