//! What an enclave finds on each platform: Gramine's `/dev/attestation`, Linux's
//! `ABI/testing/configfs-tsm`, SEV-SNP's `MSG_KEY_REQ` and the Nitro Secure Module.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cloister_attest::{Platform, ReportData};
use cloister_platform::PseudoFiles;
use cloister_platform::nitro::api::ErrorCode;
use cloister_platform::nitro::{Request, Response, SecureModule};
use cloister_platform::snp::{DerivedKey, KeyDeriver};
use cloister_vault::Key;
use sev::firmware::host::{CertTableEntry, CertType};

use crate::{Guest, Vendors};

/// A mock machine. It also acts as SEV-SNP's secure processor and as the Nitro Secure Module.
#[derive(Clone)]
pub struct Machine {
    /// The vendors whose keys sign its reports.
    pub vendors: Arc<Vendors>,
    /// What runs on it.
    pub guest: Guest,
}

/// A mock of Gramine's `/dev/attestation`.
pub struct DevAttestation {
    machine: Machine,
    report_data: Mutex<ReportData>,
    /// The content of `attestation_type`.
    pub kind: &'static str,
    /// The length of the sealing key's file.
    pub key_len: usize,
}

/// A mock of configfs-tsm.
#[derive(Clone)]
pub struct Configfs {
    machine: Machine,
    platform: Platform,
    /// The folders that exist.
    pub entries: Arc<Mutex<HashMap<PathBuf, Entry>>>,
    quoting: Arc<Mutex<()>>,
    /// Another process writes to each entry after its maker has.
    pub is_raced: bool,
}

/// A folder's `inblob` and `generation`.
type Entry = (Option<ReportData>, u32);

impl Machine {
    fn secret(&self, inputs: &[u8]) -> [u8; 32] {
        *Key::from_bytes([self.guest.chip; 32]).derive("mock", inputs).expose()
    }
}

impl DevAttestation {
    /// Makes one that is set up for DCAP, and has a sealing key.
    pub fn new(machine: Machine) -> Self {
        Self { machine, report_data: Mutex::new([0; 64]), kind: "dcap", key_len: 16 }
    }
}

impl PseudoFiles for DevAttestation {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let Machine { vendors, guest } = &self.machine;
        match path.to_str().and_then(|path| path.strip_prefix("/dev/attestation/")) {
            Some("attestation_type") => Ok(self.kind.into()),
            Some("quote") => {
                Ok(vendors.intel.quote(Platform::Sgx, *guest, &self.report_data.lock().unwrap()))
            }
            Some("keys/_sgx_mrenclave") => {
                Ok(self.machine.secret(&[guest.code, guest.debug.into(), guest.firmware])
                    [..self.key_len]
                    .into())
            }
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let data = bytes.try_into().ok().filter(|_| path == "/dev/attestation/user_report_data");
        *self.report_data.lock().unwrap() = data.ok_or(ErrorKind::PermissionDenied)?;
        // Gives another thread the chance to come between this and the quote.
        std::thread::yield_now();
        Ok(())
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Err(ErrorKind::NotFound.into())
    }

    fn remove_dir(&self, _: &Path) -> io::Result<()> {
        Err(ErrorKind::NotFound.into())
    }
}

impl Configfs {
    /// Makes one whose reports come from `platform`, which is TDX, SEV-SNP or CCA.
    pub fn new(machine: Machine, platform: Platform) -> Self {
        Self {
            machine,
            platform,
            entries: Arc::default(),
            quoting: Arc::default(),
            is_raced: false,
        }
    }
}

impl PseudoFiles for Configfs {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let (Machine { vendors, guest }, is_snp) = (&self.machine, self.platform == Platform::Snp);
        let entry = self.entries.lock().unwrap().get(path.parent().unwrap()).copied();
        let (data, generation) = entry.ok_or(ErrorKind::NotFound)?;
        match (path.file_name().and_then(|name| name.to_str()).unwrap(), data) {
            ("provider", _) if self.platform == Platform::Cca => Ok("arm_cca_guest\n".into()),
            ("provider", _) => Ok(if is_snp { "sev_guest\n" } else { "tdx_guest\n" }.into()),
            ("generation", _) => Ok(format!("{generation}\n").into()),
            ("outblob", Some(data)) if is_snp => Ok(vendors.amd.report(*guest, &data, [0; 48])),
            ("outblob", Some(data)) if self.platform == Platform::Cca => {
                Ok(vendors.arm.token(*guest, &data))
            }
            ("outblob", Some(data)) => {
                let _alone = self.quoting.lock().unwrap();
                std::thread::sleep(guest.quote_delay);
                vendors.behavior().quotes += 1;
                Ok(vendors.intel.quote(Platform::Tdx, *guest, &data))
            }
            ("auxblob", Some(_)) if is_snp && guest.has_vlek => {
                let vlek = CertTableEntry::new(
                    CertType::VLEK,
                    vendors.amd.key(None, guest.firmware).der.clone(),
                );
                Ok(CertTableEntry::cert_table_to_vec_bytes(&[vlek]).unwrap())
            }
            ("auxblob", Some(_)) if is_snp => Ok(Vec::new()),
            ("outblob" | "auxblob", None) => Err(ErrorKind::InvalidInput.into()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut entries = self.entries.lock().unwrap();
        let entry = entries.get_mut(path.parent().unwrap()).filter(|_| path.ends_with("inblob"));
        let (entry, data) = (
            entry.ok_or(ErrorKind::NotFound)?,
            bytes.try_into().map_err(|_| ErrorKind::InvalidInput)?,
        );
        *entry =
            if self.is_raced { (Some([0xee; 64]), entry.1 + 2) } else { (Some(data), entry.1 + 1) };
        Ok(())
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        if path.parent() != Some("/sys/kernel/config/tsm/report".as_ref()) {
            return Err(ErrorKind::NotFound.into());
        }
        self.entries
            .lock()
            .unwrap()
            .insert(path.into(), (None, 0))
            .map_or(Ok(()), |_| Err(ErrorKind::AlreadyExists.into()))
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.entries.lock().unwrap().remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }
}

/// Only the fields that are selected go into the key, and no key is given for newer firmware.
impl KeyDeriver for Machine {
    fn derive(&self, request: DerivedKey) -> Result<[u8; 32], String> {
        let (fields, level) = (request.guest_field_select, request.tcb_version.to_le_bytes());
        if level[6] > self.guest.firmware || request.get_root_key_select() != 0 {
            return Err("invalid parameters".into());
        }
        let mut inputs = fields.0.to_le_bytes().to_vec();
        inputs.extend(fields.get_guest_policy().then_some(u8::from(self.guest.debug)));
        inputs.extend(fields.get_measurement().then_some(self.guest.code));
        inputs.extend(fields.get_tcb_version().then_some(level).iter().flatten());
        Ok(self.secret(&inputs))
    }
}

impl SecureModule for Machine {
    fn process(&self, request: Request) -> Response {
        match request {
            Request::Attestation { user_data, nonce: None, public_key: None } => {
                Response::Attestation {
                    document: self
                        .vendors
                        .aws
                        .document(self.guest, user_data.map(|data| data.into_vec())),
                }
            }
            _ => Response::Error(ErrorCode::InvalidOperation),
        }
    }
}
