//! Certificates. Those of servers are all ECDSA P-256, which every stock client accepts.
//!
//! A service's identity is an authority of its own, whose key never leaves the key service. Servers
//! get short-lived certificates from it.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use cloister_attest::{Checks, Time};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use serde::{Deserialize, Serialize};
use x509_parser::oid_registry::{
    OID_EC_P256, OID_NIST_EC_P384, OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519,
};
use x509_parser::prelude::{FromDer, X509Certificate};
use zeroize::Zeroizing;

use crate::protocol::Secret;
use crate::{Deployment, Description, Error, Fingerprint, Owner, OwnerKey, ServiceId};

/// A server's certificate has its service's ID as a URI with this start.
const SERVICE_URI: &str = "urn:cloister:service:";
/// And the version of the deployment that the server was given with it.
const VERSION_URI: &str = "urn:cloister:version:";
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
/// How far a client's clock may be behind the key service's.
const SKEW: Duration = Duration::from_secs(300);
/// What comes before a key's 32 bytes in DER, by RFC 8410.
const ED25519_PUBLIC: [u8; 12] = *b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const ED25519_PRIVATE: [u8; 16] =
    *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsIdentity {
    #[serde(with = "serde_bytes")]
    certificate: Vec<u8>,
    /// PKCS #8.
    pub(super) key: Secret,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Authority(TlsIdentity);

/// The service that a certificate says it belongs to. Anyone can say so: this only tells a client
/// which service to ask the key service about.
pub fn claimed_service(certificate: &[u8]) -> Option<ServiceId> {
    uri(certificate, SERVICE_URI)
}

/// Checks that a server's `certificate` is from the service's authority, is valid `now`, and came
/// with that deployment or a later one. Gives its end.
pub fn check_server(
    certificate: &[u8],
    service: &Description,
    now: Time,
    checks: &mut Checks,
) -> Option<Time> {
    let authority = &service.authority[..];
    let issued = || {
        let (from, until) = validity(certificate)?;
        let (authorities, certificate) =
            (Vec::from_iter(service.authorities().map(CertificateDer::from)), certificate.into());
        let anchors = authorities.iter().map(|der| webpki::anchor_from_trusted_cert(der).ok());
        let anchors: Vec<_> = anchors.collect::<Option<_>>()?;
        let (algorithms, usage) =
            ([webpki::ring::ECDSA_P256_SHA256], webpki::KeyUsage::server_auth());
        let then = UnixTime::since_unix_epoch(Duration::from_secs(from.0));
        let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
        parsed.verify_for_usage(&algorithms, &anchors, &[], then, usage, None, None).ok()?;
        Some((from, until))
    };
    let problem = "the server does not have the identity of its service: it is an impostor, or has \
                   not been given the newest deployment";
    let expected = format!("issued by {}", Fingerprint::of(authority));
    let (from, until) =
        checks.attempt("certificate", &expected, issued().ok_or("another issuer"), problem)?;
    let problem = match now < from {
        true => "the server's certificate is not valid yet; check this machine's clock",
        false => {
            "the server's certificate has expired: it is cut off from the key service, and \
                  may have missed a revocation"
        }
    };
    let values = (format!("valid at {now}"), format!("valid from {from} to {until}"));
    checks.require("dates of the certificate", (from..=until).contains(&now), values, problem)?;
    let (newest, found) = (service.deployment.version, uri(certificate, VERSION_URI).unwrap_or(0));
    let problem = "the server has an older deployment: it is cut off from the key service";
    checks.require(
        "the server's deployment",
        found >= newest,
        (format!("version {newest} or later"), found),
        problem,
    )?;
    Some(until)
}

/// The key of a client's certificate, if that is of Ed25519.
pub fn owner_key(certificate: &[u8]) -> Option<OwnerKey> {
    Some(OwnerKey(public_key(certificate)?.strip_prefix(&ED25519_PUBLIC)?.try_into().ok()?))
}

pub fn to_pem(certificate: &[u8]) -> String {
    block("CERTIFICATE", certificate)
}

fn block(tag: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(tag, der), config)
}

/// The first certificate of a file in PEM or DER.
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

pub(super) fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    Some(X509Certificate::from_der(certificate).ok()?.1.tbs_certificate.subject_pki.raw)
}

pub(crate) fn check_host(name: &str) -> Result<(), String> {
    let host = ServerName::try_from(name.strip_prefix("*.").unwrap_or(name));
    host.map(drop).map_err(|_| format!("{name:?} is not a host name or an IP address"))
}

