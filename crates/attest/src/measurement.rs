//! What identifies the code in an enclave.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Simulated,
    Sgx,
    Tdx,
    Snp,
    Nitro,
}

/// Written `platform:hex`, with a dot between registers, and `+hex` for a configuration.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Measurement {
    pub(crate) platform: Platform,
    pub(crate) value: Vec<u8>,
    /// What the host has bound to a VM at its launch, such as the digest of a container agent's
    /// policy. Empty if it is zero.
    config: Vec<u8>,
}

impl Platform {
    pub const ALL: [Self; 5] = [Self::Sgx, Self::Tdx, Self::Snp, Self::Nitro, Self::Simulated];

    pub fn name(self) -> &'static str {
        match self {
            Self::Simulated => "simulated",
            Self::Sgx => "sgx",
            Self::Tdx => "tdx",
            Self::Snp => "snp",
            Self::Nitro => "nitro",
        }
    }

    /// The registers that together identify the code, and the bytes in each.
    pub(crate) fn registers(self) -> (&'static [&'static str], usize) {
        match self {
            Self::Simulated => (&["a made-up value"], 32),
            Self::Sgx => (&["MRENCLAVE"], 32),
            // MRTD is the firmware alone. RTMR0 has the ACPI tables, which are code too.
            Self::Tdx => (&["MRTD", "RTMR0", "RTMR1", "RTMR2"], 48),
            Self::Snp => (&["the launch digest"], 48),
            Self::Nitro => (&["PCR0"], 48),
        }
    }

    /// The field that holds a configuration, and its bytes.
    fn config(self) -> Option<(&'static str, usize)> {
        match self {
            Self::Tdx => Some(("MRCONFIGID", 48)),
            Self::Snp => Some(("HOST_DATA", 32)),
            Self::Simulated | Self::Sgx | Self::Nitro => None,
        }
    }
}

impl Measurement {
    pub(crate) fn new(platform: Platform, value: Vec<u8>) -> Self {
        Self { platform, value, config: Vec::new() }
    }

    pub(crate) fn configured(self, config: &[u8]) -> Self {
        let is_set = config.iter().any(|byte| *byte != 0);
        Self { config: if is_set { config.into() } else { Vec::new() }, ..self }
    }

    /// The code alone.
    pub fn in_any_config(&self) -> Self {
        Self::new(self.platform, self.value.clone())
    }

    /// Whether listing this one accepts `found`. One without a configuration accepts any.
    pub fn admits(&self, found: &Self) -> bool {
        (self.platform, &self.value) == (found.platform, &found.value)
            && (self.config.is_empty() || self.config == found.config)
    }

    pub fn platform(&self) -> Platform {
        self.platform
    }

    pub fn value(&self) -> &[u8] {
        &self.value
    }

    pub fn registers(&self) -> impl Iterator<Item = &[u8]> {
        self.value.chunks(self.platform.registers().1)
    }
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found =
            Self::ALL.into_iter().find(|platform| platform.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            format!("unknown platform {name:?}; there are {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl FromStr for Measurement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().split_once(':');
        let (platform, digits) = parts.ok_or(format!("{text:?} is not written PLATFORM:HEX"))?;
        let platform: Platform = platform.parse()?;
        let (names, len) = platform.registers();
        let (digits, config) =
            digits.split_once('+').map_or((digits, None), |(code, config)| (code, Some(config)));
        let value = hex::decode(digits.replace('.', "")).ok();
        let value = value.filter(|value| value.len() == names.len() * len).ok_or_else(|| {
            let (written, digits) = (names.join("."), 2 * len);
            match names.len() {
                1 => format!("a measurement of {platform} is {written}, in {digits} hex digits"),
                _ => format!(
                    "a measurement of {platform} is {written}, each in {digits} hex digits; the \
                     first alone covers only the firmware"
                ),
            }
        })?;
        let Some(config) = config else { return Ok(Self::new(platform, value)) };
        let (name, len) =
            platform.config().ok_or(format!("a measurement of {platform} has no part after +"))?;
        let config = hex::decode(config).ok();
        let config = config.filter(|bytes| bytes.len() == len && bytes.iter().any(|b| *b != 0));
        let config = config.ok_or_else(|| {
            format!("after the + comes {name}, in {} hex digits that are not all zero", 2 * len)
        })?;
        Ok(Self { platform, value, config })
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
        f.pad(self.name())
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let registers: Vec<String> = self.registers().map(hex::encode).collect();
        let plus = if self.config.is_empty() { "" } else { "+" };
        write!(f, "{}:{}{plus}{}", self.platform, registers.join("."), hex::encode(&self.config))
    }
}
