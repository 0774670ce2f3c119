//! Plain HTTP and gRPC on loopback, passed on over attested connections with the caller's credential.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use cloister_keys::https::{self, HTTP_1, HTTP_2};
use cloister_platform::Listener;
use cloister_serve::{connection, grpc};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::sync::{Mutex, Notify};

use crate::{Error, Kind, Link, Verdict};

const MAX_CONNECTIONS: usize = 256;
const WINDOW_BYTES: usize = 1 << 20;

/// The other half of one client's connection.
struct Upstream {
    sender: Sender,
    authority: String,
    verdict: Arc<Verdict>,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

/// Serves until the future is dropped.
pub async fn serve(link: Link, listener: Listener) -> Infallible {
    let link = Arc::new(link);
    https::accept(listener, MAX_CONNECTIONS, |socket| {
        let (link, upstream) = (link.clone(), Arc::new(Mutex::new(None)));
        let router = Router::new()
            .fallback(async move |request: Request| answer(&link, &upstream, request).await);
        async move {
            let manners = connection::Manners {
                window: WINDOW_BYTES,
                is_crowded: &|| false,
                moving: &Notify::new(),
            };
            connection::speak(socket, (router, ()), manners, std::future::pending()).await;
        }
    })
    .await
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

async fn answer(link: &Link, upstream: &Mutex<Option<Upstream>>, request: Request) -> Response {
    let is_grpc = request.uri().path().starts_with(grpc::SERVICE);
    let refuse = |status, message: &str| match is_grpc {
        true => grpc::failure(status, message),
        false => (status, axum::Json(json!({"error": message}))).into_response(),
    };
    // A web page could otherwise call with this machine's credential.
    let named =
        request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let named = request.uri().authority().or(named.as_ref());
    if request.headers().contains_key(ORIGIN)
        || !named.is_some_and(|named| is_loopback(named.host()))
    {
        return refuse(
            StatusCode::FORBIDDEN,
            "the proxy answers only programs that call it by a loopback address",
        );
    }
    forward(link, upstream, request).await.unwrap_or_else(|error| {
        tracing::warn!("{error}");
        refuse(StatusCode::BAD_GATEWAY, &error.to_string())
    })
}

async fn forward(
    link: &Link,
    upstream: &Mutex<Option<Upstream>>,
    mut request: Request,
) -> Result<Response, Error> {
    let (mut kept, is_two) = (upstream.lock().await, request.version() == Version::HTTP_2);
    let mut usable = kept.take().filter(|kept| !kept.verdict.is_due());
    let is_ready = match usable.as_mut().map(|kept| &mut kept.sender) {
        Some(Sender::One(sender)) => sender.ready().await.is_ok(),
        Some(Sender::Two(sender)) => sender.ready().await.is_ok(),
        None => false,
    };
    let Upstream { sender, authority, .. } = match usable.filter(|_| is_ready) {
        Some(usable) => kept.insert(usable),
        None => kept.insert(Upstream::open(link, is_two).await?),
    };

    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let uri = if is_two { format!("https://{authority}{path}") } else { path.into() };
    *request.uri_mut() = Uri::try_from(uri).map_err(Error::input)?;
    if let Some(value) =
        link.authorization.as_ref().and_then(|value| HeaderValue::from_str(value).ok())
    {
        request.headers_mut().insert(AUTHORIZATION, value);
    }
    let answer = match sender {
        Sender::One(sender) => sender.send_request(request).await,
        Sender::Two(sender) => {
            let sent = sender.send_request(request);
            drop(kept);
            sent.await
        }
    };
    Ok(answer.map_err(failed)?.map(Body::new))
}

impl Upstream {
    async fn open(link: &Link, is_two: bool) -> Result<Self, Error> {
        let (line, verdict) = link
            .anywhere(Duration::MAX, |url| link.dial(url, if is_two { HTTP_2 } else { HTTP_1 }))
            .await?;
        let (stream, authority) = (TokioIo::new(line.stream), line.endpoint.authority());
        let sender = if is_two {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), stream).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::Two(sender)
        } else {
            let (sender, connection) = http1::handshake(stream).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::One(sender)
        };
        Ok(Self { sender, authority, verdict })
    }
}

fn failed(cause: hyper::Error) -> Error {
    Error::new(Kind::Network, format!("the request to the server failed: {cause}"))
}
