//! Jobs and functions: their policies, their messages, and a party's calls to an instance.

mod client;
pub mod compiler;
mod error;
mod exit;
pub mod function;
pub mod messages;
pub mod policy;
pub mod unroll;

pub use client::{Instance, Session, exchange, foreign};
pub use error::Error;
pub use exit::{Exit, Outcome};
pub use policy::Policy;

/// The bytes in which a job's files take memory, and count against its quota.
pub const BLOCK: usize = 4096;
