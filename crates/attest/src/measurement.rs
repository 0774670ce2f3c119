//! What identifies the code in an enclave.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Simulated,
}

/// Written `platform:hex`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Measurement {
    pub(crate) platform: Platform,
    pub(crate) value: Vec<u8>,
}

impl Platform {
    fn measurement_len(self) -> usize {
        match self {
            Self::Simulated => 32,
        }
    }
}

impl Measurement {
    pub fn platform(&self) -> Platform {
        self.platform
    }

    pub fn value(&self) -> &[u8] {
        &self.value
    }
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "simulated" => Ok(Self::Simulated),
            "sgx" | "tdx" | "snp" | "nitro" => Err(format!(
                "this release does not support {name} yet; its only platform is `simulated`"
            )),
            _ => Err(format!("unknown platform {name:?}; this release has only `simulated`")),
        }
    }
}

impl FromStr for Measurement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once(':');
        let (platform, digits) = parts.ok_or(format!("{text:?} is not written PLATFORM:HEX"))?;
        let platform: Platform = platform.parse()?;
        let len = platform.measurement_len();
        let value = hex::decode(digits).ok().filter(|value| value.len() == len);
        let value = value.ok_or(format!("a {platform} measurement has {} hex digits", 2 * len))?;
        Ok(Self { platform, value })
    }
}

impl TryFrom<String> for Measurement {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Measurement> for String {
    fn from(measurement: Measurement) -> Self {
        measurement.to_string()
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Simulated => "simulated",
        })
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.platform, hex::encode(&self.value))
    }
}
