//! A service's certificate authority.

use std::time::{Duration, SystemTime};

use cloister_net::{Fingerprint, TlsIdentity, server_params};
use cloister_protocol::certificates::{SERVICE_URI, VERSION_URI};
use cloister_protocol::{Deployment, Error};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, SanType,
};
use serde::{Deserialize, Serialize};

/// How far a client's clock may be behind the key service's.
const SKEW: Duration = Duration::from_secs(300);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Authority(TlsIdentity);

/// A P-256 public key.
struct P256PublicKey<'a>(&'a [u8]);

impl PublicKeyData for P256PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Authority {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(TlsIdentity::generate(|pair| Self::params(pair).self_signed(pair))?))
    }

    pub fn certificate(&self) -> &[u8] {
        self.0.certificate()
    }

    pub fn issue(&self, deployment: &Deployment, now: SystemTime) -> Result<TlsIdentity, Error> {
        Ok(TlsIdentity::generate(|pair| self.sign(pair, deployment, now))?)
    }

    /// Like `issue`, but for the public `key` of an enclave that keeps its private key to itself.
    pub fn certify(
        &self,
        key: &[u8],
        deployment: &Deployment,
        now: SystemTime,
    ) -> Result<Vec<u8>, Error> {
        Ok(self
            .sign(&P256PublicKey(key), deployment, now)
            .map_err(cloister_net::Error::from)?
            .der()
            .to_vec())
    }

    fn sign(
        &self,
        key: &impl PublicKeyData,
        deployment: &Deployment,
        now: SystemTime,
    ) -> Result<rcgen::Certificate, rcgen::Error> {
        let Deployment { service, version, names, certificate_age, .. } = deployment;
        let mut params = server_params(service.name(), names)?;
        for uri in [format!("{SERVICE_URI}{service}"), format!("{VERSION_URI}{version}")] {
            params.subject_alt_names.push(SanType::URI(uri.try_into()?));
        }
        params.not_before = (now - SKEW).into();
        params.not_after = (now + Duration::from_secs(*certificate_age)).into();
        params.use_authority_key_identifier_extension = true;
        let own = self.0.key_pair()?;
        params.signed_by(key, &Issuer::new(Self::params(&own), &*own))
    }

    /// The authority's own parameters. They must stay a function of the key alone, because issued
    /// certificates name their issuer by them.
    fn params(pair: &KeyPair) -> CertificateParams {
        let mut params = CertificateParams::default();
        let name = format!(
            "Cloister service {}",
            &Fingerprint::of(pair.public_key_raw()).to_string()[..16]
        );
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params
    }
}
