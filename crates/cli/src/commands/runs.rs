use std::path::PathBuf;
use std::time::Duration;

use cloister_attest::Measurement;
use cloister_net::Endpoint;
use cloister_owner::services::{DeployOptions, ModelFile, Recovery};
use cloister_owner::training::{self, Collected, RunVerifier, TrainRequest};
use cloister_owner::{Error, local};
use cloister_protocol::ServiceId;
use cloister_train::{AttestedRun, Peers, Report, RunSummary, TrainOrder};
use cloister_vault::FolderStore;
use serde_json::json;

use super::recipe::{HostArgs, TrainArgs};
use super::train::summary;
use crate::arguments::{TrustArgs, duration};
use crate::console::{self, Console};
use crate::hosting::EnclaveArgs;
use crate::runtime;

const PEERS_VARIABLE: &str = "CLOISTER_PEERS";

#[derive(clap::Subcommand)]
pub enum Args {
    /// As the owner: pin a model, data and settings in a run file, and give its key to the key
    /// service
    Deploy(Box<Deploy>),
    /// As the host: start or resume a run
    Start(Box<Start>),
    /// As the owner: read the report that a run writes to its state folder
    Report {
        /// The run's report.sealed
        report: PathBuf,
        #[command(flatten)]
        owned: RunArgs,
        /// Read the report even if it is from an earlier run of this name
        #[arg(long, conflicts_with = "order")]
        any_run: bool,
        /// Draw the loss as SVG, with the restarts marked
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    /// As the owner: check that the run has finished and has produced the trained model, and save
    /// that model
    Collect {
        /// The folder that the host hands back, with report.sealed and trained.sealed
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[command(flatten)]
        owned: RunArgs,
        /// The trained model, if the host wrote it elsewhere
        #[arg(long, value_name = "FILE")]
        trained: Option<PathBuf>,
        /// Where to keep the model, sealed under NAME.key [default: NAME.sealed]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The NAME.key that `runs deploy` wrote
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The run file that the results must come from [default: NAME.run beside the key]
    #[arg(long, value_name = "FILE")]
    order: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Deploy {
    /// The run's name. It is deployed as a service of this name
    name: String,
    #[command(flatten)]
    recipe: TrainArgs,
    /// The number of enclaves that share each batch. The result is the same for any number
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: usize,
    /// The code that may train [default: unchanged, or for a new run all that the trust file lists
    /// for the role train]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
    /// Accept a key service that has lost its state
    #[arg(long)]
    recover: bool,
    #[command(flatten)]
    trust_args: TrustArgs,
}

#[derive(clap::Args)]
pub struct Start {
    /// The folder with the run file, the model and the data. They are found by digest, under any
    /// name
    #[arg(long, value_name = "DIR")]
    files: PathBuf,
    /// The key service, as https://host:port
    #[arg(long, value_name = "URL")]
    keys: Endpoint,
    /// The ID that `cloister runs deploy` printed
    #[arg(long, value_name = "ID")]
    service: ServiceId,
    #[command(flatten)]
    enclosure: EnclaveArgs,
    #[command(flatten)]
    host_args: HostArgs,
    /// Where to write the trained model, sealed [default: trained.sealed in the state folder]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    worker_args: WorkerArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For a run with several workers")]
struct WorkerArgs {
    /// Which worker this is, from 0. Worker N > 0 keeps its files in worker-N in the state folder
    /// [default: $JOB_COMPLETION_INDEX]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// The addresses of all workers, in the order of their ranks. One address with {rank} in it
    /// stands for all [default: $CLOISTER_PEERS]
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    peers: Vec<String>,
    /// The address to listen on [default: this worker's port in --peers]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// How long a peer may be silent before the workers connect again, and how long a worker that
    /// has finished waits for the others [default: 1min]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    peer_timeout: Option<Duration>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        match self {
            Self::Deploy(deploy) => deploy.run(console),
            Self::Start(start) => start.run(console),
            Self::Report { report: path, owned, any_run, plot } => {
                let results = RunVerifier::new(owned.key, owned.order)?;
                let report =
                    if any_run { results.any_report(&path)? } else { results.report(&path)?.0 };
                if let Some(plot) = plot {
                    local::check_distinct(&plot, &path)?;
                    training::draw(&report, &plot)?;
                }
                warn_if_diverged(&report);
                let mut json = training::describe(&report);
                json["history"] = json!(report.points().collect::<Vec<_>>());
                console.result(&json, || summary(&report))
            }
            Self::Collect { folder, owned: RunArgs { key, order }, trained, output } => {
                let trained = trained.unwrap_or_else(|| folder.join(AttestedRun::OUTPUT));
                let Collected { report, sealed, is_bound } = RunVerifier::new(key.clone(), order)?
                    .collect(&folder.join(AttestedRun::REPORT), &trained, output)?;
                if !is_bound {
                    console::warn(
                        "this run file has format 1, whose results do not name their run, so they \
                         could be an earlier run's; deploy it again, and have the host start it again",
                    );
                }
                warn_if_diverged(&report);
                console::note(summary(&report));
                console::note(format_args!("the model's key is {}", key.display()));
                let mut json = training::describe(&report);
                json["sealed"] = json!(sealed.to_string_lossy());
                json["key"] = json!(key.to_string_lossy());
                console.result(&json, || sealed.display().to_string())
            }
        }
    }
}

fn warn_if_diverged(report: &Report) {
    let scores = [report.score(), report.validation()];
    training::check_finite(report.steps[0], scores).unwrap_or_else(console::warn);
}

impl Deploy {
    fn run(self, console: Console) -> Result<(), Error> {
        let mut owner_client = self.trust_args.owner_client()?;
        owner_client.recovery = self.recover.then(Recovery::default);
        let run_files = TrainRequest::from(self.recipe)
            .prepare_run(owner_client.service(&self.name)?.name().as_ref(), self.workers)?;
        console::note_key(&run_files.key_path, run_files.key_is_new);
        let options = DeployOptions {
            name: &self.name,
            models: vec![ModelFile {
                name: local::model_name(&run_files.staged_run_file()) + TrainOrder::SUFFIX,
                path: run_files.staged_run_file(),
            }],
            key: Some(&run_files.key_path),
            measurements: self.measurements,
            is_run: true,
            ..DeployOptions::default()
        };
        let deployment = runtime::block_on(owner_client.deploy(options))?.deployment;
        run_files.commit()?;
        if let Some(schedule) = &run_files.schedule_to_continue {
            console::note(format_args!(
                "this run starts afresh; to go on from the earlier run's checkpoint, deploy it again \
                 with --schedule {schedule}"
            ));
        }
        let files = Vec::from_iter(run_files.files.iter().map(|path| path.to_string_lossy()));
        console::note(format_args!(
            "give the host {}, and start the run with this --service:",
            files.join(", ")
        ));
        let json = json!({"service": deployment.service, "version": deployment.version, "files": files, "key": run_files.key_path.to_string_lossy()});
        console.result(&json, || deployment.service.to_string())
    }
}

impl Start {
    fn run(mut self, console: Console) -> Result<(), Error> {
        if [&self.files, &self.host_args.state]
            .iter()
            .any(|it| it.to_string_lossy().contains("://"))
        {
            return Err(Error::input(
                "--files and --state are folders; for buckets, use a settings file with `cloister \
                 simulate train` or an image",
            ));
        }
        let peers = self.worker_args.peers()?;
        if let Some(peers) = &peers {
            self.host_args.state = peers.folder(&self.host_args.state);
        }
        let output = self.output.unwrap_or_else(|| self.host_args.state.join(AttestedRun::OUTPUT));
        let (prover, host) = (self.enclosure.enter()?, self.host_args.host(output.clone())?);
        let run = runtime::block_on(async {
            Ok(AttestedRun::fetch(prover, self.keys, self.service).await?)
        })?;
        let RunSummary { steps, spent } =
            run.run(&FolderStore(vec![self.files]), (host, peers), None)?;
        let output = output.to_string_lossy();
        let json = json!({"steps": steps, "sealed": output, "seconds": spent});
        console.result(&json, || output.to_string())
    }
}

impl WorkerArgs {
    fn peers(self) -> Result<Option<Peers>, Error> {
        let Self { rank, mut peers, listen, peer_timeout } = self;
        if peers.is_empty() {
            let list = std::env::var(PEERS_VARIABLE).unwrap_or_default();
            peers.extend(list.split_terminator(',').map(String::from));
        }
        Ok(Peers::new(peers, rank, listen, peer_timeout)?)
    }
}
