//! Traffic for a service, and how it fared.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloister_graph::{Dim, Port, Scalar, Tensor};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::service::Prepared;
use crate::{Error, Kind, Service};

/// Each has a connection, and most systems give a process 1,024 files.
pub const MAX_UNDER_WAY: usize = 900;

pub enum Traffic {
    /// This many requests a second, at random times, whatever becomes of the earlier ones.
    Poisson(f64),
    /// This many, each of which sends again when it has its answer.
    Clients(usize),
}

#[derive(Default, Serialize)]
pub struct Tally {
    pub sent: usize,
    pub answered: usize,
    /// Turned away by a full queue.
    pub overloaded: usize,
    pub failed: usize,
    /// Answers a second, from the first request to the last answer.
    pub throughput: f64,
    /// Of the answered ones, from when each was due.
    pub latency_ms: Option<Percentiles>,
    pub first_error: Option<String>,
}

#[derive(Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

#[derive(Serialize)]
pub struct Report {
    pub seconds: f64,
    #[serde(flatten)]
    pub all: Tally,
    pub models: BTreeMap<String, Tally>,
}

/// SplitMix64, so that a seed gives the same traffic everywhere.
pub struct Dice(pub u64);

/// A service, and a request for each model that is to be called.
pub type Requests = (Service, Vec<(String, Prepared)>);

type Outcome = (usize, Result<Duration, Error>);

impl Dice {
    /// From 0 up to 1.
    fn share(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Noise, or ones for whole numbers, which any index can be. Only the first length may vary.
    pub fn input(&mut self, port: &Port) -> Result<Tensor, Error> {
        let len = |(axis, dim): (usize, &Dim)| {
            if let Dim::Fixed(len) = dim { Some(*len) } else { (axis == 0).then_some(1) }
        };
        let shape: Option<Vec<usize>> = port.shape.iter().enumerate().map(len).collect();
        let shape = shape.ok_or_else(|| {
            Error::input(format!("input {:?} has no fixed shape; give one with --input", port.name))
        })?;
        let value =
            || if port.dtype.is_float() { Scalar::Real(self.share()) } else { Scalar::Whole(1) };
        Tensor::from_values(port.dtype, shape, std::iter::repeat_with(value)).map_err(Error::input)
    }
}

/// Each request is one of the named ones, chosen at random.
pub async fn drive(
    shared: Arc<Requests>,
    (traffic, duration): (Traffic, Duration),
    mut dice: Dice,
) -> Report {
    let start = Instant::now();
    let (mut under_way, mut outcomes, mut due) = (JoinSet::<Outcome>::new(), Vec::new(), start);
    loop {
        match traffic {
            Traffic::Poisson(rate) => {
                let gap = Duration::try_from_secs_f64(-(1.0 - dice.share()).ln() / rate);
                due += gap.unwrap_or(duration).min(duration);
                sleep_until(due.min(start + duration)).await;
            }
            Traffic::Clients(count) => {
                if under_way.len() == count {
                    outcomes.extend(under_way.join_next().await.and_then(Result::ok));
                }
                due = Instant::now();
            }
        }
        if due >= start + duration {
            break;
        }
        outcomes.extend(std::iter::from_fn(|| under_way.try_join_next()?.ok()));
        let (which, shared) = ((dice.share() * shared.1.len() as f64) as usize, shared.clone());
        if under_way.len() == MAX_UNDER_WAY {
            outcomes.push((
                which,
                Err(Error::new(
                    Kind::System,
                    format!("{MAX_UNDER_WAY} requests were under way; lower the rate"),
                )),
            ));
            continue;
        }
        under_way.spawn(async move {
            (which, shared.0.send(&shared.1[which].1).await.map(|_| due.elapsed()))
        });
    }
    outcomes.extend(under_way.join_all().await);

    let seconds = start.elapsed().as_secs_f64();
    let of_model = |(number, (name, _)): (usize, &(String, _))| {
        (name.clone(), Tally::of(outcomes.iter().filter(|(which, _)| *which == number), seconds))
    };
    Report {
        seconds,
        all: Tally::of(outcomes.iter(), seconds),
        models: shared.1.iter().enumerate().map(of_model).collect(),
    }
}

impl Tally {
    fn of<'a>(outcomes: impl Iterator<Item = &'a Outcome>, seconds: f64) -> Self {
        let (mut tally, mut times) = (Self::default(), Vec::new());
        for (_, outcome) in outcomes {
            tally.sent += 1;
            match outcome {
                Ok(time) => times.push(1000.0 * time.as_secs_f64()),
                Err(error) if error.kind == Kind::Overloaded => tally.overloaded += 1,
                Err(error) => {
                    tally.failed += 1;
                    tally.first_error.get_or_insert_with(|| error.to_string());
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
            ..tally
        }
    }
}
