//! The protocol's routes, and who may use them.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use cloister_keys::{Credential, Fingerprint};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::{Served, Slot};
use crate::protocol::{ERROR_HEADER, ModelMetadata};
use crate::{Shared, inference};

/// It goes to the client alone, inside TLS.
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
    pub cause: Option<&'static str>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    version: Option<String>,
}

/// The server, as one connection sees it.
#[derive(Clone)]
struct Caller {
    shared: Arc<Shared>,
    /// One whose key the caller has proved to hold.
    certificate: Option<Fingerprint>,
}

pub(crate) fn health() -> Router<Arc<Shared>> {
    Router::new()
        .route("/v2/health/live", get(async || Json(json!({"live": true}))))
        .route("/v2/health/ready", get(server_ready))
}

pub(crate) fn router(shared: Arc<Shared>, certificate: Option<Fingerprint>) -> Router {
    let mut router = health()
        .with_state(shared.clone())
        .route("/v2", get(server_metadata))
        .route("/v2/", get(server_metadata));
    for model in ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"] {
        router = router
            .route(model, get(model_metadata))
            .route(&format!("{model}/ready"), get(model_ready))
            .route(&format!("{model}/infer"), post(infer));
    }
    let unknown = async |body| {
        let message = "there is no such route; inference is POST /v2/models/NAME/infer";
        inference::refuse(body, Refusal::new(StatusCode::NOT_FOUND, message)).await
    };
    let wrong_method = async |body| {
        let message = "use POST for /infer, and GET for all other routes";
        inference::refuse(body, Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message)).await
    };
    router
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
        .with_state(Caller { shared, certificate })
}

async fn server_metadata() -> Json<Value> {
    let version = env!("CARGO_PKG_VERSION");
    Json(json!({"name": "cloister", "version": version, "extensions": ["binary_tensor_data"]}))
}

async fn server_ready(State(shared): State<Arc<Shared>>) -> Response {
    let ready = shared.terms().is_ready();
    readiness(ready, json!({"ready": ready}))
}

async fn model_ready(
    State(caller): State<Caller>,
    Path(target): Path<Target>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let slot = caller.find(&target, &headers)?;
    let ready = slot.opened().await.is_ok() && slot.is_ready();
    Ok(readiness(ready, json!({"name": slot.deployed.name, "ready": ready})))
}

fn readiness(ready: bool, body: Value) -> Response {
    (if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
        .into_response()
}

async fn model_metadata(
    State(caller): State<Caller>,
    Path(target): Path<Target>,
    headers: HeaderMap,
) -> Result<Json<ModelMetadata>, Refusal> {
    let served = caller.open(&target, &headers).await?;
    Ok(Json(ModelMetadata::of(&served.name, served.version, served.model.description())))
}

async fn infer(
    State(caller): State<Caller>,
    Path(target): Path<Target>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    match caller.open(&target, &headers).await {
        Ok(served) => inference::answer(caller.shared.runner.clone(), served, &headers, body).await,
        Err(refusal) => inference::refuse(body, refusal).await,
    }
}

impl Caller {
    /// The only way to a model, so no route can skip the check of its caller. It is made for each
    /// request, so a revocation also reaches connections that are open.
    fn find(&self, target: &Target, headers: &HeaderMap) -> Result<Arc<Slot>, Refusal> {
        let terms = self.shared.terms();
        terms.check_in_force().map_err(Refusal::unavailable)?;
        let header =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let token =
            token.map(|(_, token)| Credential::Token(Fingerprint::of(token.trim().as_bytes())));
        let shown = token.into_iter().chain(self.certificate.map(Credential::Certificate));
        if !terms.deployment.admits(shown.clone()) {
            let message = match shown.count() {
                0 => {
                    "the service is private: call it with the owner's identity or a client's token \
                      beside the trust file; its owner makes one with `cloister services invite`"
                }
                _ => {
                    "the service is private, and this credential is revoked or is another \
                      service's; ask its owner for an invitation"
                }
            };
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message));
        }
        let is_meant = |slot: &&Arc<Slot>| {
            slot.deployed.name == target.name
                && target.version.iter().all(|v| *v == slot.deployed.version.to_string())
        };
        terms.models.iter().find(is_meant).cloned().ok_or_else(|| {
            let known = terms
                .deployment
                .models
                .iter()
                .map(|m| format!("{:?} (version {})", m.name, m.version));
            let known = known.collect::<Vec<_>>().join(", ");
            Refusal::new(
                StatusCode::NOT_FOUND,
                format!("there is no such model; the service has {known}"),
            )
        })
    }

    async fn open(&self, target: &Target, headers: &HeaderMap) -> Result<Arc<Served>, Refusal> {
        self.find(target, headers)?.opened().await.map_err(Refusal::unavailable)
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None }
    }

    fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<cloister_graph::Error> for Refusal {
    fn from(error: cloister_graph::Error) -> Self {
        Self::invalid(error)
    }
}

impl From<cloister_engine::Error> for Refusal {
    fn from(error: cloister_engine::Error) -> Self {
        use cloister_engine::Error;
        let (status, cause) = match &error {
            Error::Graph(_) => (StatusCode::BAD_REQUEST, None),
            Error::Budget { .. } | Error::InputsOverBudget(_) => {
                (StatusCode::PAYLOAD_TOO_LARGE, Some("budget"))
            }
            Error::Vault(error) if error.is_integrity() => {
                (StatusCode::INTERNAL_SERVER_ERROR, Some("integrity"))
            }
            Error::Vault(_) | Error::Reserve(..) => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        // These concern the host's own files and memory. The others could describe a request.
        if status.is_server_error() {
            tracing::error!("{error}");
        }
        Self { cause, ..Self::new(status, error) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(json!({"error": self.message}))).into_response();
        if let Some(cause) = self.cause {
            response.headers_mut().insert(ERROR_HEADER, HeaderValue::from_static(cause));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
