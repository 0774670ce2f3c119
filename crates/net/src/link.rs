//! Mutual TLS 1.3 between two ends that know each other's public key, with raw public keys
//! (RFC 7250) in place of certificates. It depends on no authority and no clock.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName,
    ServerConfig, SignatureScheme,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::{Endpoint, Error, Network, Stream, ed25519_pkcs8, provider};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The bytes that one system call reads or writes. By itself, rustls reads only 4 KiB at a time.
const BUFFER_BYTES: usize = 64 << 10;

/// An Ed25519 key of one end of a [`Link`].
pub struct LinkKey(Arc<CertifiedKey>);

/// Opens links to the holder of one key.
pub struct LinkConnector(TlsConnector);

/// Accepts links from the holder of one key.
#[derive(Clone)]
pub struct LinkAcceptor(TlsAcceptor);

/// A connection whose two ends have both proved their keys. It carries bytes from the end that
/// opened it to the end that accepted it.
pub struct Link(Box<TlsStream<BufReader<Stream>>>);

/// Accepts one public key, as a SubjectPublicKeyInfo in DER.
#[derive(Debug)]
struct PinnedKey(CertificateDer<'static>);

impl LinkKey {
    /// The key with this secret `seed` (RFC 8032).
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        let der = PrivatePkcs8KeyDer::from(ed25519_pkcs8(seed));
        let key = provider().key_provider.load_private_key(der.into()).expect("any seed is a key");
        let public = key.public_key().expect("Ed25519 keys have a public half").to_vec();
        Self(Arc::new(CertifiedKey::new(vec![public.into()], key)))
    }

    fn pinned(&self) -> Arc<PinnedKey> {
        Arc::new(PinnedKey(self.0.cert[0].clone()))
    }
}

impl LinkConnector {
    /// Both ends must name the same `protocol` for ALPN.
    pub fn new(own: &LinkKey, peer: &LinkKey, protocol: &[u8]) -> Self {
        let own = AlwaysResolvesClientRawPublicKeys::new(own.0.clone());
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(peer.pinned())
            .with_client_cert_resolver(Arc::new(own));
        config.alpn_protocols = vec![protocol.to_vec()];
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        Self(Arc::new(config).into())
    }

    /// Connects to `endpoint`. The error is [`Error::Untrusted`] if either end refuses the other.
    pub async fn open(&self, network: &Network, endpoint: &Endpoint) -> Result<Link, Error> {
        handshake(async {
            let socket = network.connect(&endpoint.host.to_str(), endpoint.port).await?;
            let mut stream = self.0.connect(endpoint.host.clone(), BufReader::new(socket)).await?;
            // In TLS 1.3, a client has finished before the server checks its key.
            stream.read_u8().await?;
            stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
            Ok(stream.into())
        })
        .await
    }
}

impl LinkAcceptor {
    /// Both ends must name the same `protocol` for ALPN.
    pub fn new(own: &LinkKey, peer: &LinkKey, protocol: &[u8]) -> Self {
        let own = AlwaysResolvesServerRawPublicKeys::new(own.0.clone());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(peer.pinned())
            .with_cert_resolver(Arc::new(own));
        config.alpn_protocols = vec![protocol.to_vec()];
        config.send_tls13_tickets = 0;
        Self(Arc::new(config).into())
    }

    /// Completes a handshake. The error is [`Error::Untrusted`] if either end refuses the other.
    pub async fn open(&self, socket: Stream) -> Result<Link, Error> {
        handshake(async {
            let mut stream = self.0.accept(BufReader::with_capacity(BUFFER_BYTES, socket)).await?;
            stream.write_u8(0).await?;
            stream.flush().await?;
            Ok(stream.into())
        })
        .await
    }
}

impl Link {
    /// Returns once the kernel has taken all of `bytes`.
    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.0.write_all(bytes).await.map_err(explain)?;
        self.0.flush().await.map_err(explain)
    }

    /// Fills `bytes`.
    pub async fn receive(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.0.read_exact(bytes).await.map(drop).map_err(explain)
    }

    /// Returns when the link has broken with nothing left to receive. It consumes no bytes.
    pub async fn broken(&mut self) -> Error {
        match self.0.fill_buf().await {
            Ok([]) => explain(ErrorKind::UnexpectedEof.into()),
            Ok(_) => std::future::pending().await,
            Err(error) => explain(error),
        }
    }
}

