//! Evidence, and what it says.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::{Map, Value};

use crate::{Measurement, Platform, Time, intel, nitro, snp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub platform: Platform,
    /// In the platform's own format.
    #[serde(with = "serde_bytes")]
    pub report: Vec<u8>,
    /// The vendor's files that vouch for it, so that a verifier needs no network.
    pub collateral: Vec<ByteBuf>,
}

/// What a platform's signature vouches for.
#[derive(Clone, Debug)]
pub struct Claims {
    pub measurement: Measurement,
    /// A Nitro document need not have any.
    pub report_data: Option<Vec<u8>>,
    /// Whether the host can read the enclave's memory.
    pub debug: bool,
    pub tcb: Tcb,
    /// When the oldest of the vendor's statements that expire soon was made. One that lasts over 30
    /// days counts as made 30 days before its end.
    pub issued: Option<Time>,
    /// The platform's other fields, for people.
    pub details: Map<String, Value>,
}

/// The state of the firmware and microcode beneath the enclave.
#[derive(Clone, Debug)]
pub enum Tcb {
    /// The vendor does not tell.
    Unstated,
    Intel(intel::Tcb),
    Snp(snp::Tcb),
}

/// Which collateral a report needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    Intel(intel::Need),
    Snp(snp::Need),
}

impl Evidence {
    /// The measurement that it states, **unchecked**: for an enclave to learn its own.
    pub fn stated_measurement(&self) -> Result<Measurement, String> {
        match self.platform {
            Platform::Sgx | Platform::Tdx => intel::stated_measurement(&self.report),
            Platform::Snp => snp::stated_measurement(&self.report),
            Platform::Nitro => nitro::stated_measurement(&self.report),
            Platform::Simulated => {
                let value = self.report.get(..32).ok_or("a short report")?.to_vec();
                Ok(Measurement::new(Platform::Simulated, value))
            }
        }
    }

    pub fn need(&self) -> Result<Option<Need>, String> {
        Ok(match self.platform {
            Platform::Sgx | Platform::Tdx => Some(Need::Intel(intel::Need::of(&self.report)?)),
            Platform::Snp => Some(Need::Snp(snp::Need::of(&self.report)?)),
            Platform::Nitro | Platform::Simulated => None,
        })
    }
}

/// The entries of a JSON object.
pub(crate) fn details(object: Value) -> Map<String, Value> {
    serde_json::from_value(object).expect("an object")
}
