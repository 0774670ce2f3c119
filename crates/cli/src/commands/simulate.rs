use std::path::PathBuf;
use std::sync::Arc;

use cloister_attest::{Measurement, Platform};
use cloister_client::{ErrorKind, SIMULATION_WARNING};
use cloister_owner::Error;
use cloister_platform::epc::BounceBuffered;
use cloister_platform::process;
use cloister_platform::simulated::Simulated;
use cloister_protocol::{AttestationContext, Prover};
use cloister_roles::{Failure, job, keys, serve, train};
use cloister_vault::FolderStore;

use crate::paging::{self, EpcArgs};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The role to run
    role: Role,
    /// The enclave's settings file
    settings: PathBuf,
    /// Pretend to have this measurement
    #[arg(long, value_name = "simulated:HEX")]
    measurement: Option<Measurement>,
    #[command(flatten)]
    paging: EpcArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    Serve,
    Keys,
    Train,
    Job,
}

impl Args {
    pub fn run(self) -> Result<(), Error> {
        if self.measurement.as_ref().is_some_and(|code| code.platform() != Platform::Simulated) {
            return Err(Error::input("it can only pretend to be simulated code"));
        } else if self.role != Role::Serve && self.paging.flags().is_some() {
            return Err(Error::input("--epc is for a server"));
        }
        let (settings, _) = runtime::load_settings(&self.settings)?;
        process::log_to(std::io::stderr(), settings.json_logs);
        process::keep_secrets();
        tracing::warn!("{SIMULATION_WARNING}");
        let enclave = Arc::new(Simulated::new(self.measurement));
        let prover =
            Prover::new(enclave, AttestationContext::default(), settings.collateral.as_deref())?;
        let (wrong, settings) = (|failure: Failure| Error::input(failure), &settings);
        runtime::block_on(async {
            let done = match self.role {
                Role::Keys => keys::Role::of(settings).map_err(wrong)?.run(prover, settings).await,
                Role::Train => {
                    train::Role::of(settings).map_err(wrong)?.run(prover, settings).await
                }
                Role::Job => job::Role::of(settings).map_err(wrong)?.run(prover, settings).await,
                Role::Serve => {
                    let mut role = serve::Role::of(settings).map_err(wrong)?;
                    if let Some(epc) = self.paging.join(true, serve::NAME)? {
                        let shelf =
                            Arc::new(BounceBuffered(FolderStore(vec![role.models.clone()])));
                        role.emulation = Some((paging::memory(epc), shelf));
                    }
                    role.run(prover, settings).await
                }
            };
            done.map_err(|failure| Error::new(ErrorKind::System, failure))
        })
    }
}
