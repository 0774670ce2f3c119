//! What the long-running commands share: a runtime, a listener, logs and stopping.

use std::sync::Arc;

use clap::Args;
use cloister_attest::Platform;
use cloister_client::{Error, Kind};
use cloister_platform::Enclave;
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::console;

#[derive(Args)]
pub struct Hosting {
    /// The kind of enclave. This release has only `simulated`, which protects nothing;
    /// `simulated:HEX` pretends to be other code
    #[arg(long, value_name = "PLATFORM")]
    platform: String,
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: String,
}

impl Hosting {
    /// Opens the platform and readies the process for holding secrets.
    pub fn enter(&self) -> Result<Arc<dyn Enclave>, Error> {
        let _ =
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).try_init();
        // A panic's message or a core file could carry a secret to the host.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            console::note(format_args!("error: an internal fault at {place}; please report it"));
        }));
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        enclave(&self.platform)
    }
}

pub fn enclave(platform: &str) -> Result<Arc<dyn Enclave>, Error> {
    let enclave = cloister_platform::open(platform).map_err(Error::input)?;
    console::warn_if_simulated(enclave.measurement().platform() == Platform::Simulated);
    Ok(enclave)
}

fn system(action: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::new(Kind::System, format!("cannot {action}: {error}"))
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    // Each thread has a stack, which the memory promise has to cover.
    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(2).enable_all().build();
    let runtime = runtime.map_err(system("start"))?;
    let done = runtime.block_on(work);
    runtime.shutdown_background();
    done
}

/// Also returns the URL that it can be reached at.
pub async fn listen(address: &str) -> Result<(TcpListener, String), Error> {
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.into() };
    let listener = TcpListener::bind(&full).await.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => {
            Error::input(format!("{address:?} is not an address like 127.0.0.1:8443"))
        }
        _ => system(&format!("listen on {address}"))(error),
    })?;
    let bound = listener.local_addr().map_err(system("listen"))?;
    Ok((listener, format!("https://{bound}")))
}

/// Catches SIGINT and SIGTERM from now on. The future ends when one has come.
pub fn stopped() -> Result<impl Future<Output = ()>, Error> {
    let catch = |kind| signal(kind).map_err(system("catch signals"));
    let (mut interrupt, mut terminate) =
        (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Calls `announce` once a signal would stop the process cleanly, then drives `serving`.
pub async fn until_stopped<E: Into<Error>>(
    serving: impl Future<Output = E>,
    announce: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let stopped = stopped()?;
    announce()?;
    tokio::select! {
        error = serving => Err(error.into()),
        () = stopped => Ok(()),
    }
}
