//! `cloister doctor`: which TEEs this machine has, and which kernels its CPU can run.

use std::fs;
use std::path::Path;

use cloister_attest::{Measurement, Platform};
use cloister_engine::Isa;
use cloister_owner::Error;
use serde::Serialize;
use serde_json::json;

use crate::console::Console;

#[derive(clap::Args)]
pub struct Args {}

#[derive(Serialize)]
struct Finding {
    platform: Platform,
    /// Whether this process runs in an enclave of this platform, and gets evidence.
    inside: bool,
    measurement: Option<Measurement>,
    /// Whether it can also get a sealing key.
    seals: bool,
    /// Whether this machine can start such enclaves.
    host: bool,
    detail: String,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let findings: Vec<_> =
            Platform::HARDWARE.iter().filter(|it| !it.is_cloud()).copied().map(examine).collect();
        let kernels: Vec<&str> = Isa::available().map(Isa::name).collect();
        let (vsock, epc) = (Path::new("/dev/vsock").exists(), epc_bytes());
        let json =
            json!({"platforms": findings, "kernels": kernels, "vsock": vsock, "epc_bytes": epc});
        console.result(&json, || {
            let mut text: String = findings
                .iter()
                .map(|found| format!("{:11}{}\n", found.platform, found.detail))
                .collect();
            text += "simulated  runs anywhere, and protects nothing\n\n";
            text.extend((epc > 0).then(|| format!("EPC        {}\n", cloister_graph::Bytes(epc))));
            text + &format!(
                "vsock      {}\nkernels    {}",
                if vsock { "yes" } else { "no" },
                kernels.join(", ")
            )
        })
    }
}

fn examine(platform: Platform) -> Finding {
    let indicator = cloister_platform::host_indicator(platform);
    let host = indicator.is_some_and(|path| match path.starts_with("/dev") {
        true => Path::new(path).exists(),
        false => fs::read_to_string(path).is_ok_and(|text| matches!(text.trim(), "Y" | "1")),
    });
    let mut finding = Finding {
        platform,
        inside: false,
        measurement: None,
        seals: false,
        host,
        detail: String::new(),
    };
    let opened = cloister_platform::open(platform)
        .and_then(|enclave| Ok((enclave.evidence(&[0; 64])?, enclave)));
    finding.detail = match opened {
        Ok((evidence, enclave)) => {
            finding.inside = true;
            finding.seals = enclave.sealer().is_some_and(|sealer| {
                sealer.generation().and_then(|newest| sealer.key(newest)).is_ok()
            });
            let measurement = evidence.stated_measurement();
            finding.measurement = measurement.clone().ok();
            let sealing = if finding.seals { "can" } else { "cannot" };
            format!(
                "yes: this is an enclave that {sealing} seal, and states {}",
                measurement.map_or_else(|problem| problem, String::from)
            )
        }
        Err(cloister_platform::Error::Absent { .. }) if finding.host => {
            "yes: this machine can start such enclaves".into()
        }
        Err(cloister_platform::Error::Absent { cause, .. }) => {
            let host = indicator.map(|path| format!("as a host, {path} is missing or off; "));
            format!("no: {}as an enclave, {cause}", host.unwrap_or_default())
        }
        Err(error) => format!("broken: {error}"),
    };
    finding
}

/// SGX's protected memory, on all NUMA nodes.
fn epc_bytes() -> usize {
    let nodes = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    nodes
        .filter_map(|node| {
            fs::read_to_string(node.path().join("x86/sgx_total_bytes"))
                .ok()?
                .trim()
                .parse::<usize>()
                .ok()
        })
        .sum()
}
