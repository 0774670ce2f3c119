use std::path::PathBuf;

use cloister_attest::Measurement;
use cloister_owner::Error;
use cloister_owner::services::{DeployOptions, ModelFile, Recovery};

use super::services;
use crate::arguments::{KeyArgs, ServiceArgs, TrustArgs, WaitArgs};
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The service's name. A backup owner gives its full ID
    service: String,
    /// All of the service's sealed models. Each is named after its file, unless NAME= comes first
    #[arg(required = true, value_name = "[NAME=]SEALED")]
    models: Vec<PathBuf>,
    /// Remove this model from the service
    #[arg(long, value_name = "MODEL")]
    drop: Vec<String>,
    /// The code that may serve the models [default: unchanged, or for a new service all that the
    /// trust file lists for the role serve]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
    /// For an upgrade that adds measurements: the old code keeps its certificate authority (CA)
    /// until it is dropped, so that stock clients can still reach the old servers
    #[arg(long, conflicts_with = "anew")]
    overlap: bool,
    /// Keep this many earlier versions of each model in service too. Clients call one as NAME@VERSION
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep: usize,
    /// Delete the keys of all files that are no longer deployed, so that no rollback can return to
    /// them. Use it after a key has leaked
    #[arg(long)]
    forget_earlier: bool,
    #[command(flatten)]
    wait_args: WaitArgs,
    /// Let anyone call the service, not only its owners and invited clients
    #[arg(long)]
    public: bool,
    #[command(flatten)]
    service_args: ServiceArgs,
    /// Accept a key service that has lost its state or was rolled back, and pin it. Only the
    /// clients named with --client and the backup owner named with --backup-owner are restored
    #[arg(long)]
    recover: bool,
    /// With --recover: restore this client, whose token then works as before
    #[arg(long = "client", value_name = "NAME", requires = "recover")]
    clients: Vec<String>,
    /// Continue from the newest deployment seen on this machine, with its clients, even if the key
    /// service was rolled back or says that the service has moved. The service gets a new
    /// certificate authority (CA)
    #[arg(long)]
    anew: bool,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    trust_args: TrustArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let mut owner_client = self.trust_args.owner_client()?;
        owner_client.recovery = self.recover.then_some(Recovery { clients: self.clients });
        owner_client.wait = self.wait_args.limit();
        let options = DeployOptions {
            name: &self.service,
            models: self.models.into_iter().map(ModelFile::parse).collect(),
            drop: Some(self.drop),
            key: self.key.key.as_deref(),
            measurements: self.measurements,
            settings: self.service_args.settings(Some(self.public)),
            anew: self.anew,
            overlap: self.overlap,
            keep: self.keep,
            forget: self.forget_earlier,
            is_run: false,
        };
        let deployment = runtime::block_on(owner_client.deploy(options))?.deployment;
        console::note(format_args!(
            "deployed version {}, {}. Running servers switch to it automatically. Start new ones with this --service:",
            deployment.version,
            services::audience(&deployment),
        ));
        console.result(&services::describe(&deployment), || deployment.service.to_string())
    }
}
