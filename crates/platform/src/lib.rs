//! What an enclave asks of the machine that it runs on: evidence, a key to seal with, and a way to
//! its files.
//!
//! Each TEE has a driver under `drivers/`, and a Cargo feature that builds it. A driver reaches its
//! device through a small trait, so that a mock can stand in for the device.

#![warn(missing_docs)]

pub mod code;
mod drivers;
#[cfg(feature = "simulated")]
pub mod epc;
#[allow(dead_code, reason = "a build may lack the drivers that use a helper")]
mod files;
pub mod process;
pub mod relay;
mod settings;

use cloister_attest::{Evidence, Platform, ReportData};
use cloister_vault::Key;
pub use drivers::*;
pub use files::{Files, Kernel};
pub use settings::{S3Settings, Settings};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this is not an enclave of {platform}: {cause}; `cloister doctor` says what is here")]
    Absent { platform: Platform, cause: String },
    #[error("the platform failed: {0}")]
    Device(String),
}

/// Its calls may block.
pub trait Enclave: Send + Sync {
    /// With such collateral as the platform itself hands out.
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error>;

    /// `None` on a platform that cannot seal.
    fn sealer(&self) -> Option<&dyn Sealer>;
}

/// The state of the firmware that a sealing key is tied to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(pub u64);

pub trait Sealer: Send + Sync {
    /// The newest one. Older firmware cannot get its key, and later firmware still can.
    fn generation(&self) -> Result<Generation, Error> {
        Ok(Generation::default())
    }

    /// A key that only the same code on the same chip can get again.
    fn key(&self, generation: Generation) -> Result<Key, Error>;
}

/// A panic cannot leave what these locks guard half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
