//! What the long-running commands share: an async runtime, the log, listening and stopping.

use std::convert::Infallible;
use std::path::Path;

use cloister_client::ErrorKind;
use cloister_net::{Listener, Network};
use cloister_owner::Error;
use cloister_platform::{Settings, process};

pub fn log() {
    process::log_to(std::io::stderr(), false);
}

pub fn system(action: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::new(ErrorKind::System, format!("cannot {action}: {error}"))
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    process::block_on(work).map_err(system("start"))?
}

/// Listens on `address`, and also returns the listener's URL.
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

/// Reads an enclave's settings file, and also returns its text.
pub fn load_settings(path: &Path) -> Result<(Settings, String), Error> {
    let text = cloister_text::read_text(path, Settings::MAX_BYTES, Settings::FILE)?;
    Ok((Settings::from_file(&text, path)?, text))
}
