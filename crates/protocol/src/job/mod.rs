//! Jobs and functions: their policies, their messages, and the client that calls a job instance.

mod client;
pub mod compiler;
mod error;
mod exit;
pub mod function;
pub mod messages;
pub mod policy;
pub mod unroll;

pub use client::{Instance, Session, exchange, wrong_server};
pub use error::Error;
pub use exit::{Exit, Outcome};
pub use policy::Policy;

/// The block size of a job's file system, in bytes. A file counts against its quota in whole
/// blocks.
pub const BLOCK: usize = 4096;
