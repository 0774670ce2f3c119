//! What every process that holds secrets does at its start.

use std::io::{self, Write};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// One each for opening a model, calling the platform, resolving a host name, and writing the audit
/// log or finding a connection's user. Each has a stack, which the memory limit has to cover.
const BLOCKING_THREADS: usize = 4;
const MOST_FILES: u64 = 1 << 16;

/// Hides the messages of panics and turns off core dumps, since either could carry a secret to the
/// host.
pub fn keep_secrets() {
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let _ = writeln!(io::stderr(), "error: an internal fault at {place}; please report it");
    }));
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}

/// Allows as many open files as the hard limit does. Linux starts a process with 1,024, which is
/// fewer than a key service's connections.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    // Only root may raise the hard limit, which is 4,096 for a VM's first process.
    let wide = Some(limit.maximum.unwrap_or(0).max(MOST_FILES));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: wide, maximum: wide })
        .or_else(|_| setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }));
}

/// Makes allocation fail beyond `bytes` of writable memory. It never raises an existing limit.
pub fn limit_memory(bytes: usize) {
    let old = getrlimit(Resource::Data);
    let current = Some(old.current.unwrap_or(u64::MAX).min(bytes as u64));
    let _ = setrlimit(Resource::Data, Rlimit { current, ..old });
}

/// Sends the log to `writer`, as text or as a JSON object on each line.
pub fn log_to(writer: impl Write + Send + 'static, as_json: bool) {
    let log =
        tracing_subscriber::fmt().with_writer(std::sync::Mutex::new(writer)).with_target(false);
    let _ = if as_json { log.json().flatten_event(true).try_init() } else { log.try_init() };
}

/// Runs `work` on this thread, and returns without waiting for tasks that it has spawned.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
    let done = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(done)
}

/// Catches SIGINT and SIGTERM from now on. The future ends when one has come.
pub fn stopped() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
