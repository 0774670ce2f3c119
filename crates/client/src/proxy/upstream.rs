//! The connection to a server that belongs to one client's connection. It is reopened as needed.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response, StatusCode, Version};
use bytes::Bytes;
use cloister_net::{HTTP_1, HTTP_2};
use cloister_protocol::inference::Refusal;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;

use crate::{Connector, Error, ErrorKind, Verdict};

/// A busy server may close a connection just as a request is sent on it, even several times in a
/// row.
const ATTEMPTS: usize = 4;

pub(super) struct Upstream {
    connector: Arc<Connector>,
    open: Mutex<Option<ServerConnection>>,
}

struct ServerConnection {
    sender: Sender,
    authority: String,
    verdict: Arc<Verdict>,
    /// How many connections were opened before this one.
    number: u64,
    is_broken: bool,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Upstream {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self { connector, open: Mutex::new(None) }
    }

    /// Requests change nothing, so one whose connection ends before its answer is sent again.
    pub async fn send(&self, head: &Parts, body: Bytes) -> Result<Response<Incoming>, Refusal> {
        let send = async {
            let authorization = self.connector.authorization();
            let answer = self.retry(head, &body).await?;
            let is_unauthorized = answer.status() == StatusCode::UNAUTHORIZED
                || answer.headers().get("grpc-status").is_some_and(|status| status == "16");
            match is_unauthorized && self.connector.renew(authorization).await {
                true => self.retry(head, &body).await,
                false => Ok(answer),
            }
        };
        send.await.map_err(|error: Error| {
            tracing::warn!("{error}");
            Refusal::new(StatusCode::BAD_GATEWAY, error)
        })
    }

    async fn retry(&self, head: &Parts, body: &Bytes) -> Result<Response<Incoming>, Error> {
        for _ in 1..ATTEMPTS {
            if let Ok(answer) = self.attempt(head, body).await? {
                return Ok(answer);
            }
        }
        self.attempt(head, body).await?.map_err(failed)
    }

    /// The outer error is a failure to connect. The inner one is a failure of an open connection,
    /// which is worth a retry.
    async fn attempt(
        &self,
        head: &Parts,
        body: &Bytes,
    ) -> Result<hyper::Result<Response<Incoming>>, Error> {
        let (mut slot, is_http2) = (self.open.lock().await, head.version == Version::HTTP_2);
        let is_usable = match slot.as_mut().filter(|open| !open.is_broken && !open.verdict.is_due())
        {
            Some(ServerConnection { sender: Sender::Http1(sender), .. }) => {
                sender.ready().await.is_ok()
            }
            Some(ServerConnection { sender: Sender::Http2(sender), .. }) => {
                sender.ready().await.is_ok()
            }
            None => false,
        };
        let next = slot.as_ref().map_or(0, |open| open.number + 1);
        let open = match &mut *slot {
            Some(open) if is_usable => open,
            slot => slot.insert(ServerConnection::open(&self.connector, is_http2, next).await?),
        };
        let (request, number) = (self.request(head, body, &open.authority)?, open.number);
        let answer = match &mut open.sender {
            Sender::Http1(sender) => {
                let sent = sender.send_request(request);
                drop(slot);
                sent.await
            }
            Sender::Http2(sender) => {
                let sent = sender.send_request(request);
                drop(slot);
                sent.await
            }
        };
        if answer.is_err() {
            let mut slot = self.open.lock().await;
            slot.iter_mut().for_each(|open| open.is_broken |= open.number == number);
        }
        Ok(answer)
    }

    fn request(&self, head: &Parts, body: &Bytes, authority: &str) -> Result<Request<Body>, Error> {
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut request = match head.version {
            Version::HTTP_2 => Request::builder().uri(format!("https://{authority}{path}")),
            _ => Request::builder().uri(path).header(HOST, authority),
        };
        if let Some(headers) = request.headers_mut() {
            headers.extend(head.headers.clone());
            headers.insert(CONTENT_LENGTH, body.len().into());
            let value =
                self.connector.authorization().and_then(|text| HeaderValue::from_str(&text).ok());
            value.map(|value| headers.insert(AUTHORIZATION, value));
        }
        request.method(&head.method).body(body.clone().into()).map_err(Error::input)
    }
}

impl ServerConnection {
    async fn open(connector: &Connector, is_http2: bool, number: u64) -> Result<Self, Error> {
        let (tls, verdict) = connector
            .with_failover(Duration::MAX, |url| {
                connector.dial(url, if is_http2 { HTTP_2 } else { HTTP_1 })
            })
            .await?;
        let (stream, authority) = (TokioIo::new(tls.stream), tls.endpoint.authority());
        let sender = if is_http2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), stream).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(stream).await.map_err(failed)?;
            tokio::spawn(connection);
            Sender::Http1(sender)
        };
        Ok(Self { sender, authority, verdict, number, is_broken: false })
    }
}

fn failed(cause: hyper::Error) -> Error {
    Error::new(ErrorKind::Network, format!("the request to the server failed: {cause}"))
}
