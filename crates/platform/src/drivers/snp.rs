//! AMD SEV-SNP: reports through configfs-tsm, and a sealing key from the secure processor.

use std::sync::Arc;

use cloister_attest::{Evidence, Platform, ReportData};
use cloister_vault::Key;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
pub use sev::firmware::guest::DerivedKey;
use sev::firmware::guest::{Firmware, GuestFieldSelect};

use super::Driver;
use super::tsm::{Entry, mount_configfs};
use crate::files::read;
use crate::{Enclave, Error, FirmwareVersion, KernelFiles, PseudoFiles, Sealer};

pub(super) const DRIVER: Driver = Driver {
    platform: Platform::Snp,
    host_indicator: Some("/sys/module/kvm_amd/parameters/sev_snp"),
    prepare,
    open: || Ok(Arc::new(Snp::open(KernelFiles, SevGuest)?)),
    launcher: None,
};

/// The offset in a report of the oldest firmware version that the host can still roll back to.
const COMMITTED_TCB: usize = 0x1e0;

/// An SEV-SNP guest.
pub struct Snp<F, D> {
    files: F,
    deriver: D,
}

/// The secure processor's `MSG_KEY_REQ`, which a mock can replace.
pub trait KeyDeriver: Send + Sync {
    /// Derives a key from the chip's secret and the fields that `request` selects.
    fn derive(&self, request: DerivedKey) -> Result<[u8; 32], String>;

    /// Whether this process may use the device. A container's runtime can forbid that.
    fn is_reachable(&self) -> bool {
        true
    }
}

/// The real secure processor, through `/dev/sev-guest`.
pub struct SevGuest;

impl<F: PseudoFiles, D: KeyDeriver> Snp<F, D> {
    /// Checks that configfs-tsm is there, and that its reports come from SEV-SNP.
    pub fn open(files: F, deriver: D) -> Result<Self, Error> {
        Entry::check_provider(&files, Platform::Snp, "sev_guest")?;
        Ok(Self { files, deriver })
    }
}

impl<F: PseudoFiles, D: KeyDeriver> Enclave for Snp<F, D> {
    fn evidence(&self, data: &ReportData) -> Result<Evidence, Error> {
        let entry = Entry::create(&self.files)?;
        let report = entry.report(data)?;
        let table = read(&self.files, &entry.path.join("auxblob")).unwrap_or_default();
        Ok(Evidence::new(Platform::Snp, report).with(certificates(&table)))
    }

    fn sealer(&self) -> Option<&dyn Sealer> {
        self.deriver.is_reachable().then_some(self)
    }
}

impl<F: PseudoFiles, D: KeyDeriver> Sealer for Snp<F, D> {
    fn generation(&self) -> Result<FirmwareVersion, Error> {
        let report = Entry::create(&self.files)?.report(&[0; 64])?;
        let level = report.get(COMMITTED_TCB..).and_then(|rest| rest.first_chunk());
        let level = level.ok_or_else(|| Error::Device("the report is too short".into()))?;
        Ok(FirmwareVersion(u64::from_le_bytes(*level)))
    }

    fn key(&self, generation: FirmwareVersion) -> Result<Key, Error> {
        let mut fields = GuestFieldSelect::default();
        // The policy has the debug flag, which the measurement does not cover.
        fields.set_guest_policy(true);
        fields.set_measurement(true);
        fields.set_tcb_version(true);
        let request = DerivedKey::new(false, fields, 0, 0, generation.0, None);
        let secret = self.deriver.derive(request).map(Key::from_bytes);
        let secret =
            secret.map_err(|cause| Error::Device(format!("cannot derive a key: {cause}")))?;
        Ok(secret.derive("cloister/sealing/v1/snp", &[]))
    }
}

impl KeyDeriver for SevGuest {
    fn is_reachable(&self) -> bool {
        Firmware::open().is_ok()
    }

    fn derive(&self, request: DerivedKey) -> Result<[u8; 32], String> {
        let mut firmware = Firmware::open().map_err(|error| format!("/dev/sev-guest: {error}"))?;
        firmware.get_derived_key(Some(1), request).map_err(|error| error.to_string())
    }
}

/// Mounts configfs, and makes the device's node, which a container in the VM is not given.
fn prepare() {
    mount_configfs("sev-guest");
    let numbers = std::fs::read_to_string("/sys/class/misc/sev-guest/dev").unwrap_or_default();
    let numbers =
        numbers.trim().split_once(':').map(|(major, minor)| (major.parse(), minor.parse()));
    if let Some((Ok(major), Ok(minor))) = numbers {
        let (kind, device) = (FileType::CharacterDevice, makedev(major, minor));
        // It may exist already. Without it there is evidence, but no sealing.
        let _ = mknodat(CWD, "/dev/sev-guest", kind, Mode::RUSR | Mode::WUSR, device);
    }
}

/// The files in the host's certificate table (GHCB specification, 4.1.8.1). Each entry has a GUID,
/// an offset and a length, and an entry of zeros ends the table. Files that are not DER or PEM are
/// left out.
fn certificates(table: &[u8]) -> Vec<&[u8]> {
    let entries = table.as_chunks::<24>().0.iter().take_while(|entry| entry[..16] != [0; 16]);
    let file = |entry: &[u8; 24]| {
        let [.., offset, len] = entry.as_chunks().0 else { return None };
        table.get(u32::from_le_bytes(*offset) as usize..)?.get(..u32::from_le_bytes(*len) as usize)
    };
    let files = entries.take(8).filter_map(file);
    files.filter(|file| file.starts_with(&[0x30, 0x82]) || file.starts_with(b"-----")).collect()
}
