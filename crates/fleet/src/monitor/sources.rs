//! Reads the EPC's state from each kind of SGX driver, or from an emulated EPC.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cloister_platform::epc::EpcUsage;

use super::{Enclave, Sample};

const PAGE_BYTES: u64 = 4096;

/// Where the monitor takes its samples from.
#[derive(Default)]
pub struct Sources {
    /// Where the node's /proc and /sys are.
    proc: PathBuf,
    sys: PathBuf,
    /// The file of an emulated EPC, which is then the only source.
    emulated: Option<PathBuf>,
    /// The names of the processes whose page faults are used to estimate paging, which the mainline
    /// driver does not count.
    faulting: Vec<String>,
    /// Each such process's fault count at the last sample, and the sum of all increases.
    faults: (HashMap<u32, u64>, u64),
}

impl Sources {
    /// `proc` and `sys` are the node's `/proc` and `/sys`, and `emulated` is an emulated EPC's
    /// file. The page faults of the processes named in `faulting` stand in for the mainline
    /// driver's paging.
    pub fn new(
        proc: PathBuf,
        sys: PathBuf,
        emulated: Option<PathBuf>,
        faulting: Vec<String>,
    ) -> Self {
        Self { proc, sys, emulated, faulting, ..Self::default() }
    }

    pub(super) fn read(&mut self) -> Sample {
        let read = match &self.emulated {
            Some(node) => emulated(node),
            None if self.proc.join("sgx_stats").exists() => self.fortanix(),
            None => self.mainline(),
        };
        read.unwrap_or_else(|gap| Sample { missing: vec![gap], ..Sample::default() })
    }

    /// `sgx_stats` has: enclaves made and ended; pages added to the ended ones; pages allocated and
    /// freed; the EPC's pages; and more. `sgx_enclaves` has: process, ID, size, pages added, resident.
    fn fortanix(&self) -> Result<Sample, String> {
        let table = |name: &str, width: usize| {
            let path = self.proc.join(name);
            let text = fs::read_to_string(&path)
                .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            let row = |line: &str| {
                let numbers = line.split_whitespace().map(|word| word.parse::<u64>().ok());
                numbers.collect::<Option<Vec<_>>>().filter(|row| row.len() >= width)
            };
            let rows: Option<Vec<_>> = text.lines().map(row).collect();
            rows.ok_or_else(|| format!("{} is not as Fortanix's driver writes it", path.display()))
        };
        let stats = table("sgx_stats", 6)?.pop().ok_or("the driver's sgx_stats is empty")?;
        let mut sample = Sample {
            source: Some("fortanix".into()),
            epc_bytes: stats[5].checked_mul(PAGE_BYTES),
            ..Sample::default()
        };
        match table("sgx_enclaves", 5) {
            Ok(rows) => {
                // A page that is allocated, and not to build an enclave, is coming back in.
                let added = rows.iter().fold(stats[2], |sum, row| sum.saturating_add(row[3]));
                sample.paged_in = stats[3].checked_sub(added);
                let enclave = |row: &Vec<u64>| self.enclave(row[0] as u32, Some(row[4]));
                sample.enclaves = Some(rows.iter().map(enclave).collect());
            }
            Err(gap) => sample.missing.push(gap),
        }
        Ok(sample)
    }

