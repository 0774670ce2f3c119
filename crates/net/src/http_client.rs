//! Ordinary HTTP and HTTPS, for storage and collateral. Nothing secret is sent this way, and
//! nothing that comes back is believed. It goes through [`Network`], so it works over the relay.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use crate::{Error, Failure, Network, Stream, within};

const MAX_ANSWER_BYTES: usize = 32 << 20;

type Sender = SendRequest<Full<Bytes>>;

pub struct HttpClient {
    network: Network,
    tls: TlsConnector,
    /// Open connections, each with its scheme and authority.
    idle: Mutex<Vec<(String, Sender)>>,
    pub most_idle: usize,
    pub time_limit: Duration,
}

/// `path` below the URL `base`.
pub fn http_url(base: &str, path: &str) -> Result<Uri, Error> {
    let url = format!("{}{path}", base.trim().trim_end_matches('/')).parse().ok();
    let url = url.filter(|url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && address(url).is_some()
    });
    url.ok_or_else(|| Error::Invalid(format!("{base:?} is not a URL like http://host:port")))
}

/// The host and the port.
pub fn address(url: &Uri) -> Option<(&str, u16)> {
    let host = url.host().filter(|host| !host.is_empty())?;
    let port = match url.authority()?.as_str().strip_prefix(host)? {
        "" if url.scheme_str() == Some("http") => 80,
        "" => 443,
        _ => url.port_u16()?,
    };
    Some((host.trim_matches(['[', ']']), port))
}

impl HttpClient {
    /// `authorities`, in PEM, are accepted beside the public ones.
    pub fn new(network: Network, authorities: Option<&str>) -> Result<Self, Error> {
        let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
        if let Some(pem) = authorities {
            let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten();
            if roots.add_parsable_certificates(certificates).0 == 0 {
                return Err(Error::Invalid(
                    "the authorities' file has no certificate in PEM".into(),
                ));
            }
        }
        let config = ClientConfig::builder_with_provider(crate::provider())
            .with_safe_default_protocol_versions()
            .expect("ring has suites for both")
            .with_root_certificates(roots)
            .with_no_client_auth();
        let (tls, time_limit) = (Arc::new(config).into(), Duration::from_secs(10));
        Ok(Self { network, tls, idle: Mutex::default(), most_idle: 16, time_limit })
    }

    /// A request that meets a closed connection is sent again, so it must be safe to repeat.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let url = request.uri().clone();
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let origin = format!("{}://{authority}", url.scheme_str().unwrap_or_default());
        let send = async {
            let mut request = request.map(Full::new);
            request.headers_mut().insert("host", authority.parse()?);
            *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
            if let Some(sender) = self.take_idle(&origin)
                && let Ok(answer) = self.exchange(sender, request.clone(), &origin).await
            {
                return Ok(answer);
            }
            self.exchange(self.connect(&url).await?, request, &origin).await
        };
        let answer = within(self.time_limit, send).await;
        answer.map_err(|cause| Error::Network(format!("cannot reach {origin}: {cause}")))
    }

    fn take_idle(&self, origin: &str) -> Option<Sender> {
        let mut idle = self.idle.lock().ok()?;
        idle.retain(|(_, sender)| !sender.is_closed());
        let position = idle.iter().rposition(|(found, _)| found == origin)?;
        Some(idle.remove(position).1)
    }

    async fn connect(&self, url: &Uri) -> Result<Sender, Failure> {
        let (host, port) = address(url).ok_or("it has no host")?;
        let mut stream: Stream = self.network.connect(host, port).await?;
        if url.scheme_str() != Some("http") {
            stream =
                Box::new(self.tls.connect(ServerName::try_from(host.to_owned())?, stream).await?);
        }
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn exchange(
        &self,
        mut sender: Sender,
        request: Request<Full<Bytes>>,
        origin: &str,
    ) -> Result<Response<Bytes>, Failure> {
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes();
        if let Some(mut idle) = self.idle.lock().ok().filter(|idle| idle.len() < self.most_idle) {
            idle.push((origin.into(), sender));
        }
        Ok(Response::from_parts(head, body))
    }
}
