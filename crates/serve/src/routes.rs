//! The protocol's routes, and who may use them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::Served;
use crate::protocol::{ERROR_HEADER, ModelMetadata};
use crate::{Server, inference};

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

type Shared = State<Arc<Server>>;

pub(crate) fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new()
        .route("/v2", get(server_metadata))
        .route("/v2/", get(server_metadata))
        .route("/v2/health/live", get(async || Json(json!({"live": true}))))
        .route("/v2/health/ready", get(server_ready));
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
    router.fallback(unknown).method_not_allowed_fallback(wrong_method).with_state(server)
}

async fn server_metadata() -> Json<Value> {
    let version = env!("CARGO_PKG_VERSION");
    Json(json!({"name": "cloister", "version": version, "extensions": ["binary_tensor_data"]}))
}

async fn server_ready(State(server): Shared) -> Response {
    let ready = server.models.iter().any(|served| served.ready.load(Ordering::Relaxed));
    readiness(ready, json!({"ready": ready}))
}

async fn model_ready(
    State(server): Shared,
    Path(target): Path<Target>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let served = server.find(&target, &headers)?;
    let ready = served.ready.load(Ordering::Relaxed);
    Ok(readiness(ready, json!({"name": served.name, "ready": ready})))
}

fn readiness(ready: bool, body: Value) -> Response {
    (if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
        .into_response()
}

async fn model_metadata(
    State(server): Shared,
    Path(target): Path<Target>,
    headers: HeaderMap,
) -> Result<Json<ModelMetadata>, Refusal> {
    let served = server.find(&target, &headers)?;
    Ok(Json(ModelMetadata::of(&served.name, served.version, served.model.description())))
}

async fn infer(
    State(server): Shared,
    Path(target): Path<Target>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    match server.find(&target, &headers) {
        Ok(served) => {
            inference::answer(server.runner.clone(), served.clone(), &headers, body).await
        }
        Err(refusal) => inference::refuse(body, refusal).await,
    }
}

impl Server {
    /// The only way to a model, so no route can skip the check of its caller.
    fn find(&self, target: &Target, headers: &HeaderMap) -> Result<&Arc<Served>, Refusal> {
        let credentials =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if !self.callers.admit(token.map(|(_, token)| token.trim())) {
            let message = "the service is private: call it as its owner (with the identity file \
                           beside the trust file), or have it deployed with --public";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message));
        }
        let has_version =
            |served: &Served| target.version.iter().all(|v| *v == served.version.to_string());
        let found =
            self.models.iter().find(|served| served.name == target.name && has_version(served));
        found.ok_or_else(|| {
            let known = self.models.iter().map(|m| format!("{:?} (version {})", m.name, m.version));
            let known = known.collect::<Vec<_>>().join(", ");
            Refusal::new(
                StatusCode::NOT_FOUND,
                format!("there is no such model; the service has {known}"),
            )
        })
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None }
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
