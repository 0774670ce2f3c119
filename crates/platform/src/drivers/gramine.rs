//! SGX, through Gramine's `/dev/attestation`.

use std::path::Path;
use std::sync::{Arc, Mutex};

use cloister_attest::{Evidence, Platform, ReportData};
use cloister_vault::Key;
use zeroize::Zeroizing;

use super::Driver;
use crate::files::{failed, read, read_word};
use crate::{Enclave, Error, FirmwareVersion, KernelFiles, PseudoFiles, Sealer, lock};

pub(super) const DRIVER: Driver = Driver {
    platform: Platform::Sgx,
    host_indicator: Some("/dev/sgx_enclave"),
    prepare: || {},
    open: || Ok(Arc::new(Gramine::open(KernelFiles)?)),
    launcher: None,
};

const KIND: &str = "/dev/attestation/attestation_type";
const REPORT_DATA: &str = "/dev/attestation/user_report_data";
const QUOTE: &str = "/dev/attestation/quote";
/// This key depends on the measurement, the debug flag and the microcode's version.
const SEALING_KEY: &str = "/dev/attestation/keys/_sgx_mrenclave";

/// An SGX enclave under Gramine. The whole process shares one file of report data, so a lock is
/// held from writing it until the quote is read.
pub struct Gramine<F>(Mutex<F>);

impl<F: PseudoFiles> Gramine<F> {
    /// Checks that Gramine is there, and set up for DCAP attestation.
    pub fn open(files: F) -> Result<Self, Error> {
        let platform = Platform::Sgx;
        match read_word(&files, KIND.as_ref()).map_err(|error| error.absent(platform))?.as_str() {
            "dcap" => Ok(Self(Mutex::new(files))),
            other => {
                let cause = format!("Gramine's attestation is {other:?}, and must be \"dcap\"");
                Err(Error::Absent { platform, cause })
            }
        }
    }
}

impl<F: PseudoFiles> Enclave for Gramine<F> {
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error> {
        let (files, path) = (lock(&self.0), Path::new(REPORT_DATA));
        files.write(path, data).map_err(failed("write", path))?;
        let report = read(&*files, QUOTE.as_ref())?;
        Ok(Evidence::new(Platform::Sgx, report))
    }

    fn sealer(&self) -> Option<&dyn Sealer> {
        Some(self)
    }

    /// The two paths are those of `deploy/cloister.manifest.template`.
    #[cfg(target_arch = "x86_64")]
    fn folder(&self, folder: std::path::PathBuf) -> Box<dyn cloister_vault::BlobStore> {
        Box::new(crate::mapped::MappedFolder {
            files: cloister_vault::FolderStore(vec![folder]),
            mounted: "/host/models".into(),
            shared: "/mapped".into(),
        })
    }
}

impl<F: PseudoFiles> Sealer for Gramine<F> {
    fn key(&self, _: FirmwareVersion) -> Result<Key, Error> {
        let secret = Zeroizing::new(read(&*lock(&self.0), SEALING_KEY.as_ref())?);
        // Without SGX the file is empty, and reading it is no error.
        if secret.len() != 16 {
            return Err(Error::Device(format!("{SEALING_KEY} has {} bytes, not 16", secret.len())));
        }
        let mut padded = Zeroizing::new([0; 32]);
        padded[..16].copy_from_slice(&secret);
        Ok(Key::from_bytes(*padded).derive("cloister/sealing/v1/sgx", &[]))
    }
}
