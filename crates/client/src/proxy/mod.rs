//! The proxy for stock clients. It takes plain HTTP and gRPC on loopback, and forwards them over
//! attested connections with the caller's credential.
//!
//! A request is read whole, and its tensors are passed on in binary form, so that its size tells
//! the host nothing about their values. That also lets it be sent again if a connection ends.
//!
//! Under `/v1` the proxy also answers OpenAI's API.

mod openai;
mod stream;
mod upstream;

use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, ORIGIN, TE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use cloister_net::connection::{self, ConnectionOptions};
use cloister_net::{Listener, Stream};
use cloister_protocol::inference::rest::with_binary_tensors;
use cloister_protocol::inference::{JSON_LENGTH_HEADER, Refusal, grpc, receipt};
use cloister_vault::random;
pub use openai::accepts;
use openai::{Api, ApiError, LocalUser};
use tokio::task::JoinSet;
use upstream::Upstream;

use crate::Connector;

/// The most that protobuf allows.
const MAX_REQUEST_BYTES: usize = 2 << 30;
const OPTIONS: ConnectionOptions =
    ConnectionOptions { window: 1 << 20, streams: 1000, on_request: &|_| {} };
/// The headers that a server reads. Others are dropped, since they could depend on the values, as a
/// checksum does.
const PASSED_HEADERS: [HeaderName; 8] = [
    CONTENT_ENCODING,
    CONTENT_TYPE,
    TE,
    HeaderName::from_static(JSON_LENGTH_HEADER),
    HeaderName::from_static(receipt::HEADER),
    HeaderName::from_static("authorization"),
    HeaderName::from_static("grpc-encoding"),
    HeaderName::from_static("grpc-timeout"),
];

/// Who may call through the proxy, among the users of this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    /// The user with this UID.
    Id(u32),
    /// Every user.
    Any,
}

impl FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "any" => Ok(Self::Any),
            _ => text
                .parse()
                .map(Self::Id)
                .or(Err("give the number that `id -u NAME` prints, or `any`")),
        }
    }
}

/// Serves `users` until the future is dropped.
pub async fn serve(connector: Connector, listener: Listener, users: Vec<User>) -> Infallible {
    let (connector, users, mut connections) =
        (Arc::new(connector), Arc::new(users), JoinSet::new());
    let api = Arc::new(Api::new(connector.clone()));
    loop {
        let (socket, ends) = listener.next().await;
        let (connector, api, users) = (connector.clone(), api.clone(), users.clone());
        connections.spawn(async move {
            let user = match ends {
                Some(ends) => ends.peer_user().await,
                None => None,
            };
            if users.contains(&User::Any) || user.is_some_and(|id| users.contains(&User::Id(id))) {
                let user = user.map_or_else(|| LocalUser::Unknown(random()), LocalUser::Id);
                admit(socket, connector, api, user).await;
            } else {
                turn_away(socket, user).await;
            }
        });
        while connections.try_join_next().is_some() {}
    }
}

/// Whether `host` is `localhost` or a loopback address.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

async fn admit(socket: Stream, connector: Arc<Connector>, api: Arc<Api>, user: LocalUser) {
    let upstream = Arc::new(Upstream::new(connector));
    let router = Router::new().fallback(async move |request: Request| {
        let refuse = refusing(&request);
        match check_origin(&request) {
            Err(refusal) => refuse(refusal),
            Ok(()) if openai::owns(request.uri().path()) => {
                api.answer(user, request).await.into_response()
            }
            Ok(()) => forward(upstream, request).await.unwrap_or_else(refuse),
        }
    });
    connection::serve(socket, (router, ()), OPTIONS, pending(), pending()).await;
}

/// Refuses one request with an explanation, and closes the connection.
async fn turn_away(socket: Stream, user: Option<u32>) {
    let message = match user {
        Some(user) => format!(
            "the proxy lends its credential only to the user who started it, and this is user \
             {user}; start a proxy of your own, or have it started with --allow-user {user}"
        ),
        None => "the proxy cannot tell which user is calling; if the call is forwarded from \
                 elsewhere, start the proxy with --allow-user any"
            .into(),
    };
    let refusal = Refusal::new(StatusCode::FORBIDDEN, message);
    let router = Router::new().fallback(async move |request: Request| refusing(&request)(refusal));
    connection::serve(socket, (router, ()), OPTIONS, async {}, pending()).await;
}

/// Returns a function that formats a refusal for the protocol of `request`.
fn refusing(request: &Request) -> fn(Refusal) -> Response {
    match request.uri().path() {
        path if path.starts_with(grpc::SERVICE) => |refusal| grpc::refuse(&refusal),
        path if openai::owns(path) => |refusal| ApiError::from(refusal).into_response(),
        _ => Refusal::into_response,
    }
}

/// A web page could otherwise call with this machine's credential.
fn check_origin(request: &Request) -> Result<(), Refusal> {
    let named =
        request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let named = request.uri().authority().or(named.as_ref());
    if request.headers().contains_key(ORIGIN)
        || !named.is_some_and(|named| is_loopback(named.host()))
    {
        let message = "the proxy answers only programs that call it by a loopback address";
        return Err(Refusal::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

async fn forward(upstream: Arc<Upstream>, request: Request) -> Result<Response, Refusal> {
    let (mut head, body) = request.into_parts();
    let passed = head.headers.iter().filter(|(name, _)| PASSED_HEADERS.contains(name));
    head.headers = HeaderMap::from_iter(passed.map(|(name, value)| (name.clone(), value.clone())));
    let call = head.uri.path().strip_prefix(grpc::SERVICE);
    if call == Some("ModelStreamInfer") {
        return Ok(stream::answer(upstream, head, body));
    }
    let body = to_bytes(body, MAX_REQUEST_BYTES).await.map_err(unreadable)?;
    let body = match call {
        Some("ModelInfer") => grpc::with_raw_tensors(body)?,
        None if head.method == Method::POST && head.uri.path().ends_with("/infer") => {
            with_binary_tensors(&mut head.headers, body)?
        }
        _ => body,
    };
    Ok(upstream.send(&head, body).await?.map(Body::new))
}

fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    let message = format!("the request did not arrive whole, or takes over 2 GiB: {cause}");
    Refusal::new(StatusCode::BAD_REQUEST, message)
}
