//! Who can have a key service's storage key. Every replica vouches for this in its evidence.
//!
//! A key and its charter never change: the key was made by an enclave that the policy accepts, and
//! passes only between such enclaves. A tighter policy would say nothing about who has the old key,
//! so it comes with a new one.

use std::fmt;
use std::str::FromStr;

use cloister_attest::{Checks, Policy, transcript};
use cloister_net::Fingerprint;
use cloister_vault::Key;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use crate::Error;
use crate::messages::{decode, encode};

/// What a key service is for life, whichever replica answers: the digest of its first terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KeyServiceId([u8; 32]);

#[derive(Clone)]
pub struct JoinPolicy {
    /// As it is stored and attested.
    pub bytes: Vec<u8>,
    fields: Fields,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    /// The first [`Terms`], as they were encoded then.
    first: ByteBuf,
    /// How often the policy was tightened.
    epoch: u32,
    terms: Terms,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Terms {
    policy: Policy,
    key_check: ByteArray<32>,
}

impl Terms {
    fn new(policy: Policy, key: &Key) -> Self {
        Self { policy, key_check: key_check(key) }
    }
}

fn key_check(key: &Key) -> ByteArray<32> {
    ByteArray::new(*key.derive("cloister/store/v2/key-check", &[]).expose())
}

impl JoinPolicy {
    pub fn found(policy: Policy, key: &Key) -> Self {
        let terms = Terms::new(policy, key);
        Self::of(Fields { first: encode(&terms).to_vec().into(), epoch: 0, terms })
    }

    pub fn tightened(&self, policy: Policy, key: &Key) -> Self {
        let (first, epoch) = (self.fields.first.clone(), self.fields.epoch + 1);
        Self::of(Fields { first, epoch, terms: Terms::new(policy, key) })
    }

    fn of(fields: Fields) -> Self {
        Self { bytes: encode(&fields).to_vec(), fields }
    }

    /// Nobody can take an identity over without meeting the policy that it began with.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let read = || {
            let fields: Fields = decode(bytes).ok()?;
            let first: Terms = decode(&fields.first).ok()?;
            (fields.epoch < u32::MAX && fields.terms.policy.is_within(&first.policy))
                .then(|| Self { bytes: bytes.into(), fields })
        };
        read().ok_or_else(|| Error::Untrusted("the key service's policy was edited".into()))
    }

    pub fn id(&self) -> KeyServiceId {
        KeyServiceId(
            Fingerprint::of(&transcript("cloister/key-service-id/v1", &[&self.fields.first]))
                .bytes(),
        )
    }

    pub fn policy(&self) -> &Policy {
        &self.fields.terms.policy
    }

    pub fn epoch(&self) -> u32 {
        self.fields.epoch
    }

    pub fn fits(&self, key: &Key) -> bool {
        key_check(key) == self.fields.terms.key_check
    }

    pub fn succeeds(&self, earlier: &Self) -> bool {
        self.id() == earlier.id()
            && self.fields.epoch > earlier.fields.epoch
            && self.policy().is_within(earlier.policy())
    }
}

impl KeyServiceId {
    /// Checks that the key service that was `found` is this pinned one.
    pub fn check(self, found: Self, checks: &mut Checks) {
        let problem = "this is not the key service that the trust file pins. If that one has lost \
                       its state, the owner must deploy again with --recover, and give clients \
                       the new `key_service` of the trust file";
        checks.require("lasting identity", self == found, (self, found), problem);
    }
}

impl FromStr for KeyServiceId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        hex::FromHex::from_hex(text.trim()).map(Self).map_err(|_| {
            format!("{text:?} is not a key service's identity: the 64 hex digits that `cloister verify` prints")
        })
    }
}

impl TryFrom<String> for KeyServiceId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<KeyServiceId> for String {
    fn from(id: KeyServiceId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for KeyServiceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
