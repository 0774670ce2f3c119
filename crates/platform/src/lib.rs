//! What an enclave asks of the machine that it runs on: evidence, a key to seal with, and a way to
//! its files.
//!
//! Each back end reaches its device through a small trait, so that a mock can stand in for it.

pub mod code;
#[cfg(feature = "simulated")]
pub mod epc;
mod files;
pub mod gramine;
pub mod nitro;
pub mod process;
pub mod relay;
mod settings;
#[cfg(feature = "simulated")]
pub mod simulated;
pub mod tsm;

use std::sync::Arc;

use cloister_attest::{Evidence, Platform, ReportData};
use cloister_vault::Key;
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

/// Opens the hardware. The simulator is not reached from here, whatever the features.
pub fn open(platform: Platform) -> Result<Arc<dyn Enclave>, Error> {
    Ok(match platform {
        Platform::Sgx => Arc::new(gramine::Gramine::open(Kernel)?),
        Platform::Tdx => Arc::new(tsm::Tdx::open(Kernel)?),
        Platform::Snp => Arc::new(tsm::Snp::open(Kernel, tsm::SevGuest)?),
        Platform::Nitro => Arc::new(nitro::Nitro(nitro::Device::open()?)),
        Platform::Simulated => {
            return Err(Error::Absent { platform, cause: "it is no hardware".into() });
        }
    })
}

/// Opens whichever TEE this program runs in.
pub fn detect() -> Result<Arc<dyn Enclave>, Error> {
    let hardware = [Platform::Sgx, Platform::Nitro, Platform::Snp, Platform::Tdx];
    hardware.into_iter().find_map(|platform| open(platform).ok()).ok_or_else(|| {
        Error::Device(
            "this is no enclave of SGX, TDX, SEV-SNP or Nitro; start its image in one".into(),
        )
    })
}

/// A panic cannot leave what these locks guard half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
