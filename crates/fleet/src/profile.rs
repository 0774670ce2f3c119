//! Latency against the paging rate, and the rate at which an objective breaks.

use std::fmt;
use std::str::FromStr;

use cloister_chart::{Axis, BLUE, Chart, GREEN, RED};
use serde::Serialize;

/// Each percentile's name, and its colour in the chart.
const PERCENTILES: [(&str, &str); 3] = [("p90", BLUE), ("p95", GREEN), ("p99", RED)];
/// The lowest latency that the chart's logarithmic axis shows, in milliseconds.
const MIN_DRAWN_MS: f64 = 0.01;

/// A latency objective, written like `p99=100ms`.
#[derive(Clone, Copy)]
pub struct Objective {
    percentile: usize,
    milliseconds: f64,
}

/// The measurements at one level of interference.
#[derive(Serialize)]
pub struct Point {
    /// The argument that the interfering program was given, or 0 without one.
    pub level: u64,
    /// Pages a second, averaged over the level.
    pub paging_rate: f64,
    /// The number of requests.
    pub sent: usize,
    /// Requests that were refused, failed or timed out. They count as too slow.
    pub unanswered: usize,
    /// The latency of the answered requests.
    #[serde(flatten)]
    pub latency: Option<Latency>,
}

/// Percentiles of latency, in milliseconds.
#[derive(Serialize)]
pub struct Latency {
    /// The 90th percentile.
    pub p90_ms: f64,
    /// The 95th percentile.
    pub p95_ms: f64,
    /// The 99th percentile.
    pub p99_ms: f64,
}

impl Point {
    /// The p90, p95 and p99 latencies, if any request was answered.
    pub fn milliseconds(&self) -> Option<[f64; 3]> {
        self.latency.as_ref().map(|latency| [latency.p90_ms, latency.p95_ms, latency.p99_ms])
    }
}

impl Objective {
    /// Whether the objective is met at `point`.
    pub fn holds_at(self, point: &Point) -> bool {
        self.latency(point) <= self.milliseconds
    }

    /// The paging rate at which the objective breaks, interpolated between the lowest rate that
    /// misses it and the rate before. Returns `None` if no rate misses it, or if the lowest one
    /// does.
    pub fn breaks_at(self, points: &[Point]) -> Option<f64> {
        let points = by_rate(points);
        let broken = points.iter().position(|point| !self.holds_at(point))?;
        let (good, bad) = (points[broken.checked_sub(1)?], points[broken]);
        let (from, to) = (self.latency(good), self.latency(bad));
        let share = (self.milliseconds - from) / (to - from);
        Some(good.paging_rate + share * (bad.paging_rate - good.paging_rate))
    }

    /// Draws the percentiles against the paging rate, as SVG.
    pub fn plot(self, points: &[Point]) -> String {
        let times = points.iter().filter_map(Point::milliseconds).flatten();
        let decades = times.chain([self.milliseconds]).map(|time| time.max(MIN_DRAWN_MS).log10());
        let low = decades.clone().fold(f64::MAX, f64::min).floor() as i32;
        let high = decades.fold(f64::MIN, f64::max).floor() as i32 + 1;
        let fastest = points.iter().map(|point| point.paging_rate).fold(1.0, f64::max);

        let mut chart = Chart::new(700.0, 320.0, Axis::linear(fastest), Axis::decades(low, high));
        chart.x_label("pages brought back in each second");
        chart.legend(&PERCENTILES);
        for time in (low..=high).map(|decade| 10_f64.powi(decade)) {
            chart.y_tick(time, &format!("{time} ms"));
        }
        for rate in (0..=5).map(|tick| fastest * f64::from(tick) / 5.0) {
            chart.x_tick(rate, &format!("{rate:.0}"));
        }
        chart.y_limit(self.milliseconds, &self.to_string());
        if let Some(rate) = self.breaks_at(points) {
            chart.x_limit(rate, &format!("breaks at {rate:.0}"));
        }
        for (index, (name, colour)) in PERCENTILES.into_iter().enumerate() {
            let curve = by_rate(points).into_iter().filter_map(|point| {
                Some((point.paging_rate, point.milliseconds()?[index].max(MIN_DRAWN_MS)))
            });
            chart.curve(curve.clone(), colour);
            curve.for_each(|dot| chart.dot(dot, colour, &format!("{name}: {:.1} ms", dot.1)));
        }
        chart.finish()
    }

    fn latency(self, point: &Point) -> f64 {
        let may_be_late = point.sent * [10, 5, 1][self.percentile] / 100;
        let times = point.milliseconds().filter(|_| point.unanswered <= may_be_late);
        times.map_or(f64::INFINITY, |times| times[self.percentile])
    }
}

fn by_rate(points: &[Point]) -> Vec<&Point> {
    let mut points = Vec::from_iter(points);
    points.sort_by(|a, b| a.paging_rate.total_cmp(&b.paging_rate));
    points
}

impl FromStr for Objective {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (name, time) = text.split_once('=')?;
            let percentile =
                PERCENTILES.iter().position(|(it, _)| it.eq_ignore_ascii_case(name.trim()))?;
            let time = time.trim().strip_suffix('s')?;
            let (number, unit) =
                time.strip_suffix('m').map_or((time, 1000.0), |number| (number, 1.0));
            let milliseconds = unit * number.trim().parse::<f64>().ok()?;
            (0.01..1e7).contains(&milliseconds).then_some(Self { percentile, milliseconds })
        };
        read().ok_or("write p90, p95 or p99 and a time in ms or s, such as p99=100ms")
    }
}

impl fmt::Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}ms", PERCENTILES[self.percentile].0, self.milliseconds)
    }
}

#[cfg(test)]
mod tests {
    use super::{Latency, Objective, Point};

    #[test]
    fn the_break_lies_between_the_last_good_rate_and_the_first_bad_one() {
        let breaks = |objective: &str, points: &[(f64, f64, usize)]| {
            let point = |&(paging_rate, p99_ms, unanswered): &(f64, f64, usize)| {
                let latency = Some(Latency { p90_ms: p99_ms / 2.0, p95_ms: p99_ms, p99_ms });
                Point { level: 0, paging_rate, sent: 100, unanswered, latency }
            };
            objective
                .parse::<Objective>()
                .unwrap()
                .breaks_at(&Vec::from_iter(points.iter().map(point)))
        };
        let sweep = [(3000.0, 160.0, 0), (0.0, 10.0, 0), (1000.0, 80.0, 0), (4000.0, 90.0, 0)];
        assert_eq!(breaks("p99=100ms", &sweep), Some(1500.0));
        assert_eq!(breaks("P99 = 0.1 s", &sweep), Some(1500.0));
        assert_eq!(breaks("p90=100ms", &sweep), None);
        assert_eq!(breaks("p99=5ms", &sweep), None);
        assert_eq!(
            breaks("p99=100ms", &[(0.0, 9.0, 0), (500.0, 9.0, 1), (900.0, 9.0, 2)]),
            Some(500.0)
        );
    }
}
