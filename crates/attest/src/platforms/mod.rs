//! The list of TEEs. Each has a module here, which describes it as a [`Tee`], and one line in
//! `platforms!`. The rest of the crate works from those descriptions.

mod aws;
pub mod azure;
pub mod cca;
mod gcp;
pub mod intel;
pub mod nitro;
pub mod simulated;
pub mod snp;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::check::list;
use crate::tee::{Tee, Vendor};

/// Defines [`Platform`] from lines of `Variant => its description`.
macro_rules! platforms {
    ($($(#[$doc:meta])+ $variant:ident => $tee:path,)+) => {
        /// A kind of trusted execution environment (TEE).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum Platform {
            /// The simulator, which runs anywhere and protects nothing.
            Simulated,
            $($(#[$doc])+ $variant,)+
        }

        impl Platform {
            /// Every platform except the simulator.
            pub const HARDWARE: &[Self] = &[$(Self::$variant),+];

            pub(crate) fn tee(self) -> &'static Tee {
                match self {
                    Self::Simulated => &simulated::SIMULATED,
                    $(Self::$variant => &$tee,)+
                }
            }
        }
    };
}

platforms! {
    /// Intel SGX.
    Sgx => intel::SGX,
    /// Intel TDX.
    Tdx => intel::TDX,
    /// AMD SEV-SNP.
    Snp => snp::SNP,
    /// AWS Nitro Enclaves.
    Nitro => nitro::NITRO,
    /// Azure's confidential VMs, on SEV-SNP or TDX, through their paravisor's vTPM.
    Azure => azure::AZURE,
    /// Google Cloud's confidential VMs, through their vTPM.
    Gcp => gcp::GCP,
    /// EC2 instances, through NitroTPM.
    Aws => aws::NITRO_TPM,
    /// Arm CCA's realms.
    Cca => cca::CCA,
}

impl Platform {
    /// Every platform, with the simulator last.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::HARDWARE.iter().copied().chain([Self::Simulated])
    }

    /// Its name in flags, files and measurements, such as `snp`.
    pub fn name(self) -> &'static str {
        self.tee().name
    }

    /// Its name in prose, such as `SEV-SNP`.
    pub fn title(self) -> &'static str {
        self.tee().title
    }

    /// Whether it is a cloud's VM, whose evidence comes from a vTPM.
    pub fn is_cloud(self) -> bool {
        self.tee().measurement.registers == crate::tpm::MEASUREMENT.registers
    }

    /// Who could read or fake an enclave, besides the chip's maker and the measured code.
    pub fn also_trusted(self) -> Option<&'static str> {
        self.tee().also_trusted
    }

    /// Whether its evidence needs the vendor's certificates or ratings, which the host passes on.
    pub fn has_collateral(self) -> bool {
        self.tee().collateral_id.is_some()
    }
}

/// The vendors of `platforms`, each once.
pub(crate) fn vendors(platforms: impl Iterator<Item = Platform>) -> Vec<&'static Vendor> {
    let mut vendors: Vec<&Vendor> = Vec::new();
    for vendor in platforms.map(|platform| platform.tee().vendor) {
        if !vendors.iter().any(|listed| std::ptr::eq(*listed, vendor)) {
            vendors.push(vendor);
        }
    }
    vendors
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::all().find(|platform| platform.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("unknown platform {name:?}; there are {}", list(Self::all())))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::{Platform, vendors};

    #[test]
    fn a_platform_has_one_name_in_text_and_in_messages() {
        for platform in Platform::all() {
            assert_eq!(serde_json::to_value(platform).unwrap(), platform.name());
            assert_eq!(platform.name().parse(), Ok(platform));
        }
    }

    /// Roots are looked up by the vendor's name, so two that shared one would trust each other's.
    #[test]
    fn vendors_have_distinct_names() {
        let vendors = vendors(Platform::all());
        let names: HashSet<_> = vendors.iter().map(|vendor| vendor.name).collect();
        assert_eq!(names.len(), vendors.len());
    }
}
