//! The key service's messages: CBOR, posted over one TLS connection.

use cloister_attest::{Evidence, Nonce};
use cloister_vault::Key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::deployment::Signed;
use crate::{Error, ServiceId};

pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 10;

/// A request, its path and its answer.
pub(crate) trait Request: Serialize + DeserializeOwned {
    const PATH: &str;
    type Answer: Serialize + DeserializeOwned;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Attest {
    pub nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Attestation {
    pub evidence: Evidence,
    /// For the one `Deploy` or `Release` that follows on this connection.
    pub challenge: Nonce,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Describe {
    pub service: ServiceId,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub deployment: Signed,
    #[serde(with = "serde_bytes")]
    pub certificate: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Deploy {
    pub deployment: Signed,
    /// One for each model.
    pub keys: Vec<Secret>,
    /// The deployment is public, so the owner signs again, with the keys and the challenge.
    #[serde(with = "serde_bytes")]
    pub proof: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Release {
    pub service: ServiceId,
    /// A fresh HPKE public key, which the evidence is bound to.
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    pub evidence: Evidence,
}

/// A service's record, encrypted to a server's key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    #[serde(with = "serde_bytes")]
    pub encapsulated: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub ciphertext: Vec<u8>,
}

impl Request for Attest {
    const PATH: &str = "/v1/attest";
    type Answer = Attestation;
}

impl Request for Describe {
    const PATH: &str = "/v1/describe";
    type Answer = Option<Listing>;
}

impl Request for Deploy {
    const PATH: &str = "/v1/deploy";
    type Answer = Listing;
}

impl Request for Release {
    const PATH: &str = "/v1/release";
    type Answer = Envelope;
}

/// Bytes that are wiped when dropped and have no `Debug` output.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secret(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Drop for Secret {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.0);
    }
}

impl Secret {
    pub fn to_key(&self) -> Result<Key, Error> {
        let bytes = self.0[..].try_into();
        bytes.map(Key::from_bytes).map_err(|_| Error::Invalid("a key has 32 bytes".into()))
    }
}

impl Deploy {
    pub const PROOF_LABEL: &str = "cloister/deploy-request/v1";

    /// What `proof` signs.
    pub fn proven<'a>(&'a self, challenge: &'a Nonce) -> Vec<&'a [u8]> {
        let keys = self.keys.iter().map(|key| &key.0[..]);
        [challenge, &self.deployment.bytes[..]].into_iter().chain(keys).collect()
    }
}

pub(crate) fn encode(message: &impl Serialize) -> Zeroizing<Vec<u8>> {
    // Sized up front, so that growing it leaves no copy of a key behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(16 << 10));
    ciborium::into_writer(message, &mut *bytes).expect("writing to memory succeeds");
    bytes
}

/// The parser's own message could quote a secret, so it is dropped.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    ciborium::from_reader(bytes).map_err(|_| {
        Error::Invalid("a key-service message is malformed, or is from a newer release".into())
    })
}
