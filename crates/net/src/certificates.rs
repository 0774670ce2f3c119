//! Reading X.509 certificates, and holding one together with its private key.

use std::fmt;
use std::ops::RangeInclusive;

use ring::digest::{SHA256, digest};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use serde::{Deserialize, Serialize};
use x509_parser::oid_registry::{
    OID_EC_P256, OID_NIST_EC_P384, OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519,
};
use x509_parser::prelude::{FromDer, X509Certificate};
use zeroize::{Zeroize, Zeroizing};

/// The DER that precedes a private key's 32 bytes in PKCS #8 (RFC 8410).
const ED25519_PRIVATE: [u8; 16] =
    *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// A certificate and its private key.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsIdentity {
    #[serde(with = "serde_bytes")]
    pub(crate) certificate: Vec<u8>,
    /// PKCS #8.
    #[serde(with = "serde_bytes")]
    pub(crate) key: Vec<u8>,
}

/// The SHA-256 of a token or of a certificate in DER.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(#[serde(with = "serde_bytes")] [u8; 32]);

impl Fingerprint {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    /// The raw digest.
    pub fn bytes(self) -> [u8; 32] {
        self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Converts a certificate from DER to PEM.
pub fn to_pem(certificate: &[u8]) -> String {
    block("CERTIFICATE", certificate)
}

fn block(tag: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(tag, der), config)
}

/// The first certificate of a file in PEM or DER, in DER.
pub fn from_pem(file: &[u8]) -> Option<Vec<u8>> {
    let first = pem::parse_many(file).ok()?.into_iter().find(|block| block.tag() == "CERTIFICATE");
    Some(first.map_or(file.to_vec(), pem::Pem::into_contents)).filter(|der| validity(der).is_some())
}

/// Whether a handshake with the key of `certificate` can be checked here.
pub fn has_usable_key(certificate: &[u8]) -> bool {
    let Ok((_, parsed)) = X509Certificate::from_der(certificate) else { return false };
    let key = parsed.public_key();
    let curve = key.algorithm.parameters.as_ref().and_then(|curve| curve.as_oid().ok());
    if key.algorithm.algorithm == OID_PKCS1_RSAENCRYPTION {
        return key.parsed().is_ok_and(|key| (2048..=8192).contains(&key.key_size()));
    }
    key.algorithm.algorithm == OID_SIG_ED25519
        || curve.is_some_and(|curve| [OID_EC_P256, OID_NIST_EC_P384].contains(&curve))
}

/// A certificate's SubjectPublicKeyInfo, in DER.
pub fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    Some(X509Certificate::from_der(certificate).ok()?.1.tbs_certificate.subject_pki.raw)
}

/// The Ed25519 private key with this `seed`, in PKCS #8.
pub fn ed25519_pkcs8(seed: &[u8; 32]) -> Vec<u8> {
    [&ED25519_PRIVATE[..], seed].concat()
}

/// Checks that a certificate can carry `name`: a host name, a wildcard or an IP address.
pub fn check_host(name: &str) -> Result<(), String> {
    let host = ServerName::try_from(name.strip_prefix("*.").unwrap_or(name));
    host.map(drop).map_err(|_| format!("{name:?} is not a host name or an IP address"))
}

/// When a certificate is valid, in seconds since 1970.
pub fn validity(certificate: &[u8]) -> Option<RangeInclusive<u64>> {
    let validity = X509Certificate::from_der(certificate).ok()?.1.validity().clone();
    let seconds = |time: x509_parser::time::ASN1Time| time.timestamp().try_into().unwrap_or(0);
    Some(seconds(validity.not_before)..=seconds(validity.not_after))
}

impl TlsIdentity {
    /// The certificate and then the private key, in PEM.
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(to_pem(&self.certificate) + &block("PRIVATE KEY", &self.key))
    }

    /// Replaces the certificate, and keeps the key.
    pub fn with_certificate(mut self, certificate: Vec<u8>) -> Self {
        self.certificate = certificate;
        self
    }

    /// The certificate, in DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    /// When the certificate expires, in seconds since 1970.
    pub fn expiry(&self) -> u64 {
        validity(&self.certificate).map_or(0, |valid| *valid.end())
    }

    pub(crate) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.key.clone()).into()
    }
}

impl Drop for TlsIdentity {
    fn drop(&mut self) {
        self.key.zeroize();
    }
}
