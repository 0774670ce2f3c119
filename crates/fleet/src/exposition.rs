//! Serves and fetches metrics, over plain HTTP.

use std::convert::Infallible;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use cloister_net::{HttpClient, Listener};
use cloister_protocol::Error;
use hyper::{Method, Request, Uri};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use serde::de::DeserializeOwned;

pub(crate) const MAX_CONNECTIONS: usize = 256;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) type Labels = Vec<(&'static str, String)>;

pub(crate) async fn serve(listener: Listener, router: Router) -> Infallible {
    cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
        cloister_net::answer(socket, router.clone())
    })
    .await
}

pub(crate) fn text(registry: &Registry) -> Response {
    let mut text = String::new();
    encode(&mut text, registry).expect("writing to memory succeeds");
    ([(CONTENT_TYPE, OPEN_METRICS)], text).into_response()
}

/// Sanitises a label's value. Any process can choose its own name, which must not be able to close
/// the quotes.
pub(crate) fn label(text: &str) -> String {
    text.replace(|c: char| c.is_control() || c == '"' || c == '\\', "_")
}

/// Sends a request without a body, and parses the answer as JSON.
pub(crate) async fn ask<T: DeserializeOwned>(
    http: &HttpClient,
    method: Method,
    url: &Uri,
) -> Result<T, Error> {
    let mut request = Request::new(Bytes::new());
    (*request.method_mut(), *request.uri_mut()) = (method, url.clone());
    let answer = http.send(request).await?;
    let read = serde_json::from_slice(answer.body()).ok().filter(|_| answer.status().is_success());
    read.ok_or_else(|| {
        Error::Network(format!(
            "{url} gave an unexpected answer ({}); check the URL",
            answer.status()
        ))
    })
}
