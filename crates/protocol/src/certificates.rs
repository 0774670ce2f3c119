//! What a certificate says about a service or an owner.
//!
//! A service's identity is a certificate authority of its own, whose key never leaves the key
//! service. Servers get short-lived certificates from it.

use std::str::FromStr;
use std::time::Duration;

use cloister_attest::{Checks, Time};
use cloister_net::{Fingerprint, public_key, validity};
use rustls_pki_types::{CertificateDer, UnixTime};

use crate::{OwnerKey, ServiceDescription, ServiceId};

/// The prefix of the URI in a server's certificate that names its service.
pub const SERVICE_URI: &str = "urn:cloister:service:";
/// The prefix of the URI that names the version of the deployment that came with the certificate.
pub const VERSION_URI: &str = "urn:cloister:version:";
/// The DER that precedes a public key's 32 bytes (RFC 8410).
const ED25519_PUBLIC: [u8; 12] = *b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The service that a certificate says it belongs to. Anyone can say so: this only tells a client
/// which service to ask the key service about.
pub fn claimed_service(certificate: &[u8]) -> Option<ServiceId> {
    uri(certificate, SERVICE_URI)
}

/// Checks that a server's `certificate` is from the service's authority, is valid `now`, and came
/// with that deployment or a later one. Returns when it expires.
pub fn check_server(
    certificate: &[u8],
    service: &ServiceDescription,
    now: Time,
    checks: &mut Checks,
) -> Option<Time> {
    let authority = &service.authority[..];
    let issued = || {
        let (from, until) = validity(certificate)?.into_inner();
        let (authorities, certificate) =
            (Vec::from_iter(service.authorities().map(CertificateDer::from)), certificate.into());
        let anchors = authorities.iter().map(|der| webpki::anchor_from_trusted_cert(der).ok());
        let anchors: Vec<_> = anchors.collect::<Option<_>>()?;
        let (algorithms, usage) =
            ([webpki::ring::ECDSA_P256_SHA256], webpki::KeyUsage::server_auth());
        let then = UnixTime::since_unix_epoch(Duration::from_secs(from));
        let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
        parsed.verify_for_usage(&algorithms, &anchors, &[], then, usage, None, None).ok()?;
        Some((Time(from), Time(until)))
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

/// The key in a client's certificate, if it is an Ed25519 key.
pub fn owner_key(certificate: &[u8]) -> Option<OwnerKey> {
    Some(OwnerKey(public_key(certificate)?.strip_prefix(&ED25519_PUBLIC)?.try_into().ok()?))
}

fn uri<T: FromStr>(certificate: &[u8], start: &str) -> Option<T> {
    let certificate = CertificateDer::from(certificate);
    let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
    parsed.valid_uri_names().find_map(|uri| uri.strip_prefix(start)?.parse().ok())
}
