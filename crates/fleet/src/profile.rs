//! Latency against the paging rate, and the rate at which an objective breaks.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use svg::Document;
use svg::node::element::{Circle, Line, Polyline, Rectangle, Text};

const PERCENTILES: [(&str, &str); 3] = [("p90", "#4c78a8"), ("p95", "#2a9d5c"), ("p99", "#e45756")];
const LEFT: f64 = 70.0;
const TOP: f64 = 40.0;
const WIDTH: f64 = 700.0;
const HEIGHT: f64 = 320.0;

/// Written `p99=100ms`.
#[derive(Clone, Copy)]
pub struct Objective {
    percentile: usize,
    milliseconds: f64,
}

/// One level of interference.
#[derive(Serialize)]
pub struct Point {
    pub level: u64,
    /// Pages a second, over the whole level.
    pub paging_rate: f64,
    pub sent: usize,
    /// Refused, failed or abandoned. They count as too slow.
    pub unanswered: usize,
    /// Of those that were answered.
    #[serde(flatten)]
    pub latency: Option<Latency>,
}

#[derive(Serialize)]
pub struct Latency {
    pub p90_ms: f64,
    pub p95_ms: f64,
    pub p99_ms: f64,
}

impl Point {
    pub fn milliseconds(&self) -> Option<[f64; 3]> {
        self.latency.as_ref().map(|latency| [latency.p90_ms, latency.p95_ms, latency.p99_ms])
    }
}

impl Objective {
    pub fn holds_at(self, point: &Point) -> bool {
        self.latency(point) <= self.milliseconds
    }

    /// Between the lowest rate that breaks it and the one before, on a straight line. `None` if it
    /// holds at all of them, or at none before.
    pub fn breaks_at(self, points: &[Point]) -> Option<f64> {
        let points = by_rate(points);
        let broken = points.iter().position(|point| !self.holds_at(point))?;
        let (good, bad) = (points[broken.checked_sub(1)?], points[broken]);
        let (from, to) = (self.latency(good), self.latency(bad));
        let share = (self.milliseconds - from) / (to - from);
        Some(good.paging_rate + share * (bad.paging_rate - good.paging_rate))
    }

    /// As SVG, with the latency on a logarithmic axis.
    pub fn plot(self, points: &[Point]) -> String {
        let times = points.iter().filter_map(Point::milliseconds).flatten();
        let decades = times.chain([self.milliseconds]).map(|time| time.max(0.01).log10());
        let low = decades.clone().fold(f64::MAX, f64::min).floor();
        let high = decades.fold(low, f64::max).floor() + 1.0;
        let most = points.iter().map(|point| point.paging_rate).fold(1.0, f64::max);
        let x = |rate: f64| LEFT + WIDTH * rate / most;
        let y = |time: f64| TOP + HEIGHT * (high - time.max(0.01).log10()) / (high - low);
        let text = |text: String, x: f64, y: f64, anchor: &str| {
            Text::new(text).set("x", x).set("y", y).set("text-anchor", anchor)
        };
        let line = |[x1, y1, x2, y2]: [f64; 4], colour: &str| {
            Line::new()
                .set("x1", x1)
                .set("y1", y1)
                .set("x2", x2)
                .set("y2", y2)
                .set("stroke", colour)
        };
        let (right, bottom, limit) = (LEFT + WIDTH, TOP + HEIGHT, y(self.milliseconds));
        let mut picture = Document::new()
            .set("viewBox", (0, 0, right + 40.0, bottom + 50.0))
            .set("font-family", "sans-serif")
            .set("font-size", 12)
            .add(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"))
            .add(text(
                "pages brought back in each second".into(),
                LEFT + WIDTH / 2.0,
                bottom + 40.0,
                "middle",
            ));
        for time in (low as i32..=high as i32).map(|decade| 10_f64.powi(decade)) {
            picture = picture.add(line([LEFT, y(time), right, y(time)], "#e0e0e0")).add(text(
                format!("{time} ms"),
                LEFT - 8.0,
                y(time) + 4.0,
                "end",
            ));
        }
        for rate in (0..=5).map(|tick| most * f64::from(tick) / 5.0) {
            picture = picture.add(text(format!("{rate:.0}"), x(rate), bottom + 18.0, "middle"));
        }
        picture = picture
            .add(line([LEFT, limit, right, limit], "black").set("stroke-dasharray", 4))
            .add(text(self.to_string(), LEFT + 4.0, limit - 4.0, "start"));
        if let Some(rate) = self.breaks_at(points) {
            picture = picture
                .add(line([x(rate), TOP, x(rate), bottom], "black").set("stroke-dasharray", 4))
                .add(text(format!("breaks at {rate:.0}"), x(rate), TOP - 4.0, "middle"));
        }
        for (index, (name, colour)) in PERCENTILES.into_iter().enumerate() {
            let place =
                |point: &Point| Some((x(point.paging_rate), y(point.milliseconds()?[index])));
            let places = Vec::from_iter(by_rate(points).into_iter().filter_map(place));
            let curve = Vec::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1}")));
            picture = picture
                .add(
                    text(name.into(), LEFT + 40.0 * index as f64, TOP - 20.0, "start")
                        .set("fill", colour),
                )
                .add(
                    Polyline::new()
                        .set("points", curve.join(" "))
                        .set("fill", "none")
                        .set("stroke", colour),
                );
            for (x, y) in places {
                picture = picture
                    .add(Circle::new().set("cx", x).set("cy", y).set("r", 3).set("fill", colour));
            }
        }
        picture.to_string()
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
