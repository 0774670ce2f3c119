//! Why a request gets no answer.

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::inference::ERROR_HEADER;
use crate::inference::padding::{BODY_STEP, pad_head};

/// It goes to the client alone, inside TLS.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    /// The value of [`ERROR_HEADER`].
    pub cause: Option<&'static str>,
}

impl Refusal {
    /// One without a cause.
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None }
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn overloaded() -> Self {
        let message = "its queue is full; try again later, or at another replica";
        Self { cause: Some("overload"), ..Self::new(StatusCode::TOO_MANY_REQUESTS, message) }
    }

    pub fn damaged(message: impl ToString) -> Self {
        Self { cause: Some("integrity"), ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message) }
    }

    pub fn late() -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "the request's deadline has passed")
    }

    pub fn compressed() -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed")
    }

    pub fn fault() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "an internal fault")
    }

    /// With a head whose length does not tell one status from another.
    pub fn into_padded_response(self, version: Version) -> Response {
        let (status, mut response) = (self.status, self.into_response());
        pad_head(response.headers_mut(), Some(status), version);
        response
    }
}

impl From<cloister_graph::Error> for Refusal {
    fn from(error: cloister_graph::Error) -> Self {
        Self::invalid(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut body = json!({"error": self.message}).to_string().into_bytes();
        body.resize(body.len().next_multiple_of(BODY_STEP), b' ');
        let mut response =
            (self.status, [(CONTENT_TYPE, "application/json")], body).into_response();
        if let Some(cause) = self.cause {
            response.headers_mut().insert(ERROR_HEADER, HeaderValue::from_static(cause));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
