//! The list of drivers. Each TEE has a Cargo feature, a module here, and a line in [`DRIVERS`]. A
//! cloud's driver is not in that list, since only its image may open it: `cloud` lists those.

#[cfg(feature = "aws")]
pub mod aws;
#[cfg(feature = "azure")]
pub mod azure;
#[cfg(feature = "cca")]
pub mod cca;
#[cfg(feature = "gcp")]
pub mod gcp;
#[cfg(feature = "sgx")]
pub mod gramine;
#[cfg(feature = "nitro")]
pub mod nitro;
#[cfg(feature = "simulated")]
pub mod simulated;
#[cfg(feature = "snp")]
pub mod snp;
#[cfg(feature = "tdx")]
pub mod tdx;
#[cfg(feature = "tsm")]
mod tsm;

use std::path::Path;
use std::sync::Arc;

use cloister_attest::Platform;

use crate::{Enclave, Error};

/// The drivers of this build, in the order in which [`detect`] tries them. The simulator is never
/// among them, whatever the features.
const DRIVERS: &[Driver] = &[
    #[cfg(feature = "sgx")]
    gramine::DRIVER,
    #[cfg(feature = "nitro")]
    nitro::DRIVER,
    #[cfg(feature = "snp")]
    snp::DRIVER,
    #[cfg(feature = "tdx")]
    tdx::DRIVER,
    #[cfg(feature = "cca")]
    cca::DRIVER,
];

/// Everything that is particular to running on one TEE.
struct Driver {
    platform: Platform,
    /// See [`host_indicator`].
    host_indicator: Option<&'static str>,
    /// Sets up what `open` needs. Only [`detect`] calls it, so it may change the machine.
    prepare: fn(),
    /// Fails with [`Error::Absent`] if the process does not run in this TEE.
    open: fn() -> Result<Arc<dyn Enclave>, Error>,
    launcher: Option<Launcher>,
}

/// A program that starts a VM, and waits on vsock to hear that it has booted.
#[derive(Clone, Copy)]
pub struct Launcher {
    /// A device that only VMs started by this launcher have.
    device: &'static str,
    /// The vsock context ID of the launcher's machine, where the relay runs too.
    pub cid: u32,
    /// The vsock port on which it waits.
    pub port: u32,
    /// The byte that it waits for, and then sends back.
    pub ready: u8,
}

/// Opens the driver of `platform`. It never opens the simulator.
pub fn open(platform: Platform) -> Result<Arc<dyn Enclave>, Error> {
    let cause = match platform {
        Platform::Simulated => "the simulator is not hardware",
        _ if !cfg!(target_os = "linux") => "enclaves need Linux",
        _ if platform.is_cloud() => "only an image from `deploy/disk.py` runs there",
        _ => "this program is built without its driver",
    };
    (driver(platform).ok_or_else(|| Error::Absent { platform, cause: cause.into() })?.open)()
}

/// Opens the driver of whichever TEE this program runs in.
pub fn detect() -> Result<Arc<dyn Enclave>, Error> {
    DRIVERS.iter().for_each(|driver| (driver.prepare)());
    DRIVERS.iter().find_map(|driver| (driver.open)().ok()).ok_or_else(|| {
        let built = Platform::HARDWARE.iter().filter(|platform| driver(**platform).is_some());
        let titles = match &Vec::from_iter(built.map(|platform| platform.title()))[..] {
            [first @ .., last] if !first.is_empty() => format!("{} or {last}", first.join(", ")),
            only => only.concat(),
        };
        Error::Device(format!("this is not an enclave of {titles}; start its image in one"))
    })
}

/// The file that shows whether a machine can start enclaves of `platform`: a device that must
/// exist, or a kernel parameter that must be on. `None` if there is none, or if this build lacks
/// the driver.
pub fn host_indicator(platform: Platform) -> Option<&'static str> {
    driver(platform)?.host_indicator
}

/// The launcher that waits for this VM to boot, if there is one.
pub fn launcher() -> Option<Launcher> {
    let mut launchers = DRIVERS.iter().filter_map(|driver| driver.launcher);
    launchers.find(|launcher| Path::new(launcher.device).exists())
}

fn driver(platform: Platform) -> Option<&'static Driver> {
    DRIVERS.iter().find(|driver| driver.platform == platform)
}
