//! The options of the commands that run in an enclave.

use std::sync::Arc;

use clap::Args;
use cloister_attest::{Measurement, Platform};
use cloister_client::SIMULATION_WARNING;
use cloister_owner::Error;
use cloister_platform::process;
use cloister_platform::simulated::Simulated;
use cloister_protocol::{AttestationContext, Prover};

#[derive(Args)]
pub struct ServerArgs {
    #[command(flatten)]
    pub enclosure: EnclaveArgs,
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: String,
}

#[derive(Args)]
pub struct EnclaveArgs {
    /// The TEE that this runs in: sgx, tdx, snp, nitro or cca. `simulated` protects nothing, and
    /// `simulated:HEX` pretends to have that measurement
    #[arg(long, value_name = "PLATFORM", value_parser = platform)]
    platform: (Platform, Option<Measurement>),
    /// The URL of `cloister collateral`. SGX, TDX and SEV-SNP need it
    #[arg(long, value_name = "URL")]
    pub collateral: Option<String>,
    /// Write the log as one JSON object on each line
    #[arg(long)]
    pub json_logs: bool,
}

fn platform(text: &str) -> Result<(Platform, Option<Measurement>), String> {
    match text.split_once(':') {
        Some(("simulated", _)) => Ok((Platform::Simulated, Some(text.parse()?))),
        _ => Ok((text.parse()?, None)),
    }
}

impl EnclaveArgs {
    pub fn is_simulated(&self) -> bool {
        self.platform.0 == Platform::Simulated
    }

    /// The flags that give another process the same settings.
    pub fn flags(&self) -> Vec<String> {
        let platform =
            self.platform.1.as_ref().map_or(self.platform.0.to_string(), ToString::to_string);
        let collateral = self.collateral.iter().map(|url| format!("--collateral={url}"));
        [format!("--platform={platform}")]
            .into_iter()
            .chain(collateral)
            .chain(self.json_logs.then(|| "--json-logs".into()))
            .collect()
    }

    /// Opens the platform and readies the process for holding secrets.
    pub fn enter(&self) -> Result<Prover, Error> {
        process::log_to(std::io::stderr(), self.json_logs);
        process::keep_secrets();
        let enclave = match self.platform.clone() {
            (Platform::Simulated, pretended) => Arc::new(Simulated::new(pretended)),
            (hardware, _) => {
                cloister_platform::open(hardware).map_err(cloister_protocol::Error::from)?
            }
        };
        if self.is_simulated() {
            tracing::warn!("{SIMULATION_WARNING}");
        }
        Ok(Prover::new(enclave, AttestationContext::default(), self.collateral.as_deref())?)
    }
}