async fn handshake(
    work: impl Future<Output = io::Result<TlsStream<BufReader<Stream>>>>,
) -> Result<Link, Error> {
    match timeout(HANDSHAKE_LIMIT, work).await {
        Ok(done) => done.map(|stream| Link(stream.into())).map_err(explain),
        Err(_) => Err(Error::Network(format!("no answer within {HANDSHAKE_LIMIT:?}"))),
    }
}

fn explain(error: io::Error) -> Error {
    use rustls::Error::{AlertReceived, DecryptError, InvalidCertificate, NoApplicationProtocol};
    let Some(refusal) = error.get_ref().and_then(|cause| cause.downcast_ref()) else {
        return Error::Network(match error.kind() {
            ErrorKind::UnexpectedEof => "the connection was closed".into(),
            _ => error.to_string(),
        });
    };
    let cause = match refusal {
        InvalidCertificate(_) => "it does not have the expected key",
        AlertReceived(AlertDescription::AccessDenied) => "it expects another key",
        NoApplicationProtocol | AlertReceived(AlertDescription::NoApplicationProtocol) => {
            "it speaks another protocol, or another version"
        }
        DecryptError | AlertReceived(AlertDescription::BadRecordMac) => {
            "a record was modified or replayed"
        }
        _ => "it does not follow the protocol",
    };
    Error::Untrusted(cause.into())
}

impl PinnedKey {
    fn check(&self, found: &CertificateDer) -> Result<(), rustls::Error> {
        (*found == self.0)
            .then_some(())
            .ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The methods that rustls' traits for verifying servers and clients have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &self.0[..].into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PinnedKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for PinnedKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROTOCOL: &[u8] = b"test/1";

    fn key(number: u8) -> LinkKey {
        LinkKey::from_seed(&[number; 32])
    }

    /// Connects to an end that has key 2 and expects key 1.
    async fn connect(own: &LinkKey, expected: u8, protocol: &[u8]) -> [Result<Link, Error>; 2] {
        let listener = Network::Direct.listen("127.0.0.1:0").await.unwrap();
        let endpoint = listener.address.parse().unwrap();
        let connector = LinkConnector::new(own, &key(expected), protocol);
        let acceptor = LinkAcceptor::new(&key(2), &key(1), PROTOCOL);
        let accept = async { acceptor.open(listener.next().await.0).await };
        tokio::join!(connector.open(&Network::Direct, &endpoint), accept).into()
    }

    #[tokio::test]
    async fn bytes_arrive_in_order_and_a_closed_link_is_noticed() {
        let [mut sender, mut receiver] = connect(&key(1), 2, PROTOCOL).await.map(Result::unwrap);
        let sent = Vec::from_iter((0..3_000_000_u32).map(|at| (at % 251) as u8));
        let mut received = vec![0; sent.len()];
        tokio::try_join!(sender.send(&sent), receiver.receive(&mut received)).unwrap();
        assert!(sent == received);
        drop(sender);
        assert_eq!(receiver.broken().await.to_string(), "the connection was closed");
    }

    #[tokio::test]
    async fn both_ends_fail_unless_keys_and_protocol_match() {
        // It shows the right public key, but signs with another.
        let impostor =
            LinkKey(CertifiedKey::new(key(1).0.cert.clone(), key(3).0.key.clone()).into());
        for (own, expected, protocol, cause) in [
            (key(3), 2, PROTOCOL, "it does not have the expected key"),
            (impostor, 2, PROTOCOL, "it does not have the expected key"),
            (key(1), 3, PROTOCOL, "it expects another key"),
            (key(1), 2, b"test/2", "it speaks another protocol, or another version"),
        ] {
            let [opened, accepted] = connect(&own, expected, protocol).await;
            assert!(matches!(opened, Err(Error::Untrusted(_))), "{cause}");
            assert_eq!(accepted.err().unwrap().to_string(), cause);
        }
    }
}
