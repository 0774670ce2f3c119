//! What an enclave asks of the machine that it runs on: evidence, a key to seal with, and a way to
//! its files.
//!
//! Each TEE has a driver under `drivers/`, and a Cargo feature that builds it. A driver reaches its
//! device through a small trait, so that a mock can stand in for the device.

#![warn(missing_docs)]

#[cfg(feature = "cloud")]
pub mod cloud;
pub mod code;
mod drivers;
#[cfg(feature = "simulated")]
pub mod epc;
#[allow(dead_code, reason = "a build may lack the drivers that use a helper")]
mod files;
#[cfg(all(feature = "sgx", target_arch = "x86_64"))]
pub mod mapped;
pub mod process;
pub mod relay;
mod settings;
pub mod storage;
#[cfg(feature = "cloud")]
pub mod tpm;

use std::path::PathBuf;

use cloister_attest::{Evidence, Platform, ReportData};
use cloister_vault::{BlobStore, FolderStore, Key};
pub use drivers::*;
pub use files::{KernelFiles, PseudoFiles};
pub use settings::{Origin, Settings};

/// Why a driver cannot give evidence or a key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The process does not run in this kind of TEE.
    #[error("this is not an enclave of {platform}: {cause}; `cloister doctor` says what is here")]
    Absent {
        /// The TEE that was looked for.
        platform: Platform,
        /// What shows that it is not there.
        cause: String,
    },
    /// The TEE is there, but its device failed.
    #[error("the platform failed: {0}")]
    Device(String),
}

/// A driver for the TEE that this process runs in. Its calls may block.
pub trait Enclave: Send + Sync {
    /// Asks the TEE for a signed report that carries `data`. The result has only the collateral
    /// that the platform itself hands out.
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error>;

    /// The source of sealing keys, or `None` on a platform that has none.
    fn sealer(&self) -> Option<&dyn Sealer>;

    /// The platform's own time, where the VM's clock drifts and nothing else corrects it.
    fn time(&self) -> Option<std::time::SystemTime> {
        None
    }

    /// The sealed files in a local `folder`, read in the way that suits this TEE.
    fn folder(&self, folder: PathBuf) -> Box<dyn BlobStore> {
        Box::new(FolderStore(vec![folder]))
    }
}

/// The firmware version that a sealing key is tied to, in the platform's own encoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FirmwareVersion(pub u64);

/// Derives keys with which an enclave can encrypt data for its own later use.
pub trait Sealer: Send + Sync {
    /// The newest version that can be sealed to. Older firmware cannot derive that version's key,
    /// and later firmware still can.
    fn generation(&self) -> Result<FirmwareVersion, Error> {
        Ok(FirmwareVersion::default())
    }

    /// Derives a key that only the same code on the same chip can derive again.
    fn key(&self, generation: FirmwareVersion) -> Result<Key, Error>;
}

/// Ignores poisoning, since a panic cannot leave what these locks guard half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
