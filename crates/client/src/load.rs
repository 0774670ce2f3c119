//! A load generator, which measures a service's throughput and latency.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloister_graph::{Dim, Port, Scalar, Tensor};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::service::PreparedRequest;
use crate::{Error, ErrorKind, Service};

/// The most requests in flight. Each has a connection, and most systems limit a process to 1,024
/// open files.
pub const MAX_IN_FLIGHT: usize = 900;

/// When requests are sent.
pub enum Traffic {
    /// Open loop: this many requests a second on average, whether or not earlier ones are answered.
    Poisson(f64),
    /// Closed loop: this many clients, each of which sends again when it has its answer.
    Clients(usize),
}

/// The outcomes of a set of requests.
#[derive(Default, Serialize)]
pub struct RequestStats {
    /// All requests, whatever their outcome.
    pub sent: usize,
    /// Requests that succeeded.
    pub answered: usize,
    /// Requests that were refused because a queue was full.
    pub overloaded: usize,
    /// Requests that failed for any other reason.
    pub failed: usize,
    /// Answers a second, from the first request to the last answer.
    pub throughput: f64,
    /// The latency of answered requests, measured from when each was due to be sent.
    pub latency_ms: Option<Percentiles>,
    /// The message of the first request that failed.
    pub first_error: Option<String>,
}

/// A distribution of latencies, by the nearest-rank method.
#[derive(Serialize)]
pub struct Percentiles {
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 95th percentile.
    pub p95: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The slowest request.
    pub max: f64,
}

/// The result of a load test.
#[derive(Serialize)]
pub struct LoadReport {
    /// The time from the start to the last answer.
    pub seconds: f64,
    /// The outcomes for all models together.
    #[serde(flatten)]
    pub all: RequestStats,
    /// The outcomes for each model, by name.
    pub models: BTreeMap<String, RequestStats>,
}

/// The SplitMix64 generator, with its state. A seed gives the same traffic on every machine.
pub struct Rng(pub u64);

/// What a load test sends.
pub struct Workload {
    /// The service to call.
    pub service: Service,
    /// A request for each model, with the model's name.
    pub requests: Vec<(String, PreparedRequest)>,
}

/// The index of a request in the workload, and its latency or failure.
type Outcome = (usize, Result<Duration, Error>);

impl Rng {
    /// Returns a number from 0 up to, but not including, 1.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Makes an input: random floats, or ones for an integer type, which may be an index. Only the
    /// first dimension may be dynamic, and it gets the length 1.
    pub fn input(&mut self, port: &Port) -> Result<Tensor, Error> {
        let len = |(axis, dim): (usize, &Dim)| {
            if let Dim::Fixed(len) = dim { Some(*len) } else { (axis == 0).then_some(1) }
        };
        let shape: Option<Vec<usize>> = port.shape.iter().enumerate().map(len).collect();
        let shape = shape.ok_or_else(|| {
            Error::input(format!("input {:?} has no fixed shape; give one with --input", port.name))
        })?;
        let value =
            || if port.dtype.is_float() { Scalar::Float(self.uniform()) } else { Scalar::Int(1) };
        Tensor::from_values(port.dtype, shape, std::iter::repeat_with(value)).map_err(Error::input)
    }
}

/// Sends traffic for `duration`, choosing one of the workload's requests at random each time.
pub async fn drive(
    workload: Arc<Workload>,
    traffic: Traffic,
    duration: Duration,
    mut rng: Rng,
) -> LoadReport {
    let start = Instant::now();
    let (mut in_flight, mut outcomes, mut due) = (JoinSet::<Outcome>::new(), Vec::new(), start);
    loop {
        match traffic {
            Traffic::Poisson(rate) => {
                let gap = Duration::try_from_secs_f64(-(1.0 - rng.uniform()).ln() / rate);
                due += gap.unwrap_or(duration).min(duration);
                sleep_until(due.min(start + duration)).await;
            }
            Traffic::Clients(count) => {
                if in_flight.len() == count {
                    outcomes.extend(in_flight.join_next().await.and_then(Result::ok));
                }
                due = Instant::now();
            }
        }
        if due >= start + duration {
            break;
        }
        outcomes.extend(std::iter::from_fn(|| in_flight.try_join_next()?.ok()));
        let (which, workload) =
            ((rng.uniform() * workload.requests.len() as f64) as usize, workload.clone());
        if in_flight.len() == MAX_IN_FLIGHT {
            outcomes.push((
                which,
                Err(Error::new(
                    ErrorKind::System,
                    format!("{MAX_IN_FLIGHT} requests were under way; lower the rate"),
                )),
            ));
            continue;
        }
        in_flight.spawn(async move {
            (which, workload.service.send(&workload.requests[which].1).await.map(|_| due.elapsed()))
        });
    }
    outcomes.extend(in_flight.join_all().await);

    let seconds = start.elapsed().as_secs_f64();
    let of_model = |(number, (name, _)): (usize, &(String, _))| {
        (
            name.clone(),
            RequestStats::of(outcomes.iter().filter(|(which, _)| *which == number), seconds),
        )
    };
    LoadReport {
        seconds,
        all: RequestStats::of(outcomes.iter(), seconds),
        models: workload.requests.iter().enumerate().map(of_model).collect(),
    }
}

impl RequestStats {
    fn of<'a>(outcomes: impl Iterator<Item = &'a Outcome>, seconds: f64) -> Self {
        let (mut stats, mut times) = (Self::default(), Vec::new());
        for (_, outcome) in outcomes {
            stats.sent += 1;
            match outcome {
                Ok(time) => times.push(1000.0 * time.as_secs_f64()),
                Err(error) if error.kind == ErrorKind::Overloaded => stats.overloaded += 1,
                Err(error) => {
                    stats.failed += 1;
                    stats.first_error.get_or_insert_with(|| error.to_string());
                }
            }
        }
        times.sort_by(f64::total_cmp);
        let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1];
        let latency_ms = (!times.is_empty()).then(|| Percentiles {
            p50: at(50),
            p90: at(90),
            p95: at(95),
            p99: at(99),
            max: at(100),
        });
        Self {
            answered: times.len(),
            throughput: times.len() as f64 / seconds,
            latency_ms,
            ..stats
        }
    }
}
