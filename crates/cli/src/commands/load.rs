use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloister_client::Trust;
use cloister_client::load::{self, Dice, MAX_UNDER_WAY, Percentiles, Requests, Tally, Traffic};
use cloister_owner::Error;

use super::request::Preparing;
use crate::arguments::{Calling, duration};
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    calling: Calling,
    /// Requests a second, at Poisson's random times
    #[arg(long, value_name = "N", value_parser = rate, required_unless_present = "clients")]
    rate: Option<f64>,
    /// In place of a rate: this many clients, each of which sends again when it has its answer
    #[arg(long, value_name = "N", conflicts_with = "rate", value_parser = clap::value_parser!(u16).range(1..=MAX_UNDER_WAY as i64))]
    clients: Option<u16>,
    /// How long to send for
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    mix: Mix,
}

/// What to send.
#[derive(clap::Args)]
pub struct Mix {
    /// A model to call; each request takes one at random [default: all of the service's]
    #[arg(long = "model", value_name = "NAME")]
    models: Vec<String>,
    /// What to send, as for `infer` [default: noise]
    #[arg(long = "input", short, value_name = "[NAME=]FILE", num_args = 1..)]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    preparing: Preparing,
    /// When to abandon a request
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = duration)]
    timeout: Duration,
    /// Decides the times, the models and the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Open a connection for each request, so that a balancer places each one
    #[arg(long)]
    reconnect: bool,
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| *rate > 0.0 && *rate <= 1e5)
        .ok_or("write a number above 0, and up to 100000")
}

impl Mix {
    pub async fn prepare(&self, calling: &Calling) -> Result<(Arc<Requests>, Dice), Error> {
        let (trust, mut dice) = (Trust::load(&calling.trusting.trust)?, Dice(self.seed));
        let (mut service, mut requests) = (calling.connect(trust).await?, Vec::new());
        service.time_limit = self.timeout;
        if self.reconnect {
            service.connection_age = Duration::ZERO;
        }
        for name in if self.models.is_empty() { service.model_names() } else { self.models.clone() }
        {
            let metadata = service.metadata(&name).await?;
            let ports = metadata.ports();
            let inputs = match self.inputs.is_empty() {
                true => ports.iter().map(|port| dice.input(port)).collect(),
                false => self.preparing.gather(&self.inputs, &ports, &metadata)?.finish(),
            };
            let request =
                service.prepare(&name, &ports, &inputs.map_err(|error| error.after(&name))?);
            requests.push((name, request));
        }
        Ok((Arc::new((service, requests)), dice))
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let report = roles::block_on(async {
            let (requests, dice) = self.mix.prepare(&self.calling).await?;
            let traffic = self
                .rate
                .map_or(Traffic::Clients(self.clients.unwrap_or(1).into()), Traffic::Poisson);
            Ok(load::drive(requests, (traffic, self.duration), dice).await)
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
            let rows = report.models.iter().map(|(name, tally)| line(cells(tally), name));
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
    Tally { sent, answered, overloaded, failed, throughput, latency_ms, .. }: &Tally,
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
