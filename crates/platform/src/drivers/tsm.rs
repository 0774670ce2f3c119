//! Linux's configfs-tsm, through which confidential VMs of any vendor get their reports.

use std::path::{Path, PathBuf};

use cloister_attest::{Platform, ReportData};
use cloister_vault::random;

use crate::files::{failed, read, read_word};
use crate::{Error, PseudoFiles};

const REPORTS: &str = "/sys/kernel/config/tsm/report";

/// Mounts configfs if the kernel has the guest's `device`. A container in a confidential VM gets
/// neither configfs nor the device's node, but sees the device in sysfs.
#[cfg(any(feature = "snp", feature = "tdx"))]
pub(super) fn mount_configfs(device: &str) {
    use rustix::mount::{MountFlags, mount};

    if Path::new("/sys/class/misc").join(device).exists()
        && !Path::new("/sys/kernel/config/tsm").exists()
    {
        // If this fails, opening the driver says what is missing.
        let _ = mount("configfs", "/sys/kernel/config", "configfs", MountFlags::empty(), None);
    }
}

/// A folder in configfs for one request for a report. Dropping it removes the folder.
pub(super) struct Entry<'a, F: PseudoFiles> {
    files: &'a F,
    pub path: PathBuf,
}

impl<'a, F: PseudoFiles> Entry<'a, F> {
    pub fn create(files: &'a F) -> Result<Self, Error> {
        let path = Path::new(REPORTS).join(format!("cloister-{:x}", u64::from_le_bytes(random())));
        files.create_dir(&path).map_err(failed("create a folder in", REPORTS.as_ref()))?;
        Ok(Self { files, path })
    }

    pub fn check_provider(files: &'a F, platform: Platform, wanted: &str) -> Result<(), Error> {
        let found =
            Self::create(files).and_then(|entry| read_word(files, &entry.path.join("provider")));
        match found.map_err(|error| error.absent(platform))? {
            found if found == wanted => Ok(()),
            found => {
                Err(Error::Absent { platform, cause: format!("its reports come from {found}") })
            }
        }
    }

    pub fn report(&self, data: &ReportData) -> Result<Vec<u8>, Error> {
        let input = self.path.join("inblob");
        self.files.write(&input, data).map_err(failed("write", &input))?;
        let report = read(self.files, &self.path.join("outblob"))?;
        // This file counts the writes to the folder, and ours must be the only one.
        match read_word(self.files, &self.path.join("generation"))?.as_str() {
            "1" => Ok(report),
            _ => Err(Error::Device("another process changed the request for a report".into())),
        }
    }
}

impl<F: PseudoFiles> Drop for Entry<'_, F> {
    fn drop(&mut self) {
        let _ = self.files.remove_dir(&self.path);
    }
}
