//! One file for each command.

pub mod audit;
pub mod chat;
pub mod collateral;
pub mod data;
pub mod deploy;
pub mod dev;
pub mod doctor;
pub mod evidence;
#[cfg(feature = "cluster")]
pub mod fleet;
#[cfg(feature = "cluster")]
pub mod functions;
pub mod infer;
pub mod init;
#[cfg(feature = "sandbox")]
pub mod job;
pub mod keys;
pub mod load;
pub mod plan;
pub mod proxy;
pub mod receipt;
pub mod rekey;
pub mod relay;
pub mod run;
pub mod runs;
pub mod seal;
pub mod serve;
pub mod services;
#[cfg(feature = "sandbox")]
pub mod simulate;
pub mod train;
pub mod unseal;
pub mod verify;

mod history;
mod plan_chart;
mod plan_tokens;
mod profile;
mod prompt;
mod recipe;
mod request;
mod rows;
mod texts;
