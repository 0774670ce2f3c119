//! Ordinary HTTP and HTTPS, for storage and collateral. Nothing secret is sent this way, and
//! nothing that comes back is believed. It goes through [`Network`], so it works over the relay.

use std::error::Error as _;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::http::Extensions;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{
    CaptureConnection, Connected, Connection, capture_connection,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use crate::{Error, Failure, Network, Stream, within};

const MAX_ANSWER_BYTES: usize = 32 << 20;

/// An HTTP/1.1 client that trusts the public certificate authorities, and reuses its connections.
pub struct HttpClient {
    connector: Connector,
    /// Built for the first request, so that `most_idle` can be set before.
    pool: OnceLock<Pool>,
    /// The most idle connections to keep to each host. Set it before the first request.
    pub most_idle: usize,
    /// The time allowed for one request, including connecting, a retry and reading the answer.
    pub time_limit: Duration,
}

type Pool = Client<Connector, Full<Bytes>>;

/// Opens the pool's connections through a [`Network`], with TLS unless the URL is `http://`.
#[derive(Clone)]
struct Connector {
    network: Network,
    tls: TlsConnector,
}

/// When a connection was opened.
#[derive(Clone)]
struct OpenedAt(Instant);

/// Appends `path` to the URL `base`, which must be HTTP or HTTPS.
pub fn http_url(base: &str, path: &str) -> Result<Uri, Error> {
    let url = format!("{}{path}", base.trim().trim_end_matches('/')).parse().ok();
    let url = url.filter(|url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && address(url).is_some()
    });
    url.ok_or_else(|| Error::Invalid(format!("{base:?} is not a URL like http://host:port")))
}

/// The host and the port of `url`. Without a port, the scheme's default is used.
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
    /// Makes a client that also trusts the certificate `authorities`, in PEM.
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
        Ok(Self {
            connector: Connector { network, tls: Arc::new(config).into() },
            pool: OnceLock::new(),
            most_idle: 16,
            time_limit: Duration::from_secs(10),
        })
    }

    /// Sends `request`, and reads an answer of up to 32 MiB. A request that fails on a reused
    /// connection is sent once more on a new one, so it must be safe to repeat.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let url = request.uri().clone();
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let origin = format!("{}://{authority}", url.scheme_str().unwrap_or_default());
        let send = async {
            let mut request = request.map(Full::new);
            // The pool would drop a default port from this header, which S3's signature covers.
            request.headers_mut().insert("host", authority.parse()?);
            let (mut first, started) = (request.clone(), Instant::now());
            let connection = capture_connection(&mut first);
            let pool = self.pool.get_or_init(|| self.connector.pool(self.most_idle));
            match exchange(pool, first).await {
                // The pool itself retries only requests of which it has written nothing.
                Err(_) if was_open_before(&connection, started) => {
                    exchange(&self.connector.pool(0), request).await
                }
                answer => answer,
            }
        };
        let answer = within(self.time_limit, send).await;
        answer.map_err(|cause| Error::Network(format!("cannot reach {origin}: {cause}")))
    }
}

async fn exchange(pool: &Pool, request: Request<Full<Bytes>>) -> Result<Response<Bytes>, Failure> {
    // The pool's own message names only the stage that failed.
    let answer = pool.request(request).await;
    let answer = answer.map_err(|error| error.source().unwrap_or(&error).to_string())?;
    let (head, body) = answer.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes();
    Ok(Response::from_parts(head, body))
}

fn was_open_before(connection: &CaptureConnection, time: Instant) -> bool {
    let mut extras = Extensions::new();
    if let Some(connected) = &*connection.connection_metadata() {
        connected.get_extras(&mut extras);
    }
    extras.get().is_some_and(|OpenedAt(opened)| *opened < time)
}

impl Connector {
    fn pool(&self, most_idle: usize) -> Pool {
        Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(most_idle)
            .pool_idle_timeout(None)
            .build(self.clone())
    }

    async fn connect(self, url: Uri) -> Result<TokioIo<Stream>, Failure> {
        let (host, port) = address(&url).ok_or("it has no host")?;
        let mut stream = self.network.connect(host, port).await?;
        if url.scheme_str() != Some("http") {
            stream =
                Box::new(self.tls.connect(ServerName::try_from(host.to_owned())?, stream).await?);
        }
        Ok(TokioIo::new(stream))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Failure;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Failure>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().connect(url))
    }
}

impl Connection for Stream {
    /// The pool calls this once, as soon as the connection is open.
    fn connected(&self) -> Connected {
        Connected::new().extra(OpenedAt(Instant::now()))
    }
}
