//! The other half of one client's connection, which is opened again whenever it has to be.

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

use crate::{Error, Kind, Link, Verdict};

/// A crowded server may end a connection just as a request sets out on it, and the next one too.
const ATTEMPTS: usize = 4;

pub(super) struct Upstream {
    link: Arc<Link>,
    kept: Mutex<Option<Kept>>,
}

struct Kept {
    sender: Sender,
    authority: String,
    verdict: Arc<Verdict>,
    /// How many were opened before it.
    number: u64,
    is_broken: bool,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Upstream {
    pub fn new(link: Arc<Link>) -> Self {
        Self { link, kept: Mutex::new(None) }
    }

    /// Requests change nothing, so one whose connection ends before its answer is sent again.
    pub async fn send(&self, head: &Parts, body: Bytes) -> Result<Response<Incoming>, Refusal> {
        let send = async {
            let authorization = self.link.authorization();
            let answer = self.persist(head, &body).await?;
            let is_unauthorized = answer.status() == StatusCode::UNAUTHORIZED
                || answer.headers().get("grpc-status").is_some_and(|status| status == "16");
            match is_unauthorized && self.link.renew(authorization).await {
                true => self.persist(head, &body).await,
                false => Ok(answer),
            }
        };
        send.await.map_err(|error: Error| {
            tracing::warn!("{error}");
            Refusal::new(StatusCode::BAD_GATEWAY, error)
        })
    }

    async fn persist(&self, head: &Parts, body: &Bytes) -> Result<Response<Incoming>, Error> {
        for _ in 1..ATTEMPTS {
            if let Ok(answer) = self.attempt(head, body).await? {
                return Ok(answer);
            }
        }
        self.attempt(head, body).await?.map_err(failed)
    }

    /// The inner error is that of a connection that was open.
    async fn attempt(
        &self,
        head: &Parts,
        body: &Bytes,
    ) -> Result<hyper::Result<Response<Incoming>>, Error> {
        let (mut slot, is_two) = (self.kept.lock().await, head.version == Version::HTTP_2);
        let is_usable = match slot.as_mut().filter(|kept| !kept.is_broken && !kept.verdict.is_due())
        {
            Some(Kept { sender: Sender::One(sender), .. }) => sender.ready().await.is_ok(),
            Some(Kept { sender: Sender::Two(sender), .. }) => sender.ready().await.is_ok(),
            None => false,
        };
        let next = slot.as_ref().map_or(0, |kept| kept.number + 1);
        let kept = match &mut *slot {
            Some(kept) if is_usable => kept,
            slot => slot.insert(Kept::open(&self.link, is_two, next).await?),
        };
        let (request, number) = (self.request(head, body, &kept.authority)?, kept.number);
        let answer = match &mut kept.sender {
            Sender::One(sender) => {
                let sent = sender.send_request(request);
                drop(slot);
                sent.await
            }
            Sender::Two(sender) => {
                let sent = sender.send_request(request);
                drop(slot);
                sent.await
            }
        };
        if answer.is_err() {
            let mut slot = self.kept.lock().await;
            slot.iter_mut().for_each(|kept| kept.is_broken |= kept.number == number);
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
                self.link.authorization().and_then(|text| HeaderValue::from_str(&text).ok());
            value.map(|value| headers.insert(AUTHORIZATION, value));
        }
        request.method(&head.method).body(body.clone().into()).map_err(Error::input)
    }
}

impl Kept {
    async fn open(link: &Link, is_two: bool, number: u64) -> Result<Self, Error> {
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
        Ok(Self { sender, authority, verdict, number, is_broken: false })
    }
}

fn failed(cause: hyper::Error) -> Error {
    Error::new(Kind::Network, format!("the request to the server failed: {cause}"))
}
