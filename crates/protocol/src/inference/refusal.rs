//! Why a request gets no answer.

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::inference::ERROR_HEADER;
use crate::inference::padding::{BODY_STEP, pad_head};

/// An error response. It goes to the client alone, inside TLS, so it may describe the request.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The HTTP status, from which gRPC's code is derived.
    pub status: StatusCode,
    /// What went wrong, for a person to read.
    pub message: String,
    /// The value of [`ERROR_HEADER`].
    pub cause: Option<&'static str>,
}

impl Refusal {
    /// A refusal with no [`ERROR_HEADER`].
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None }
    }

    /// 503: this server cannot answer at present, but another replica may.
    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// 400: the request is wrong.
    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// 400, for a `problem` with the input of that name.
    pub fn invalid_input(name: &str, problem: impl ToString) -> Self {
        Self::invalid(format!("input {name:?}: {}", problem.to_string()))
    }

    /// 429: the server has no room for another request.
    pub fn overloaded() -> Self {
        let message = "its queue is full; try again later, or at another replica";
        Self { cause: Some("overload"), ..Self::new(StatusCode::TOO_MANY_REQUESTS, message) }
    }

    /// 500: the model's file failed authentication.
    pub fn damaged(message: impl ToString) -> Self {
        Self { cause: Some("integrity"), ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message) }
    }

    /// 504: the deadline that the client set has passed.
    pub fn late() -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "the request's deadline has passed")
    }

    /// 415: the body is compressed, so its length would depend on its values.
    pub fn compressed() -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed")
    }

    /// 500: the server hit a bug. It gives no details, since they could hold secrets.
    pub fn fault() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "an internal fault")
    }

    /// The REST response, with a head whose length does not tell one status from another.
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
