mod control;
mod monitor;
mod profile;
mod settings;
mod stress;
mod sync;

use std::ffi::OsString;

use cloister_owner::Error;

use crate::console::Console;
use crate::runtime;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Serve this node's EPC size, paging rate and enclaves as metrics
    Monitor(monitor::Args),
    /// Find the paging rate at which a service misses its latency objective
    Profile(Box<profile::Args>),
    /// Drain servers whose nodes are paging, and tell an autoscaler how many servers are needed
    Control(control::Args),
    /// In a server's pod: open its readiness gate, unless a live controller is keeping it closed
    Gate {
        /// The pod's name
        pod: String,
    },
    /// Copy the sealed files in a bucket to a folder
    Sync(sync::Args),
    /// Add S3 credentials from the environment to an enclave's settings file
    Settings(settings::Args),
    /// Act as a foreign enclave that competes for an emulated EPC, by touching memory in a loop
    Stress(stress::Args),
}

impl Args {
    pub fn run(self, console: Console, itself: Vec<OsString>) -> Result<(), Error> {
        match self {
            Self::Monitor(args) => args.run(console),
            Self::Profile(args) => args.run(console, itself),
            Self::Control(args) => args.run(console),
            Self::Gate { pod } => {
                runtime::log();
                runtime::block_on(runtime::unless_stopped(cloister_fleet::control::keep_open(&pod)))
            }
            Self::Sync(args) => args.run(console),
            Self::Settings(args) => args.run(console),
            Self::Stress(args) => args.run(console),
        }
    }
}
