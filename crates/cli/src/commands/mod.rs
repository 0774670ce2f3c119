//! One file for each command.

pub mod deploy;
pub mod dev;
pub mod infer;
pub mod init;
pub mod keys;
pub mod plan;
pub mod run;
pub mod seal;
pub mod serve;
pub mod unseal;
pub mod verify;

mod profile;
mod request;
