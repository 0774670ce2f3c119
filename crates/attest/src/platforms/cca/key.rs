//! The ECDSA keys of platforms and realms.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use coset::iana::{Ec2KeyParameter, KeyType};
use coset::{CborSerializable, CoseKey, Label};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Hex;

/// The x coordinates of keys whose private halves are public: that of Arm's reference firmware and
/// its emulators, the example of RFC 7517, and the other two in the tests of Veraison's `ccatoken`.
const PUBLISHED: [&str; 4] = [
    "IShnxS4rlQiwpCCpBWDzlNLfqiG911FP8akBr-fh94uxHU5m-Kijivp2r2oxxN6M",
    "MKBCTNIcKUSDii11ySs3526iDZ8AiTo7Tu6KPAqv7D4",
    "AtIf5xiADwKXrfB8-EPysL5zGNAGe15mP1bd9v72PcU",
    "gRlYgKIgf7lWAyo8uX9dpa9yb_y3Fe4WR4Sn-xbAYJa92UYqMmULKRKoVRVw1uof",
];

/// A public key on P-256 or P-384, written as the hex of its uncompressed point.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PlatformKey(pub(super) Vec<u8>);

impl PlatformKey {
    pub(super) fn from_point(point: Vec<u8>) -> Option<Self> {
        (matches!(point.len(), 65 | 97) && point[0] == 4).then_some(Self(point))
    }

    pub(super) fn from_cose(bytes: &[u8]) -> Option<Self> {
        let key = CoseKey::from_slice(bytes).ok()?;
        let part = |name: Ec2KeyParameter| {
            key.params.iter().find(|(label, _)| *label == Label::Int(name as i64))?.1.as_bytes()
        };
        let point = [&[4][..], part(Ec2KeyParameter::X)?, part(Ec2KeyParameter::Y)?].concat();
        Self::from_point(point).filter(|_| key.kty == coset::KeyType::Assigned(KeyType::EC2))
    }

    /// Reads a JSON Web Key, or finds that of `instance` in a list of Veraison's trust anchors.
    pub(super) fn from_jwk(bytes: &[u8], instance: Hex<33>) -> Option<Self> {
        let json: Value = serde_json::from_slice(bytes).ok()?;
        let is_own =
            |anchor: &&Value| Hex::deserialize(&anchor["instance-id"]).ok() == Some(instance);
        let key = match json.as_array() {
            Some(anchors) => &anchors.iter().find(is_own)?["pkey"],
            None => &json,
        };
        let part = |name| BASE64_URL_SAFE_NO_PAD.decode(key[name].as_str()?).ok();
        Self::from_point([vec![4], part("x")?, part("y")?].concat())
    }

    pub(super) fn is_published(&self) -> bool {
        PUBLISHED.contains(&&BASE64_URL_SAFE_NO_PAD.encode(&self.0[1..][..self.0.len() / 2])[..])
    }
}

impl TryFrom<String> for PlatformKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text.trim()).ok().and_then(Self::from_point).ok_or(
            "a platform key is 04, x and y in hex, on P-256 or P-384; `cloister evidence` prints \
             it as platform_key",
        )
    }
}

impl From<PlatformKey> for String {
    fn from(key: PlatformKey) -> Self {
        hex::encode(key.0)
    }
}
