//! Generating keys and certificates. Servers use ECDSA P-256, which every stock client accepts.

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use zeroize::Zeroizing;

use crate::{Error, TlsIdentity};

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

impl TlsIdentity {
    /// Generates a key and a self-signed server certificate, which only evidence can vouch for.
    pub fn self_signed(name: &str) -> Result<Self, Error> {
        Self::generate(|pair| server_params(name, &[])?.self_signed(pair))
    }

    /// Generates a P-256 key, and calls `certify` to make its certificate.
    pub fn generate(
        certify: impl FnOnce(&KeyPair) -> Result<rcgen::Certificate, rcgen::Error>,
    ) -> Result<Self, Error> {
        let pair = Zeroizing::new(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?);
        Ok(Self { certificate: certify(&pair)?.der().to_vec(), key: pair.serialize_der() })
    }

    /// Makes a self-signed client certificate for a `key` in PKCS #8.
    pub fn for_client(name: &str, key: Vec<u8>) -> Result<Self, Error> {
        let (identity, mut params) =
            (Self { certificate: Vec::new(), key }, CertificateParams::default());
        params.distinguished_name.push(DnType::CommonName, name);
        let certificate = params.self_signed(&*identity.key_pair()?)?.der().to_vec();
        Ok(identity.with_certificate(certificate))
    }

    /// The key, for signing certificates.
    pub fn key_pair(&self) -> Result<Zeroizing<KeyPair>, rcgen::Error> {
        KeyPair::try_from(&self.key[..]).map(Zeroizing::new)
    }

    /// The key's public half, without the name of its algorithm.
    pub fn public_key(&self) -> Result<Vec<u8>, Error> {
        Ok(self.key_pair()?.public_key_raw().to_vec())
    }
}

/// The parameters of a server certificate that is valid for loopback and for `hosts`.
pub fn server_params(name: &str, hosts: &[String]) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new([&LOOPBACK.map(String::from), hosts].concat())?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Invalid(format!("cannot make a certificate: {error}"))
    }
}
