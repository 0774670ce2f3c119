//! Self-signed certificates and their keys.

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair, SanType};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use serde::{Deserialize, Serialize};

use crate::protocol::Secret;
use crate::{Error, ServiceId};

/// A service's certificate has its ID as a URI with this start.
const SERVICE_URI: &str = "urn:cloister:service:";
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsIdentity {
    #[serde(with = "serde_bytes")]
    certificate: Vec<u8>,
    /// PKCS #8.
    key: Secret,
}

/// The service that a certificate says it belongs to. Anyone can say so: this only tells a client
/// which service to ask the key service about.
pub fn claimed_service(certificate: &[u8]) -> Option<ServiceId> {
    let certificate = CertificateDer::from(certificate);
    let parsed = webpki::EndEntityCert::try_from(&certificate).ok()?;
    parsed.valid_uri_names().find_map(|uri| uri.strip_prefix(SERVICE_URI)?.parse().ok())
}

pub fn to_pem(certificate: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), config)
}

pub(crate) fn check_host(name: &str) -> Result<(), String> {
    let host = ServerName::try_from(name.strip_prefix("*.").unwrap_or(name));
    host.map(drop).map_err(|_| format!("{name:?} is not a host name or an IP address"))
}

impl TlsIdentity {
    /// ECDSA P-256, which every stock client accepts. It is valid for loopback and for `hosts`.
    pub fn generate(service: Option<&ServiceId>, hosts: &[String]) -> Result<Self, Error> {
        let generate = || -> Result<Self, rcgen::Error> {
            let mut params = CertificateParams::new([&LOOPBACK.map(String::from), hosts].concat())?;
            if let Some(id) = service {
                params
                    .subject_alt_names
                    .push(SanType::URI(format!("{SERVICE_URI}{id}").try_into()?));
            }
            let name = service.map_or("Cloister key service", ServiceId::name);
            params.distinguished_name.push(DnType::CommonName, name);
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let pair = zeroize::Zeroizing::new(KeyPair::generate()?);
            let certificate = params.self_signed(&*pair)?.der().to_vec();
            Ok(Self { certificate, key: Secret(pair.serialize_der()) })
        };
        generate().map_err(|error| Error::Invalid(format!("cannot make a certificate: {error}")))
    }

    /// In DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    pub(super) fn server_config(&self) -> Result<ServerConfig, rustls::Error> {
        let key = PrivatePkcs8KeyDer::from(self.key.0.clone());
        let mut config = ServerConfig::builder_with_provider(super::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.clone().into()], key.into())?;
        config.alpn_protocols = vec![super::ALPN.to_vec()];
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
