//! Wasm programs that run on several parties' files, under one policy.
//!
//! ```text
//! party ── client ══ TLS ══ server ── job ──▶ files ◀── wasi, native ◀── sandbox
//!          attests          knows     checks  in        with the         compiles and
//!          first            the key   rights  memory    program's rights limits it
//! ```

mod client;
mod compiler;
mod error;
mod files;
pub mod function;
mod job;
mod native;
pub mod policy;
pub mod protocol;
mod sandbox;
mod server;
mod unroll;
mod wasi;

pub use client::{Instance, Session, exchange, foreign};
pub use error::Error;
pub use job::{Caller, Download, Job, Rehearsal, Upload};
pub use policy::Policy;
pub use sandbox::{Bounds, Exit, Outcome};
pub use server::Server;

/// After a panic, the files are rolled back, and nothing else that a lock guards is half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
