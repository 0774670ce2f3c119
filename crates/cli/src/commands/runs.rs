use std::path::PathBuf;

use cloister_attest::Measurement;
use cloister_client::owner::Offer;
use cloister_client::training::{self, Request};
use cloister_client::{Error, local};
use cloister_keys::ServiceId;
use cloister_keys::https::Endpoint;
use cloister_train::Attested;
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
        /// The NAME.key that `runs deploy` wrote
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// Draw the loss as SVG, with the restarts marked
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct Deploy {
    /// The run's name, which is that of a service too
    name: String,
    #[command(flatten)]
    recipe: Recipe,
    /// Code that may train [default: all that the trust file accepts]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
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
            Self::Report { report: path, key, plot } => {
                let report = training::open_report(&path, &key)?;
                if let Some(plot) = plot {
                    local::check_distinct(&plot, &path)?;
                    training::draw(&report, &plot)?;
                }
                let scores = [report.score(), report.validation()];
                if let Err(problem) = training::check_finite(report.steps[0], scores) {
                    console::note(format_args!("warning: {problem}"));
                }
                let mut json = training::describe(&report);
                json["history"] = json!(report.points().collect::<Vec<_>>());
                console.result(&json, || summary(&report))
            }
        }
    }
}

impl Deploy {
    fn run(self, console: Console) -> Result<(), Error> {
        let steward = self.trusting.steward()?;
        let ordered =
            Request::from(self.recipe).order(steward.service(&self.name)?.name().as_ref())?;
        console::note_key(&ordered.key_path, ordered.key_is_new);
        let offer = Offer {
            name: &self.name,
            models: std::slice::from_ref(&ordered.order),
            key: Some(&ordered.key_path),
            measurements: self.measurements,
            is_run: true,
            ..Offer::default()
        };
        let deployment = roles::block_on(steward.deploy(offer))?.deployment;
        let files: Vec<_> = [&ordered.order]
            .into_iter()
            .chain(&ordered.files)
            .map(|path| path.to_string_lossy())
            .collect();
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
        let output = self.output.unwrap_or_else(|| self.means.state.join(Attested::OUTPUT));
        let (prover, host) = (self.enclosure.enter()?, self.means.host(output.clone())?);
        let run =
            roles::block_on(async { Ok(Attested::fetch(prover, self.keys, self.service).await?) })?;
        let (steps, output) =
            (run.run(&Folders(vec![self.files]), host)?, output.to_string_lossy());
        console.result(&json!({"steps": steps, "sealed": output}), || output.to_string())
    }
}
