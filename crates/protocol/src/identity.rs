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

/// An owner's Ed25519 public key, written in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwnerKey(#[serde(with = "serde_bytes")] pub(crate) [u8; 32]);

/// `name@owner`, where the owner is a public key. The ID alone is therefore enough
/// to check the owner's signature.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceId {
    name: String,
    owner: OwnerKey,
}

impl Owner {
    /// Takes the secret from an identity file.
    pub fn new(secret: Key) -> Self {
        Self(secret)
    }

    /// The key by which others know this owner.
    pub fn public_key(&self) -> OwnerKey {
        OwnerKey(self.signer().public_key().as_ref().try_into().expect("it has 32 bytes"))
    }

    /// The ID of this owner's service called `name`. It fails if the name is not valid.
    pub fn service(&self, name: &str) -> Result<ServiceId, String> {
        Ok(ServiceId { name: check_name(name, "service")?.into(), owner: self.public_key() })
    }

    /// The bearer token with which the owner calls one of their own private services.
    /// A service's ID ends in a key of fixed length, so no salt can be mistaken for part of one.
    pub(crate) fn salted_token(
        &self,
        service: &ServiceId,
        salt: Option<&[u8; 16]>,
    ) -> Zeroizing<String> {
        let salt = [service.to_string().as_bytes(), salt.map_or(&[], |salt| salt)].concat();
        Zeroizing::new(hex::encode(self.0.derive("cloister/owner/v1/token", &salt).expose()))
    }

    pub(crate) fn sign(&self, label: &str, parts: &[&[u8]]) -> Vec<u8> {
        self.signer().sign(&Zeroizing::new(transcript(label, parts))).as_ref().to_vec()
    }

    /// The seed of the signing key. That key also signs TLS handshakes, whose messages start with
    /// spaces and so never equal a transcript.
    pub(crate) fn seed(&self) -> Key {
        self.0.derive("cloister/owner/v1/signing", &[])
    }

    fn signer(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(self.seed().expose()).expect("any 32 bytes are a seed")
    }
}

impl ServiceId {
    /// The part before the `@`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The key of the first owner.
    pub fn owner(&self) -> OwnerKey {
        self.owner
    }
}

impl OwnerKey {
    pub(crate) fn signed(&self, label: &str, parts: &[&[u8]], signature: &[u8]) -> bool {
        let message = Zeroizing::new(transcript(label, parts));
        UnparsedPublicKey::new(&ED25519, self.0).verify(&message, signature).is_ok()
    }
}

/// Checks the name of a service or a client. `what` says which, for the error message.
pub fn check_name<'a>(name: &'a str, what: &str) -> Result<&'a str, String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() <= 63 && name.starts_with(char::is_alphanumeric) && name.bytes().all(allowed) {
        return Ok(name);
    }
    Err(format!(
        "{name:?} cannot name a {what}; use up to 63 letters, digits, '-', '_' and '.', starting \
         with a letter or a digit"
    ))
}

impl FromStr for ServiceId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("{text:?} is not a service ID; `cloister deploy` prints one, as NAME@OWNER");
        let (name, digits) = text.trim().split_once('@').ok_or_else(invalid)?;
        let owner = digits.parse().map_err(|_| invalid())?;
        Ok(Self { name: check_name(name, "service")?.to_owned(), owner })
    }
}

impl FromStr for OwnerKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The text is not repeated: by mistake it could be the secret half.
        let problem = "an owner's key is the 64 hex digits that `cloister init` prints as `owner` with --json";
        hex::FromHex::from_hex(text.trim()).map(Self).map_err(|_| problem.into())
    }
}

impl fmt::Display for OwnerKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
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
        write!(f, "{}@{}", self.name, self.owner)
    }
}