fn uri<T: FromStr>(certificate: &[u8], start: &str) -> Option<T> {
    let certificate = CertificateDer::from(certificate);
    let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
    parsed.valid_uri_names().find_map(|uri| uri.strip_prefix(start)?.parse().ok())
}

fn validity(certificate: &[u8]) -> Option<(Time, Time)> {
    let validity = X509Certificate::from_der(certificate).ok()?.1.validity().clone();
    let time = |time: x509_parser::time::ASN1Time| Time(time.timestamp().try_into().unwrap_or(0));
    Some((time(validity.not_before), time(validity.not_after)))
}

impl TlsIdentity {
    /// With a new key, which only evidence can vouch for.
    pub fn self_signed(name: &str) -> Result<Self, Error> {
        Self::generate(|pair| server(name, &[])?.self_signed(pair))
    }

    /// A client's, whose key is the owner's own.
    pub fn of(owner: &Owner) -> Result<Self, Error> {
        let key = Secret([&ED25519_PRIVATE[..], owner.seed().expose()].concat());
        let pair = Zeroizing::new(KeyPair::try_from(&key.0[..]).map_err(unmade)?);
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Cloister party");
        Ok(Self { certificate: params.self_signed(&*pair).map_err(unmade)?.der().to_vec(), key })
    }

    /// The certificate and then the secret key.
    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(to_pem(&self.certificate) + &block("PRIVATE KEY", &self.key.0))
    }

    pub(crate) fn public_key(&self) -> Result<Vec<u8>, Error> {
        let pair = Zeroizing::new(KeyPair::try_from(&self.key.0[..]).map_err(unmade)?);
        Ok(pair.public_key_raw().to_vec())
    }

    /// The same key under another certificate.
    pub(crate) fn with_certificate(self, certificate: Vec<u8>) -> Self {
        Self { certificate, ..self }
    }

    /// In DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    pub fn expiry(&self) -> Time {
        validity(&self.certificate).map_or(Time(0), |(_, until)| until)
    }

    fn generate(
        certify: impl FnOnce(&KeyPair) -> Result<rcgen::Certificate, rcgen::Error>,
    ) -> Result<Self, Error> {
        let generated = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
            .map(Zeroizing::new)
            .and_then(|pair| {
                Ok(Self {
                    certificate: certify(&pair)?.der().to_vec(),
                    key: Secret(pair.serialize_der()),
                })
            });
        generated.map_err(unmade)
    }
}

fn unmade(error: rcgen::Error) -> Error {
    Error::Invalid(format!("cannot make a certificate: {error}"))
}

/// A P-256 public key.
struct Point<'a>(&'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Authority {
    pub fn generate() -> Result<Self, Error> {
        TlsIdentity::generate(|pair| Self::params(pair).self_signed(pair)).map(Self)
    }

    pub fn certificate(&self) -> &[u8] {
        self.0.certificate()
    }

    pub fn issue(&self, deployment: &Deployment, now: SystemTime) -> Result<TlsIdentity, Error> {
        TlsIdentity::generate(|pair| self.sign(pair, deployment, now))
    }

    /// The same for a key that another enclave keeps to itself.
    pub fn certify(
        &self,
        key: &[u8],
        deployment: &Deployment,
        now: SystemTime,
    ) -> Result<Vec<u8>, Error> {
        Ok(self.sign(&Point(key), deployment, now).map_err(unmade)?.der().to_vec())
    }

    fn sign(
        &self,
        key: &impl PublicKeyData,
        deployment: &Deployment,
        now: SystemTime,
    ) -> Result<rcgen::Certificate, rcgen::Error> {
        let Deployment { service, version, names, certificate_age, .. } = deployment;
        let mut params = server(service.name(), names)?;
        for uri in [format!("{SERVICE_URI}{service}"), format!("{VERSION_URI}{version}")] {
            params.subject_alt_names.push(SanType::URI(uri.try_into()?));
        }
        params.not_before = (now - SKEW).into();
        params.not_after = (now + Duration::from_secs(*certificate_age)).into();
        params.use_authority_key_identifier_extension = true;
        let own = Zeroizing::new(KeyPair::try_from(&self.0.key.0[..])?);
        params.signed_by(key, &Issuer::new(Self::params(&own), &*own))
    }

    /// They follow from the key, and must stay so: certificates name their issuer by them.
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

/// Valid for loopback and for `hosts`.
fn server(name: &str, hosts: &[String]) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new([&LOOPBACK.map(String::from), hosts].concat())?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}
