//! How the host's tools tell of themselves: plain HTTP, Prometheus's text, and the log.

use std::convert::Infallible;
use std::fmt::Display;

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

/// Logs a lasting failure once, and its end.
#[derive(Default)]
pub(crate) struct Complaint(Option<String>);

impl Complaint {
    pub fn note(&mut self, problem: Option<impl Display>) {
        match (problem, self.0.take()) {
            (Some(problem), None) => {
                tracing::warn!("{problem}");
                self.0 = Some(problem.to_string());
            }
            (Some(_), said) => self.0 = said,
            (None, Some(said)) => tracing::info!("in order again, after: {said}"),
            (None, None) => {}
        }
    }
}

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

/// Any process can choose its own name, so it must not be able to end a label's quotes.
pub(crate) fn label(text: &str) -> String {
    text.replace(|c: char| c.is_control() || c == '"' || c == '\\', "_")
}

pub(crate) async fn ask<T: DeserializeOwned>(
    web: &HttpClient,
    method: Method,
    url: &Uri,
) -> Result<T, Error> {
    let mut request = Request::new(Bytes::new());
    (*request.method_mut(), *request.uri_mut()) = (method, url.clone());
    let answer = web.send(request).await?;
    let read = serde_json::from_slice(answer.body()).ok().filter(|_| answer.status().is_success());
    read.ok_or_else(|| {
        Error::Network(format!(
            "{url} gave an unexpected answer ({}); check the URL",
            answer.status()
        ))
    })
}
