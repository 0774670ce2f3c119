use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use cloister_client::ErrorKind;
use cloister_client::load::{self, Percentiles, Rng, Traffic};
use cloister_fleet::monitor::{PERIOD, Sample};
use cloister_fleet::profile::{Latency, Objective, Point};
use cloister_net::{HttpClient, Network};
use cloister_owner::Error;
use cloister_vault::Access;
use cloister_vault::file::Output;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use tokio::process::{Child, Command};

use crate::arguments::{ClientArgs, duration};
use crate::commands::load::{WorkloadArgs, rate};
use crate::console::{self, Console};
use crate::paging::EpcArgs;
use crate::runtime;

/// The time for the interference to build up, and for the previous level's queue to empty.
const WARM_UP: Duration = Duration::from_secs(2);

/// The interfering program and its process group, so that whatever a script has started is killed
/// too.
struct Interference(Child, Pid);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client_args: ClientArgs,
    /// The URL of `fleet monitor` on that server's node
    #[arg(long, value_name = "URL")]
    monitor: String,
    /// The latency objective: p90, p95 or p99, and its limit
    #[arg(long, value_name = "p99=100ms")]
    objective: Objective,
    /// Requests a second, with Poisson arrivals. Use the rate that one replica gets in production
    #[arg(long, value_name = "N", value_parser = rate)]
    rate: f64,
    /// A program that causes paging on that node until it is killed. It gets the level as its
    /// argument [default: `fleet stress` in the EPC of --node, with the level as its --pace]
    #[arg(long, value_name = "PROGRAM", required_unless_present = "epc", conflicts_with = "epc")]
    stress: Option<OsString>,
    #[command(flatten)]
    paging: EpcArgs,
    /// The levels of interference to measure, after a baseline without any
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..), default_value = "500,1000,2000,4000,8000,16000,32000")]
    levels: Vec<u64>,
    /// How long to send for at each level
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    duration: Duration,
    /// Draw the percentiles against the paging rate, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadArgs,
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        // Create the file before minutes of measuring, in case it cannot be written.
        let plot =
            self.plot.as_deref().map(|path| Output::Svg.create(path, Access::Usual)).transpose()?;
        let (points, objective) = (
            runtime::block_on(async {
                tokio::select! {
                    points = self.sweep(&itself) => points,
                    () = runtime::stopped()? => Err(Error::new(ErrorKind::System, "stopped before the end")),
                }
            })?,
            self.objective,
        );
        if let Some(mut file) = plot {
            std::io::Write::write_all(&mut file, objective.plot(&points).as_bytes())
                .map_err(runtime::system("write the plot"))?;
            file.commit()?;
        }
        let (breaks_at, holds) =
            (objective.breaks_at(&points), points.iter().all(|it| objective.holds_at(it)));
        let json = json!({"objective": objective.to_string(), "breaks_at": breaks_at, "always_holds": holds, "points": points});
        console.result(&json, || {
            let head = format!("{:>10}{:>12}{:>10}{:>10}{:>10}{:>12}\n", "level", "pages/s", "p90 ms", "p95 ms", "p99 ms", "unanswered");
            let row = |point: &Point| {
                let [p90, p95, p99] = point.milliseconds().unwrap_or([f64::NAN; 3]);
                let Point { level, paging_rate, unanswered, .. } = point;
                format!("{level:>10}{paging_rate:>12.0}{p90:>10.1}{p95:>10.1}{p99:>10.1}{unanswered:>12}\n")
            };
            let verdict = match breaks_at {
                Some(..1.0) => "breaks at the first level; try lower --levels".into(),
                Some(rate) => format!("breaks at {rate:.0} pages a second: pass that to `fleet control --breaks-at`"),
                None if holds => "holds at every level; try higher --levels".into(),
                None => "is missed even at the least paging; lower --rate, or loosen it".into(),
            };
            format!("{head}{}{objective} {verdict}", points.iter().map(row).collect::<String>())
        })
    }

    async fn sweep(&self, itself: &[OsString]) -> Result<Vec<Point>, Error> {
        let http = HttpClient::new(Network::Direct, None)?;
        self.paged_in(&http).await?;
        let ((workload, Rng(seed)), mut points) =
            (self.workload.prepare(&self.client_args).await?, Vec::new());
        let drive =
            |time| load::drive(workload.clone(), Traffic::Poisson(self.rate), time, Rng(seed));
        for level in [0].into_iter().chain(self.levels.iter().copied()) {
            let mut stress = (level > 0).then(|| self.interfere(level, itself)).transpose()?;
            drive(WARM_UP).await;
            let (before, started) = (self.paged_in(&http).await?, Instant::now());
            let stats = drive(self.duration).await.all;
            let pages = self.paged_in(&http).await?.saturating_sub(before);
            // The monitor updates its count once a period.
            let seconds = started.elapsed().div_duration_f64(PERIOD).round().max(1.0);
            if let Some(Interference(stress, group)) = &mut stress {
                if let Ok(Some(status)) = stress.try_wait() {
                    return Err(Error::new(
                        ErrorKind::System,
                        format!(
                            "the interference of level {level} ended early, with {status}; it must run until it is killed"
                        ),
                    ));
                }
                let _ = kill_process_group(*group, Signal::TERM);
                let _ = tokio::time::timeout(WARM_UP, stress.wait()).await;
            }
            let latency = |Percentiles { p90, p95, p99, .. }| Latency {
                p90_ms: p90,
                p95_ms: p95,
                p99_ms: p99,
            };
            let point = Point {
                level,
                paging_rate: pages as f64 / seconds,
                sent: stats.sent,
                unanswered: stats.sent - stats.answered,
                latency: stats.latency_ms.map(latency),
            };
            console::note(format_args!("level {level}: {:.0} pages a second", point.paging_rate));
            points.push(point);
        }
        Ok(points)
    }

    async fn paged_in(&self, http: &HttpClient) -> Result<u64, Error> {
        let Sample { paged_in, missing, .. } = Sample::fetch(http, &self.monitor).await?;
        paged_in.ok_or_else(|| {
            Error::new(
                ErrorKind::System,
                format!("the monitor knows no paging: {}", missing.join("; ")),
            )
        })
    }

    fn interfere(&self, level: u64, itself: &[OsString]) -> Result<Interference, Error> {
        let mut line = Vec::from_iter(self.stress.clone());
        if let Some((size, flags)) = self.paging.flags() {
            let rest = ["--memory".into(), size.0.to_string().into(), "--pace".into()];
            line = [itself, &["fleet".into(), "stress".into()], &flags, &rest].concat();
        }
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]).arg(level.to_string()).stdin(Stdio::null()).stdout(Stdio::null());
        let child =
            command.process_group(0).spawn().map_err(runtime::system("start the interference"))?;
        let group =
            child.id().and_then(|id| Pid::from_raw(id as i32)).expect("it has just started");
        Ok(Interference(child, group))
    }
}

impl Drop for Interference {
    fn drop(&mut self) {
        let _ = kill_process_group(self.1, Signal::KILL);
    }
}
