//! Long work that Ctrl-C can end.
//!
//! Python runs a signal's handler only between its own instructions, so a call looks for signals at
//! short intervals. Work on the network is a future, which is dropped. Work that computes has a
//! thread of its own, so that the call returns promptly whatever it is in the middle of.

use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use cloister_client::ErrorKind;
use cloister_owner::Error;
use cloister_vault::cancel::Token;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::errors::Failure;

/// How soon Ctrl-C is noticed.
const POLL: Duration = Duration::from_millis(50);
/// How long a call waits for cancelled work to end. After that the work ends in the background, and
/// still commits no file.
const GRACE: Duration = Duration::from_millis(500);
/// The worker thread's stack, which is as large as a main thread's usually is.
const STACK_BYTES: usize = 8 << 20;

/// Creates a runtime that starts no threads, except to look up host names.
pub fn runtime() -> Result<Runtime, Error> {
    Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Error::new(ErrorKind::System, error))
}

/// Awaits `work` without the GIL, until it is done or a signal's handler raises.
pub fn wait<T: Send, E: Into<Failure> + Send>(
    py: Python,
    work: impl Future<Output = Result<T, E>> + Send,
) -> Result<T, Failure> {
    let runtime = runtime()?;
    let done = wait_on(py, &runtime, work);
    // Dropping it would wait for a name server.
    runtime.shutdown_background();
    done
}

/// Like [`wait`], on a runtime that keeps connections open between calls.
pub fn wait_on<T: Send, E: Into<Failure> + Send>(
    py: Python,
    runtime: &Runtime,
    work: impl Future<Output = Result<T, E>> + Send,
) -> Result<T, Failure> {
    let mut work = pin!(work);
    loop {
        // Handlers run outside the runtime, since they may call this package.
        let poll = || runtime.block_on(async { tokio::time::timeout(POLL, &mut work).await });
        if let Ok(done) = py.detach(poll) {
            return done.map_err(Into::into);
        }
        py.check_signals().map_err(Failure::Raised)?;
    }
}

/// Does `work` without the GIL, until it is done or a signal's handler raises.
pub fn compute<T: Send + 'static, E: Into<Failure> + Send + 'static>(
    py: Python,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Failure> {
    compute_and_report(py, |_: Sender<()>| work(), |()| Ok(()))
}

/// Like [`compute`], for work that sends events. `handle` receives them on the caller's thread, and
/// an exception from it cancels the work.
pub fn compute_and_report<Event, T, E>(
    py: Python,
    work: impl FnOnce(Sender<Event>) -> Result<T, E> + Send + 'static,
    mut handle: impl FnMut(Event) -> PyResult<()>,
) -> Result<T, Failure>
where
    Event: Send + 'static,
    T: Send + 'static,
    E: Into<Failure> + Send + 'static,
{
    let (token, (sender, mut events)) = (Token::default(), mpsc::channel());
    let own = token.clone();
    let thread = std::thread::Builder::new().name("cloister".into()).stack_size(STACK_BYTES);
    let thread = thread.spawn(move || {
        own.bind_thread();
        // The channel closes when the work has ended, and no sooner.
        work(sender.clone())
    });
    let thread = thread.map_err(|error| {
        Error::new(ErrorKind::System, format!("cannot start a thread: {error}"))
    })?;
    let raised = loop {
        let handled = match receive(py, &mut events, POLL) {
            Ok(event) => py.check_signals().and_then(|()| handle(event)),
            Err(RecvTimeoutError::Timeout) => py.check_signals(),
            Err(RecvTimeoutError::Disconnected) => {
                let done = py.detach(|| thread.join());
                return done.unwrap_or_else(|panic| resume_unwind(panic)).map_err(Into::into);
            }
        };
        if let Err(raised) = handled {
            break raised;
        }
    };
    token.cancel();
    let end = Instant::now() + GRACE;
    while receive(py, &mut events, end.saturating_duration_since(Instant::now())).is_ok() {}
    Err(Failure::Raised(raised))
}

fn receive<Event: Send>(
    py: Python,
    events: &mut Receiver<Event>,
    limit: Duration,
) -> Result<Event, RecvTimeoutError> {
    py.detach(move || events.recv_timeout(limit))
}
