//! Who may call a service. Only digests are listed, so the list can be public.

use std::fmt;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::Deployment;

/// The SHA-256 of a token or of a certificate in DER.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(#[serde(with = "serde_bytes")] [u8; 32]);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Callers {
    Anyone,
    /// The fingerprints of the owners' own tokens, in hex. Invited clients may call too.
    Tokens(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    pub name: String,
    pub credential: Credential,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    Token(Fingerprint),
    /// One whose key the caller has proved to hold.
    Certificate(Fingerprint),
}

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self(digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub(crate) fn bytes(self) -> [u8; 32] {
        self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Deployment {
    /// Digests are compared, so the time that it takes tells nothing about a token.
    pub fn admits(&self, shown: impl IntoIterator<Item = Credential>) -> bool {
        let Callers::Tokens(owners) = &self.callers else { return true };
        shown.into_iter().any(|credential| {
            matches!(credential, Credential::Token(token) if owners.contains(&token.to_string()))
                || self.clients.iter().any(|client| client.credential == credential)
        })
    }

    pub fn takes_certificates(&self) -> bool {
        self.clients.iter().any(|client| matches!(client.credential, Credential::Certificate(_)))
    }
}
