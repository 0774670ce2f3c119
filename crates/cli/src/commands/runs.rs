use std::path::PathBuf;

use cloister_attest::Measurement;
use cloister_net::Endpoint;
use cloister_owner::services::{ModelFile, Offer, Recovery};
use cloister_owner::training::{self, Collected, Request, Results};
use cloister_owner::{Error, local};
use cloister_protocol::ServiceId;
use cloister_train::{AttestedRun, Order, Report};
use cloister_vault::Folders;
use serde_json::json;

use super::recipe::{Means, Recipe};
use super::train::summary;
use crate::arguments::Trusting;
use crate::console::{self, Console};
use crate::roles::{self, Enclosure};

#[derive(clap::Subcommand)]
pub enum Args {
    /// The owner: pin a model, data and settings, and hand their keys to the key service
    Deploy(Box<Deploy>),
    /// The host: start a run, or go on with it
    Start(Box<Start>),
    /// The owner: read the report.sealed that a run keeps beside its state
    Report {
        report: PathBuf,
        #[command(flatten)]
        owned: Owned,
        /// Read it even if it is from an earlier run of this name
        #[arg(long, conflicts_with = "order")]
        any_run: bool,
        /// Draw the loss as SVG, with the restarts marked
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    /// The owner: check that the run is done and the trained model is its own, and keep that model
    Collect {
        /// The folder that the host hands back, with report.sealed and trained.sealed
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[command(flatten)]
        owned: Owned,
        /// The trained model, if the host wrote it elsewhere
        #[arg(long, value_name = "FILE")]
        trained: Option<PathBuf>,
        /// Where to keep the model, sealed under NAME.key [default: NAME.sealed]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct Owned {
    /// The NAME.key that `runs deploy` wrote
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The order that the files must be from [default: NAME.run beside the key]
    #[arg(long, value_name = "FILE")]
    order: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Deploy {
    /// The run's name, which is that of a service too
    name: String,
    #[command(flatten)]
    recipe: Recipe,
    /// Code that may train. The list stays until it is set again [at first: all that the trust
    /// file lists for the role train]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
    /// Accept a key service that has lost its state
    #[arg(long)]
    recover: bool,
    #[command(flatten)]
    trusting: Trusting,
}

#[derive(clap::Args)]
pub struct Start {
    /// The folder with the order, the model and the data. They are found by digest, under any name
    #[arg(long, value_name = "DIR")]
    files: PathBuf,
    /// The key service, as https://host:port
    #[arg(long, value_name = "URL")]
    keys: Endpoint,
    /// The ID that `cloister runs deploy` printed
    #[arg(long, value_name = "ID")]
    service: ServiceId,
    #[command(flatten)]
    enclosure: Enclosure,
    #[command(flatten)]
    means: Means,
    /// Where to write the trained model, sealed [default: trained.sealed beside the state]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        match self {
            Self::Deploy(deploy) => deploy.run(console),
            Self::Start(start) => start.run(console),
            Self::Report { report: path, owned, any_run, plot } => {
                let results = Results::new(owned.key, owned.order)?;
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
            Self::Collect { folder, owned: Owned { key, order }, trained, output } => {
                let trained = trained.unwrap_or_else(|| folder.join(AttestedRun::OUTPUT));
                let Collected { report, sealed, is_bound } = Results::new(key.clone(), order)?
                    .collect(&folder.join(AttestedRun::REPORT), &trained, output)?;
                if !is_bound {
                    console::warn(
                        "this order has format 1, whose results do not name their run, so they \
                         could be an earlier run's; deploy it again, and have the host start it again",
                    );
                }
                warn_if_diverged(&report);
                console::note(summary(&report));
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
        let mut steward = self.trusting.steward()?;
        steward.recovery = self.recover.then(Recovery::default);
        let ordered =
            Request::from(self.recipe).order(steward.service(&self.name)?.name().as_ref())?;
        console::note_key(&ordered.key_path, ordered.key_is_new);
        let offer = Offer {
            name: &self.name,
            models: vec![ModelFile {
                name: local::model_name(&ordered.order()) + Order::SUFFIX,
                path: ordered.order(),
            }],
            key: Some(&ordered.key_path),
            measurements: self.measurements,
            is_run: true,
            ..Offer::default()
        };
        let deployment = roles::block_on(steward.deploy(offer))?.deployment;
        ordered.commit()?;
        let files = Vec::from_iter(ordered.files.iter().map(|path| path.to_string_lossy()));
        console::note(format_args!(
            "give the host {}, and start the run with this --service:",
            files.join(", ")
        ));
        let json = json!({"service": deployment.service, "version": deployment.version, "files": files, "key": ordered.key_path.to_string_lossy()});
        console.result(&json, || deployment.service.to_string())
    }
}

impl Start {
    fn run(self, console: Console) -> Result<(), Error> {
        let output = self.output.unwrap_or_else(|| self.means.state.join(AttestedRun::OUTPUT));
        let (prover, host) = (self.enclosure.enter()?, self.means.host(output.clone())?);
        let run = roles::block_on(async {
            Ok(AttestedRun::fetch(prover, self.keys, self.service).await?)
        })?;
        let (steps, output) =
            (run.run(&Folders(vec![self.files]), host)?, output.to_string_lossy());
        console.result(&json!({"steps": steps, "sealed": output}), || output.to_string())
    }
}
