//! What the long-running commands share: a platform, a runtime, logs and stopping.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use cloister_attest::{Measurement, Platform};
use cloister_client::{Kind, SIMULATION_WARNING};
use cloister_net::{Listener, Network};
use cloister_owner::Error;
use cloister_platform::simulated::Simulated;
use cloister_platform::{Settings, process};
use cloister_protocol::{AttestationContext, Prover};

#[derive(Args)]
pub struct Hosting {
    #[command(flatten)]
    pub enclosure: Enclosure,
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: String,
}

#[derive(Args)]
pub struct Enclosure {
    /// The enclave that this runs in: sgx, tdx, snp or nitro. `simulated` protects nothing, and
    /// `simulated:HEX` pretends to be other code
    #[arg(long, value_name = "PLATFORM", value_parser = platform)]
    platform: (Platform, Option<Measurement>),
    /// Where `cloister collateral` runs; SGX, TDX and SEV-SNP need it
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

impl Enclosure {
    pub fn is_simulated(&self) -> bool {
        self.platform.0 == Platform::Simulated
    }

    /// The same choices as flags, for another process.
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

pub fn log() {
    process::log_to(std::io::stderr(), false);
}

pub fn system(action: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::new(Kind::System, format!("cannot {action}: {error}"))
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    process::block_on(work).map_err(system("start"))?
}

/// The same for work that can fail only as a client does.
pub fn block_on_client<T>(
    work: impl Future<Output = Result<T, cloister_client::Error>>,
) -> Result<T, Error> {
    block_on(async { Ok(work.await?) })
}

/// Also returns the URL that it can be reached at.
pub async fn listen(scheme: &str, address: &str) -> Result<(Listener, String), Error> {
    let listener = cloister_net::listen(&Network::Direct, address).await?;
    let url = format!("{scheme}://{}", listener.address);
    Ok((listener, url))
}

pub fn stopped() -> Result<impl Future<Output = ()>, Error> {
    process::stopped().map_err(system("catch signals"))
}

/// Drives `work`, which ends only by failing.
pub async fn unless_stopped(
    work: impl Future<Output = Result<Infallible, cloister_protocol::Error>>,
) -> Result<(), Error> {
    tokio::select! {
        failure = work => match failure? {},
        () = stopped()? => Ok(()),
    }
}

/// Calls `announce` once a signal would stop the process cleanly, then drives `serving`.
pub async fn until_stopped(
    serving: impl Future<Output = Infallible>,
    announce: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let stopped = stopped()?;
    announce()?;
    tokio::select! {
        never = serving => match never {},
        () = stopped => Ok(()),
    }
}

/// Reads an enclave's settings file. Also gives its text.
pub fn load_settings(path: &Path) -> Result<(Settings, String), Error> {
    let text = cloister_text::read_text(path, Settings::MAX_BYTES, Settings::FILE)?;
    Ok((Settings::from_file(&text, path)?, text))
}

/// Sorts a model server's failure by what its operator can do about it.
pub fn server_error(error: cloister_serve::Error) -> Error {
    use cloister_serve::Error as Server;
    let kind = match error {
        Server::Keys(error) => return error.into(),
        Server::Vault(error) => return error.into(),
        Server::Memory(error) => return error.into(),
        Server::Missing(_) | Server::Unrunnable(_) => Kind::Input,
        Server::NotDeployed { .. } => Kind::Integrity,
        Server::Budget { .. } => Kind::Budget,
        Server::Thread(_) => Kind::System,
    };
    Error::new(kind, error)
}
