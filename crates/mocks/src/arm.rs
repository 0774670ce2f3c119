//! A realm's token, in the profile of 2023, as RMM 1.0 specifies it.

use ciborium::{Value, cbor};
use cloister_attest::ReportData;
use cloister_attest::cca::{Hex, PlatformKey};
use coset::iana::{Algorithm, EllipticCurve};
use coset::{
    CborSerializable, CoseKeyBuilder, CoseSign1Builder, HeaderBuilder, TaggedCborSerializable,
};
use rcgen::PKCS_ECDSA_P384_SHA384;
use ring::digest::{SHA256, digest};

use crate::Guest;
use crate::pki::{CertifiedKey, params};

/// The mock machines, by [`Guest::chip`].
pub(crate) struct Arm(Vec<CertifiedKey>);

impl Arm {
    pub fn new() -> Self {
        Self(Vec::from_iter((0..8).map(|_| key())))
    }

    /// What the machines' maker would publish.
    pub fn keys(&self) -> impl Iterator<Item = (Hex<33>, PlatformKey)> {
        let public = |it: &CertifiedKey| hex::encode(it.key.public_key_raw()).try_into().unwrap();
        (0..).zip(&self.0).map(move |(chip, key)| (Hex(instance(chip)), public(key)))
    }

    pub fn token(&self, guest: Guest, challenge: &ReportData) -> Vec<u8> {
        let (realm_key, bytes) = (key(), |bytes: &[u8]| Value::from(bytes));
        let (x, y) = realm_key.key.public_key_raw()[1..].split_at(48);
        let public = CoseKeyBuilder::new_ec2_pub_key(EllipticCurve::P_384, x.into(), y.into());
        let public = public.build().to_vec().unwrap();
        let platform = cbor!({
            265 => "tag:arm.com,2023:cca_platform#1.0.0",
            10 => bytes(digest(&SHA256, &public).as_ref()),
            2396 => bytes(&[7; 32]),
            256 => bytes(&instance(guest.chip)),
            2401 => bytes(&[0xcf; 4]),
            2395 => if guest.debug { 0x5000 } else { 0x3000 },
            2402 => "sha-256",
            2399 => [{1 => "RMM", 2 => bytes(&[guest.firmware; 32]), 5 => bytes(&[9; 32])}],
        });
        let realm = cbor!({
            265 => "tag:arm.com,2023:realm#1.0.0",
            10 => bytes(challenge),
            44235 => bytes(&[guest.config; 64]),
            44236 => "sha-256",
            44237 => bytes(&public),
            44238 => bytes(&[guest.code; 32]),
            44239 => vec![bytes(&[0; 32]); 4],
            44240 => "sha-256",
        });
        let both = cbor!({
            44234 => signed(&self.0[usize::from(guest.chip)], &platform.unwrap()),
            44241 => signed(&realm_key, &realm.unwrap()),
        });
        encoded(&Value::Tag(399, both.unwrap().into()))
    }
}

fn key() -> CertifiedKey {
    CertifiedKey::root(params("attestation key", false), &PKCS_ECDSA_P384_SHA384)
}

/// The first byte says that the rest is random.
fn instance(chip: u8) -> [u8; 33] {
    std::array::from_fn(|at| if at == 0 { 1 } else { chip })
}

fn signed(key: &CertifiedKey, claims: &Value) -> Value {
    let header = HeaderBuilder::new().algorithm(Algorithm::ES384).build();
    let message = CoseSign1Builder::new().protected(header).payload(encoded(claims));
    message.create_signature(&[], |data| key.sign(data)).build().to_tagged_vec().unwrap().into()
}

fn encoded(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).unwrap();
    bytes
}
