//! The protocol's requests as HTTP routes.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;

use super::Session;
use crate::Error;
use crate::protocol::{MAX_MESSAGE_BYTES, Request, decode, encode};

const READ_LIMIT: Duration = Duration::from_secs(10);

type Routes = Router<Arc<Session>>;

pub(super) fn router(session: Session) -> Router {
    let routes = route(Router::new(), Session::attest);
    let routes = route(routes, Session::describe);
    let routes = route(routes, Session::deploy);
    route(routes, Session::release).with_state(Arc::new(session))
}

fn route<R: Request + 'static>(
    routes: Routes,
    answer: fn(&Session, R) -> Result<R::Answer, Error>,
) -> Routes {
    let handle = move |State(session): State<Arc<Session>>, body: Body| async move {
        let body = tokio::time::timeout(READ_LIMIT, to_bytes(body, MAX_MESSAGE_BYTES)).await;
        let Ok(Ok(body)) = body else {
            return Err((StatusCode::BAD_REQUEST, "the request is too large or too slow".into()));
        };
        // Answers wait for the disk.
        let work = move || Ok(encode(&answer(&session, decode(&body)?)?).to_vec());
        let answered = tokio::task::spawn_blocking(work).await;
        answered
            .unwrap_or_else(|_| Err(Error::Network("an internal fault".into())))
            .map_err(refusal::<R>)
    };
    routes.route(R::PATH, post(handle))
}

fn refusal<R: Request>(error: Error) -> (StatusCode, String) {
    let status = match &error {
        Error::Untrusted(_) => StatusCode::FORBIDDEN,
        Error::Vault(error) if error.is_integrity() => StatusCode::FORBIDDEN,
        Error::Invalid(_) | Error::UnknownService(_) => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    tracing::warn!("refused {}: {error}", R::PATH);
    (status, error.to_string())
}
