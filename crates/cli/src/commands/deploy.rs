use std::path::PathBuf;

use cloister_attest::Measurement;
use cloister_owner::Error;
use cloister_owner::services::{ModelFile, Offer, Recovery};

use super::services;
use crate::arguments::{KeyFile, ServiceFlags, Trusting};
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    /// The service's name. A backup owner writes its whole ID
    service: String,
    /// All of its models, each named after its file unless NAME= comes first
    #[arg(required = true, value_name = "[NAME=]SEALED")]
    models: Vec<PathBuf>,
    /// Take this model out of service
    #[arg(long, value_name = "MODEL")]
    drop: Vec<String>,
    /// Code that may serve. The list stays until it is set again [at first: all that the trust
    /// file lists for the role serve]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
    /// For an upgrade that adds measurements: the old code keeps its identity until it is dropped,
    /// so that stock clients lose no server
    #[arg(long, conflicts_with = "anew")]
    overlap: bool,
    /// Keep this many earlier versions of each model in service too
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep: usize,
    /// Let anyone call it, not only its owners and invited clients
    #[arg(long)]
    public: bool,
    #[command(flatten)]
    terms: ServiceFlags,
    /// Accept a key service that has lost its state or was rolled back, and pin it. Only the
    /// clients and the backup owner that are named come back
    #[arg(long)]
    recover: bool,
    /// With --recover: restore this client, whose token then works as before
    #[arg(long = "client", value_name = "NAME", requires = "recover")]
    clients: Vec<String>,
    /// Go on from the newest deployment that was seen here, with its clients, even if the key
    /// service was rolled back or says that the service has moved. The service gets a new identity
    #[arg(long)]
    anew: bool,
    #[command(flatten)]
    key: KeyFile,
    #[command(flatten)]
    trusting: Trusting,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let mut steward = self.trusting.steward()?;
        steward.recovery = self.recover.then_some(Recovery { clients: self.clients });
        let offer = Offer {
            name: &self.service,
            models: self.models.into_iter().map(ModelFile::parse).collect(),
            drop: Some(self.drop),
            key: self.key.key.as_deref(),
            measurements: self.measurements,
            settings: self.terms.settings(Some(self.public)),
            anew: self.anew,
            overlap: self.overlap,
            keep: self.keep,
            is_run: false,
        };
        let deployment = roles::block_on(steward.deploy(offer))?.deployment;
        console::note(format_args!(
            "deployed version {}, {}. Running servers take it up; start others with this --service:",
            deployment.version,
            services::audience(&deployment),
        ));
        console.result(&services::describe(&deployment), || deployment.service.to_string())
    }
}
