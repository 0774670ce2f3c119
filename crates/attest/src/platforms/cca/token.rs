//! The two tokens of RMM 1.0 and draft-ffm-rats-cca-token-00. Nothing is verified here.

use ciborium::Value;
use coset::iana::Algorithm;
use coset::{CoseSign1, TaggedCborSerializable};
use ring::digest::{SHA256, digest};
use ring::signature::{ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};

use super::PlatformKey;
use crate::transcript;

/// A token has about 2 KiB. Decoded, each of its bytes can take 32, before anything is verified.
const MAX_BYTES: usize = 32 << 10;
const COLLECTION_TAG: u64 = 399;
/// What takes its place in RMM 2.0.
const LATER_COLLECTION_TAG: u64 = 907;
const PLATFORM_PROFILES: [&str; 2] =
    ["http://arm.com/CCA-SSD/1.0.0", "tag:arm.com,2023:cca_platform#1.0.0"];
const REALM_PROFILE: &str = "tag:arm.com,2023:realm#1.0.0";

/// The labels of the claims.
mod claim {
    pub const CHALLENGE: i64 = 10;
    pub const INSTANCE: i64 = 256;
    pub const PROFILE: i64 = 265;
    pub const LIFECYCLE: i64 = 2395;
    pub const IMPLEMENTATION: i64 = 2396;
    pub const SOFTWARE: i64 = 2399;
    pub const CONFIG: i64 = 2401;
    pub const PLATFORM_TOKEN: i64 = 44234;
    pub const PERSONALIZATION: i64 = 44235;
    pub const MEASUREMENT_HASH: i64 = 44236;
    pub const REALM_KEY: i64 = 44237;
    pub const INITIAL_MEASUREMENT: i64 = 44238;
    pub const EXTENSIBLE_MEASUREMENTS: i64 = 44239;
    pub const KEY_HASH: i64 = 44240;
    pub const REALM_TOKEN: i64 = 44241;

    pub const COMPONENT_NAME: i64 = 1;
    pub const COMPONENT_VALUE: i64 = 2;
    pub const COMPONENT_VERSION: i64 = 4;
    pub const COMPONENT_SIGNER: i64 = 5;
}

pub(super) struct Token {
    pub platform: PlatformToken,
    pub realm: RealmToken,
}

pub(super) struct PlatformToken {
    pub signed: Signed,
    pub profile: String,
    /// The hash of the realm's key.
    pub challenge: Vec<u8>,
    pub implementation: [u8; 32],
    pub instance: [u8; 33],
    pub config: Vec<u8>,
    pub lifecycle: u16,
    pub software: Vec<Component>,
}

/// A piece of the platform's firmware, such as the monitor or the RMM.
pub(super) struct Component {
    pub name: Option<String>,
    pub version: Option<String>,
    pub value: Vec<u8>,
    pub signer: Vec<u8>,
}

pub(super) struct RealmToken {
    pub signed: Signed,
    pub challenge: [u8; 64],
    pub personalization: [u8; 64],
    /// The initial one, and then the four extensible ones.
    pub measurements: Vec<[u8; 32]>,
    pub key: PlatformKey,
    /// The key as the token has it, and the name of the hash that binds that to the platform.
    pub encoded_key: Vec<u8>,
    pub key_hash: String,
}

/// A `COSE_Sign1`.
#[derive(Debug)]
pub(super) struct Signed(CoseSign1);

/// A CBOR map of claims.
struct Map(Vec<(Value, Value)>);

impl Token {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_BYTES {
            return Err(format!("{} bytes, where {MAX_BYTES} is the most", bytes.len()));
        }
        let both = match decode(bytes)?.into_tag() {
            Ok((COLLECTION_TAG, both)) => Map::of(*both)?,
            Ok((LATER_COLLECTION_TAG, _)) => {
                return Err("a token of RMM 2.0 (CBOR tag 907); only RMM 1.0 is supported".into());
            }
            _ => return Err("no CBOR tag 399".into()),
        };
        Ok(Self {
            platform: PlatformToken::parse(&both.bytes::<Vec<u8>>(claim::PLATFORM_TOKEN)?)?,
            realm: RealmToken::parse(&both.bytes::<Vec<u8>>(claim::REALM_TOKEN)?)?,
        })
    }
}

