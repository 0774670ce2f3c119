//! Arm CCA: a realm's tokens through configfs-tsm. It has no sealing key.

use std::sync::Arc;

use cloister_attest::{Evidence, Platform, ReportData};

use super::Driver;
use super::tsm::Entry;
use crate::{Enclave, Error, KernelFiles, PseudoFiles, Sealer};

pub(super) const DRIVER: Driver = Driver {
    platform: Platform::Cca,
    // KVM says only through an ioctl whether it can start realms.
    host_indicator: None,
    prepare: || {},
    open: || Ok(Arc::new(Cca::open(KernelFiles)?)),
    launcher: None,
};

/// A realm.
pub struct Cca<F>(F);

impl<F: PseudoFiles> Cca<F> {
    /// Checks that configfs-tsm is there, and that its reports come from a realm.
    pub fn open(files: F) -> Result<Self, Error> {
        Entry::check_provider(&files, Platform::Cca, "arm_cca_guest")?;
        Ok(Self(files))
    }
}

impl<F: PseudoFiles> Enclave for Cca<F> {
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error> {
        Ok(Evidence::new(Platform::Cca, Entry::create(&self.0)?.report(data)?))
    }

    fn sealer(&self) -> Option<&dyn Sealer> {
        None
    }
}
