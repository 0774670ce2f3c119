//! Which CCA machines to accept. Arm certifies and rates none, so a policy has to name them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::PlatformKey;
use crate::Checks;

/// The `[cca]` table of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The accepted digests of a platform's design, configuration and software.
    pub firmware: BTreeSet<Hex<32>>,
    /// The attestation key of each accepted machine, by its instance ID.
    pub keys: BTreeMap<Hex<33>, PlatformKey>,
}

/// `N` bytes that are written in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hex<const N: usize>(pub [u8; N]);

impl Rules {
    /// Whether it accepts nothing. Stored policies then leave it out.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn key_of(&self, instance: Hex<33>, checks: &mut Checks) -> Option<&PlatformKey> {
        let key = self.keys.get(&instance);
        let problem = "the machine is not listed; get its key from its maker, and write it as \
                       INSTANCE = \"KEY\" under [cca.keys]";
        checks.require("platform key", key.is_some(), ("a listed instance", instance), problem);
        key
    }

    pub(super) fn check_firmware(&self, found: Hex<32>, checks: &mut Checks) {
        let problem = "the platform's firmware is not listed; compare the software that `cloister \
                       evidence` prints with its maker's values, and add this to `firmware` under \
                       [cca]";
        checks.require(
            "firmware",
            self.firmware.contains(&found),
            ("a listed one", found),
            problem,
        );
    }

    pub(super) fn check_covers(&self, other: &Self, checks: &mut Checks) {
        other.firmware.iter().for_each(|firmware| self.check_firmware(*firmware, checks));
        for (instance, key) in &other.keys {
            if self.key_of(*instance, checks).is_some_and(|own| own != key) {
                let values = (format!("the listed key of {instance}"), String::from(key.clone()));
                checks.require(
                    "platform key",
                    false,
                    values,
                    "it has another key for that machine",
                );
            }
        }
    }
}

impl<const N: usize> TryFrom<String> for Hex<N> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut bytes = [0; N];
        let decoded = hex::decode_to_slice(text.trim(), &mut bytes);
        decoded.map(|()| Self(bytes)).map_err(|_| format!("{text:?} is not {} hex digits", 2 * N))
    }
}

impl<const N: usize> From<Hex<N>> for String {
    fn from(bytes: Hex<N>) -> Self {
        bytes.to_string()
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
