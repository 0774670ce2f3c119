//! What a client is told when the scheduler or the engine fails.

use axum::http::StatusCode;
use cloister_engine::Error;
use cloister_protocol::inference::Refusal;

use crate::scheduler::Failure;

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Shed => return Self::overloaded(),
            Failure::Fault => return Self::fault(),
            Failure::Refused(error) => error,
        };
        let (status, cause) = match &*error {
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
