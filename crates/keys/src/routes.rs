//! The protocol's requests as HTTP routes.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use cloister_protocol::Error;
use cloister_protocol::messages::{MAX_MESSAGE_BYTES, Request, decode, encode};

use crate::Session;

const READ_LIMIT: Duration = Duration::from_secs(10);

type Routes = Router<Arc<Session>>;

pub(crate) fn router(session: Arc<Session>) -> Router {
    let routes = route(Router::new(), Session::attest);
    let routes = route(routes, Session::challenge);
    let routes = route(routes, Session::describe);
    let routes = route(routes, Session::watch);
    let routes = route(routes, Session::release);
    let routes = route(routes, Session::certify);
    let routes = route(routes, Session::raise_floor);
    let routes = route(routes, Session::join);
    let routes = route(routes, Session::receive);
    let routes = route(routes, Session::deploy);
    let routes = route(routes, Session::hand_over);
    let routes = route(routes, Session::stage);
    let routes = route(routes, Session::report);
    let routes = route(routes, Session::list_servers);
    let routes = route(routes, Session::list_logs);
    let routes = route(routes, Session::history);
    route(routes, Session::list).route("/health", get(health)).with_state(session)
}

/// Tells a balancer whether this replica can read its store.
async fn health(State(session): State<Arc<Session>>) -> StatusCode {
    session.state().current().await.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::OK)
}

fn route<R: Request, F>(routes: Routes, answer: fn(Arc<Session>, R) -> F) -> Routes
where
    F: Future<Output = Result<R::Answer, Error>> + Send + 'static,
{
    let handle = move |State(session): State<Arc<Session>>, body: Body| async move {
        let body = tokio::time::timeout(READ_LIMIT, to_bytes(body, MAX_MESSAGE_BYTES)).await;
        let Ok(Ok(body)) = body else {
            return Err((StatusCode::BAD_REQUEST, "the request is too large or too slow".into()));
        };
        let request = decode(&body).map_err(refusal::<R>)?;
        answer(session, request).await.map(|answer| encode(&answer).to_vec()).map_err(refusal::<R>)
    };
    routes.route(R::PATH, post(handle))
}

fn refusal<R: Request>(error: Error) -> (StatusCode, String) {
    let status = match &error {
        Error::Untrusted(_) => StatusCode::FORBIDDEN,
        Error::Vault(error) if error.is_integrity() => StatusCode::FORBIDDEN,
        Error::Conflict(_) => StatusCode::CONFLICT,
        Error::Invalid(_) | Error::UnknownService(_) => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    tracing::warn!("refused {}: {error}", R::PATH);
    (status, error.to_string())
}
