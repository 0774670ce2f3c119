//! Wasm programs that run on several parties' files, under one policy.
//!
//! ```text
//! party ── client ══ TLS ══ server ── job ──▶ files ◀── wasi, native ◀── sandbox
//!          attests          knows     checks  in        with the         compiles and
//!          first            the key   rights  memory    program's rights limits it
//! ```

mod files;
mod job;
mod native;
mod sandbox;
mod server;
mod wasi;

pub use job::{Caller, Download, Job, LocalJob, Upload};
pub use sandbox::Bounds;
pub use server::Server;

/// After a panic, the files are rolled back, and nothing else that a lock guards is half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