    fn mainline(&mut self) -> Result<Sample, String> {
        let nodes = fs::read_dir(self.sys.join("devices/system/node")).into_iter().flatten();
        let size = |node: fs::DirEntry| {
            fs::read_to_string(node.path().join("x86/sgx_total_bytes")).ok()?.trim().parse().ok()
        };
        let bytes = nodes.flatten().filter_map(size).fold(0, u64::saturating_add);
        if bytes == 0 {
            return Err("no SGX driver tells of an EPC here: that takes Linux 5.17 or Fortanix's \
                        driver, or --node for an emulated one"
                .into());
        }
        let mut missing =
            vec!["the mainline driver does not tell an enclave's resident pages".into()];
        let paged_in = (!self.faulting.is_empty()).then(|| self.count_faults()).flatten();
        if paged_in.is_none() {
            missing.push(
                "the mainline driver does not count paging; for an estimate, name running enclaves' \
                 processes with --faults-of"
                    .into(),
            );
        }
        let enclaves = self.mapping_the_device();
        if enclaves.is_none() {
            missing.push("to see which processes are enclaves takes CAP_SYS_PTRACE".into());
        }
        let (source, epc_bytes) = (Some("mainline".into()), Some(bytes));
        Ok(Sample { source, epc_bytes, paged_in, paging_rate: None, enclaves, missing })
    }

    /// An evicted page comes back through a minor fault, as do pages outside the enclave.
    fn count_faults(&mut self) -> Option<u64> {
        let count = |pid: u32| {
            let stat = fs::read(self.proc.join(format!("{pid}/stat"))).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
            let faults = fields.split(' ').nth(7)?.parse::<u64>().ok()?;
            self.faulting.iter().any(|wanted| wanted == name).then_some((pid, faults))
        };
        let now: HashMap<_, _> = self.processes()?.filter_map(count).collect();
        let (before, sum) = &mut self.faults;
        for (pid, faults) in &now {
            *sum += faults.saturating_sub(*before.get(pid).unwrap_or(faults));
        }
        *before = now;
        (!before.is_empty()).then_some(*sum)
    }

    /// Lists the processes that map the SGX device. Returns `None` unless every process can be
    /// inspected.
    fn mapping_the_device(&self) -> Option<Vec<Enclave>> {
        let mut enclaves = Vec::new();
        for pid in self.processes()? {
            match fs::read(self.proc.join(format!("{pid}/maps"))) {
                Ok(maps) => {
                    let is_device = |line: &str| {
                        line.ends_with(" /dev/sgx_enclave") || line.ends_with(" /dev/sgx/enclave")
                    };
                    if String::from_utf8_lossy(&maps).lines().any(is_device) {
                        enclaves.push(self.enclave(pid, None));
                    }
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return None,
                // It has ended meanwhile.
                Err(_) => {}
            }
        }
        Some(enclaves)
    }

    fn processes(&self) -> Option<impl Iterator<Item = u32> + use<>> {
        let entries = fs::read_dir(&self.proc).ok()?.flatten();
        Some(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
    }

    fn enclave(&self, pid: u32, resident_pages: Option<u64>) -> Enclave {
        let read = |name: &str| {
            let bytes = fs::read(self.proc.join(format!("{pid}/{name}"))).unwrap_or_default();
            String::from_utf8_lossy(&bytes).trim_end().to_owned()
        };
        Enclave { pid, name: read("comm"), pod: pod_of(&read("cgroup")), resident_pages }
    }
}

fn emulated(node: &Path) -> Result<Sample, String> {
    let survey = EpcUsage::of(node)
        .map_err(|error| format!("cannot read the emulated EPC {}: {error}", node.display()))?;
    let enclaves = survey.tenants.into_iter().map(|tenant| Enclave {
        pid: tenant.process,
        name: tenant.role,
        pod: Some(tenant.host_name),
        resident_pages: Some(tenant.pages),
    });
    Ok(Sample {
        source: Some("emulated".into()),
        epc_bytes: Some(survey.capacity_bytes),
        paged_in: Some(survey.reloaded_pages),
        enclaves: Some(enclaves.collect()),
        ..Sample::default()
    })
}

/// The kubelet puts `pod<UID>` into a cgroup's path, under systemd with `_` for `-`.
fn pod_of(cgroups: &str) -> Option<String> {
    let uid = |(start, _): (usize, &str)| {
        let uid = cgroups.get(start + 3..start + 39)?.replace('_', "-");
        uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-').then_some(uid)
    };
    cgroups.match_indices("pod").find_map(uid)
}
