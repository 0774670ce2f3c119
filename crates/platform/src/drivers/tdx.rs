//! Intel TDX: quotes through configfs-tsm. It has no sealing key.

use std::sync::Arc;

use cloister_attest::{Evidence, Platform, ReportData};

use super::Driver;
use super::tsm::{Entry, mount_configfs};
use crate::{Enclave, Error, KernelFiles, PseudoFiles, Sealer};

pub(super) const DRIVER: Driver = Driver {
    platform: Platform::Tdx,
    host_indicator: Some("/sys/module/kvm_intel/parameters/tdx"),
    prepare: || mount_configfs("tdx_guest"),
    open: || Ok(Arc::new(Tdx::open(KernelFiles)?)),
    launcher: None,
};

/// A TDX guest.
pub struct Tdx<F>(F);

impl<F: PseudoFiles> Tdx<F> {
    /// Checks that configfs-tsm is there, and that its reports come from TDX.
    pub fn open(files: F) -> Result<Self, Error> {
        Entry::check_provider(&files, Platform::Tdx, "tdx_guest")?;
        Ok(Self(files))
    }
}

impl<F: PseudoFiles> Enclave for Tdx<F> {
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error> {
        let report = Entry::create(&self.0)?.report(data)?;
        if report.is_empty() {
            let problem = "the quote is empty; the host must run Intel's quote generation service";
            return Err(Error::Device(problem.into()));
        }
        Ok(Evidence::new(Platform::Tdx, report))
    }

    fn sealer(&self) -> Option<&dyn Sealer> {
        None
    }
}
