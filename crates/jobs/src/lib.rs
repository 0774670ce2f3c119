//! Wasm programs that run on several parties' files, under one policy.
//!
//! Each module uses only those below it:
//!
//! - `server` serves one job over TLS, and identifies each party by its client certificate.
//! - `job` checks a party's permissions, moves files in and out, and starts runs.
//! - `sandbox` compiles a program with Wasmtime, and runs it within the policy's limits.
//! - `native` lets a program call Cloister's own inference and training.
//! - `wasi` implements WASI, with the program's permissions.
//! - `abi` gives host functions checked access to a program's memory.
//! - `files` is the file system, which lives in memory.

#![warn(missing_docs)]

mod abi;
mod files;
mod job;
mod native;
mod sandbox;
mod server;
mod wasi;

pub use job::{Download, Job, LocalJob, Upload};
pub use sandbox::BoundsChecks;
pub use server::Server;

/// Locks `mutex` even if it is poisoned. After a panic the files are rolled back, and no other
/// locked state can be left half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
