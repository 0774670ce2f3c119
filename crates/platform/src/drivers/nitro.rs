//! AWS Nitro Enclaves, through the Nitro Secure Module. It has no key to seal with.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::SystemTime;

pub use aws_nitro_enclaves_nsm_api::api::{self, Request, Response};
use aws_nitro_enclaves_nsm_api::driver::nsm_process_request;
use cloister_attest::nitro::stated_time;
use cloister_attest::{Evidence, Platform, ReportData};

use super::{Driver, Launcher};
use crate::files::failed;
use crate::{Enclave, Error, Sealer};

pub(super) const DRIVER: Driver = Driver {
    platform: Platform::Nitro,
    host_indicator: Some("/dev/nitro_enclaves"),
    prepare: || {},
    open: || Ok(Arc::new(Nitro(Device::open()?))),
    // This is `nitro-cli`, on the parent instance.
    launcher: Some(Launcher { device: DEVICE, cid: 3, port: 9000, ready: 0xb7 }),
};

const DEVICE: &str = "/dev/nsm";

/// The Nitro Secure Module, which a mock can replace.
pub trait SecureModule: Send + Sync {
    /// Sends one request, and waits for the response.
    fn process(&self, request: Request) -> Response;
}

/// The real module.
struct Device(File);

/// A Nitro enclave.
pub struct Nitro<M>(pub M);

impl Device {
    fn open() -> Result<Self, Error> {
        let file = File::options().read(true).write(true).open(DEVICE);
        file.map(Self)
            .map_err(|error| failed("open", DEVICE.as_ref())(error).absent(Platform::Nitro))
    }
}

impl SecureModule for Device {
    fn process(&self, request: Request) -> Response {
        nsm_process_request(self.0.as_raw_fd(), request)
    }
}

impl<M: SecureModule> Enclave for Nitro<M> {
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error> {
        let user_data = Some(data.to_vec().into());
        match self.0.process(Request::Attestation { user_data, nonce: None, public_key: None }) {
            Response::Attestation { document } => Ok(Evidence::new(Platform::Nitro, document)),
            other => Err(Error::Device(format!("{DEVICE} answered {other:?}"))),
        }
    }

    fn sealer(&self) -> Option<&dyn Sealer> {
        None
    }

    fn time(&self) -> Option<SystemTime> {
        stated_time(&self.evidence(&[0; 64]).ok()?.report)
    }
}
