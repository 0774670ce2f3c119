//! What an owner does on their own machine: sealing, deploying, and running or training locally.

#![warn(missing_docs)]

pub mod audit;
pub mod data;
mod error;
mod identity;
pub mod jobs;
pub mod local;
pub mod rekey;
pub mod services;
pub mod text;
pub mod training;
pub mod unseal;

pub use error::Error;
pub use identity::SourceFiles;
