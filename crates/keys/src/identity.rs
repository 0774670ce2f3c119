//! Owners, and the IDs of their services.

use std::fmt;
use std::str::FromStr;

use cloister_attest::transcript;
use cloister_vault::Key;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// The holder of an identity file.
pub struct Owner(Key);

/// `name@owner`, where the owner is an Ed25519 public key in hex. The ID alone is therefore enough
/// to check the owner's signature.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceId {
    name: String,
    owner: [u8; 32],
}

impl Owner {
    pub fn new(secret: Key) -> Self {
        Self(secret)
    }

    pub fn public_key(&self) -> String {
        hex::encode(self.signer().public_key())
    }

    pub fn service(&self, name: &str) -> Result<ServiceId, String> {
        format!("{}@{}", check_name(name)?, self.public_key()).parse()
    }

    pub fn owns(&self, service: &ServiceId) -> bool {
        self.signer().public_key().as_ref() == service.owner
    }

    /// The bearer token with which the owner calls one of their own private services.
    pub fn token(&self, service: &ServiceId) -> Zeroizing<String> {
        let token = self.0.derive("cloister/owner/v1/token", service.to_string().as_bytes());
        Zeroizing::new(hex::encode(token.expose()))
    }

    pub(crate) fn sign(&self, label: &str, parts: &[&[u8]]) -> Vec<u8> {
        self.signer().sign(&Zeroizing::new(transcript(label, parts))).as_ref().to_vec()
    }

    fn signer(&self) -> Ed25519KeyPair {
        let seed = self.0.derive("cloister/owner/v1/signing", &[]);
        Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("any 32 bytes are a seed")
    }
}

impl ServiceId {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn owner_signed(&self, label: &str, parts: &[&[u8]], signature: &[u8]) -> bool {
        let message = Zeroizing::new(transcript(label, parts));
        UnparsedPublicKey::new(&ED25519, self.owner).verify(&message, signature).is_ok()
    }
}

fn check_name(name: &str) -> Result<&str, String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() <= 63 && name.starts_with(char::is_alphanumeric) && name.bytes().all(allowed) {
        return Ok(name);
    }
    Err(format!(
        "{name:?} cannot name a service; use up to 63 letters, digits, '-', '_' and '.', starting \
         with a letter or a digit"
    ))
}

impl FromStr for ServiceId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("{text:?} is not a service ID; `cloister deploy` prints one, as NAME@OWNER");
        let (name, digits) = text.trim().split_once('@').ok_or_else(invalid)?;
        let mut owner = [0; 32];
        hex::decode_to_slice(digits, &mut owner).map_err(|_| invalid())?;
        Ok(Self { name: check_name(name)?.to_owned(), owner })
    }
}

impl TryFrom<String> for ServiceId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ServiceId> for String {
    fn from(id: ServiceId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.name, hex::encode(self.owner))
    }
}