impl PlatformToken {
    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (signed, claims) = Signed::parse(bytes)?;
        let profile = claims.text(claim::PROFILE)?;
        if !PLATFORM_PROFILES.contains(&&profile[..]) {
            return Err(format!("the unknown profile {profile:?}"));
        }
        let component = |value: &Value| {
            let claims = Map::of(value.clone())?;
            Ok(Component {
                name: claims.text(claim::COMPONENT_NAME).ok(),
                version: claims.text(claim::COMPONENT_VERSION).ok(),
                value: claims.bytes(claim::COMPONENT_VALUE)?,
                signer: claims.bytes(claim::COMPONENT_SIGNER)?,
            })
        };
        let software =
            claims.get(claim::SOFTWARE, |it| it.as_array().filter(|it| !it.is_empty()))?;
        Ok(Self {
            signed,
            profile,
            challenge: claims.bytes(claim::CHALLENGE)?,
            implementation: claims.bytes(claim::IMPLEMENTATION)?,
            instance: claims.bytes(claim::INSTANCE)?,
            config: claims.bytes(claim::CONFIG)?,
            lifecycle: claims.get(claim::LIFECYCLE, |it| it.as_integer()?.try_into().ok())?,
            software: software.iter().map(component).collect::<Result<_, String>>()?,
        })
    }

    /// One digest for all that is the same on machines of one model with the same firmware.
    pub fn firmware_digest(&self) -> [u8; 32] {
        let software = self.software.iter().flat_map(|it| [&it.value[..], &it.signer]);
        let parts =
            Vec::from_iter([&self.implementation[..], &self.config].into_iter().chain(software));
        let hash = digest(&SHA256, &transcript("cloister/cca/v1/firmware", &parts));
        hash.as_ref().try_into().expect("SHA-256 has 32 bytes")
    }
}

impl RealmToken {
    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (signed, claims) = Signed::parse(bytes)?;
        let encoded_key: Vec<u8> = claims.bytes(claim::REALM_KEY)?;
        let key = match claims.text(claim::PROFILE).ok().as_deref() {
            None => PlatformKey::from_point(encoded_key.clone()),
            Some(REALM_PROFILE) => PlatformKey::from_cose(&encoded_key),
            Some(other) => return Err(format!("the unknown profile {other:?}")),
        };
        if let hash @ ("sha-384" | "sha-512") = &claims.text(claim::MEASUREMENT_HASH)?[..] {
            return Err(format!("{hash}; launch the realm with measurement-algorithm=sha256"));
        }
        let mut measurements = vec![claims.bytes(claim::INITIAL_MEASUREMENT)?];
        measurements.extend(claims.get(claim::EXTENSIBLE_MEASUREMENTS, |all| {
            let all = all.as_array().filter(|all| all.len() == 4)?;
            all.iter().map(bytes_of::<[u8; 32]>).collect::<Option<Vec<_>>>()
        })?);
        Ok(Self {
            signed,
            challenge: claims.bytes(claim::CHALLENGE)?,
            personalization: claims.bytes(claim::PERSONALIZATION)?,
            measurements,
            key: key.ok_or("a realm key that is on neither P-256 nor P-384")?,
            encoded_key,
            key_hash: claims.text(claim::KEY_HASH)?,
        })
    }
}

impl Signed {
    fn parse(bytes: &[u8]) -> Result<(Self, Map), String> {
        let signed = CoseSign1::from_tagged_slice(bytes).map_err(|_| "no COSE_Sign1 structure")?;
        let claims = Map::of(decode(signed.payload.as_deref().unwrap_or_default())?)?;
        Ok((Self(signed), claims))
    }

    pub fn verify(&self, key: &PlatformKey) -> Result<(), &'static str> {
        let algorithm = match self.0.protected.header.alg {
            Some(coset::Algorithm::Assigned(Algorithm::ES256)) => &ECDSA_P256_SHA256_FIXED,
            Some(coset::Algorithm::Assigned(Algorithm::ES384)) => &ECDSA_P384_SHA384_FIXED,
            _ => return Err("one that is neither ES256 nor ES384"),
        };
        let key = UnparsedPublicKey::new(algorithm, &key.0);
        let verified = self.0.verify_signature(&[], |signature, data| key.verify(data, signature));
        verified.map_err(|_| "a wrong one")
    }
}

impl Map {
    fn of(value: Value) -> Result<Self, String> {
        value.into_map().map(Self).map_err(|_| "no map of claims".into())
    }

    fn get<'a, T>(
        &'a self,
        label: i64,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T, String> {
        let mut found = self.0.iter().filter(|(key, _)| *key == Value::from(label));
        let only = found.next().filter(|_| found.next().is_none());
        only.and_then(|(_, value)| read(value))
            .ok_or(format!("a missing or malformed claim {label}"))
    }

    fn bytes<T: TryFrom<Vec<u8>>>(&self, label: i64) -> Result<T, String> {
        self.get(label, bytes_of)
    }

    fn text(&self, label: i64) -> Result<String, String> {
        self.get(label, |value| value.as_text().map(String::from))
    }
}

fn bytes_of<T: TryFrom<Vec<u8>>>(value: &Value) -> Option<T> {
    value.as_bytes()?.clone().try_into().ok()
}

fn decode(mut bytes: &[u8]) -> Result<Value, String> {
    let value = ciborium::from_reader(&mut bytes).ok();
    value.filter(|_| bytes.is_empty()).ok_or_else(|| "malformed CBOR".into())
}
