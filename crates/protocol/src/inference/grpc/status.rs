//! The HTTP headers and trailers of a call: its status and its deadline.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue, Version};
use axum::response::{IntoResponse, Response};
use percent_encoding::{percent_decode, percent_encode_byte};

use crate::inference::padding::{huffman_len, is_measurable, pad_head, shortened};
use crate::inference::{ERROR_HEADER, Refusal};

/// The response to a call. `body` carries its messages and its trailers.
pub fn respond(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/grpc")], body).into_response()
}

/// The response to a call that is refused before any message. Its status is in its headers.
pub fn refuse(refusal: &Refusal) -> Response {
    let mut response = respond(Body::empty());
    response.headers_mut().extend(status(Some(refusal)));
    response
}

/// The trailers that end a call. A short refusal's are as long as those of an answer.
pub fn status(refusal: Option<&Refusal>) -> HeaderMap {
    let code = refusal.map_or(0, |refusal| match (refusal.status.as_u16(), refusal.cause) {
        (400, _) => 3,                // INVALID_ARGUMENT
        (504, _) => 4,                // DEADLINE_EXCEEDED
        (404, _) => 5,                // NOT_FOUND
        (403, _) => 7,                // PERMISSION_DENIED
        (413 | 429, _) => 8,          // RESOURCE_EXHAUSTED
        (415 | 501, _) => 12,         // UNIMPLEMENTED
        (502 | 503, _) => 14,         // UNAVAILABLE
        (_, Some("integrity")) => 15, // DATA_LOSS
        (401, _) => 16,               // UNAUTHENTICATED
        _ => 13,                      // INTERNAL
    });
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from(code));
    // Clients take 8 KiB of trailers, and a character may take twelve bytes.
    let message = refusal.map(|refusal| String::from_iter(refusal.message.chars().take(600)));
    let message = percent_encoded(&message.unwrap_or_default());
    trailers.insert("grpc-message", message.try_into().expect("it is printable ASCII"));
    if let Some(cause) = refusal.and_then(|refusal| refusal.cause) {
        trailers.insert(ERROR_HEADER, HeaderValue::from_static(cause));
    }
    pad_head(&mut trailers, None, Version::HTTP_2);
    trailers
}

/// The trailers of a request that has run. If the run refused its values, `reason` is cut so that
/// they are as long as those of an answer.
pub fn status_after_run(reason: Option<&str>) -> HeaderMap {
    let encoded_len = |text: &str| huffman_len(percent_encoded(text).as_bytes());
    status(reason.map(|reason| Refusal::invalid(shortened(reason, encoded_len))).as_ref())
}

/// Why a call failed, according to its trailers. `None` if it succeeded.
pub fn reason_in(trailers: &HeaderMap) -> Option<String> {
    let reason = trailers.get("grpc-message").map_or(&b"the call failed"[..], |text| text.as_ref());
    let has_failed = trailers.get("grpc-status").is_none_or(|status| status != "0");
    has_failed.then(|| percent_decode(reason).decode_utf8_lossy().into())
}

/// How long the client will wait for the call, if it has sent a valid `grpc-timeout`.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = value.split_at_checked(value.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// Also escapes each character whose size in HPACK [`pad_head`] does not know.
fn percent_encoded(message: &str) -> String {
    let mut text = String::new();
    for byte in message.bytes() {
        match byte != b'%' && is_measurable(byte) {
            true => text.push(byte.into()),
            false => text.push_str(percent_encode_byte(byte)),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_a_count_and_a_unit() {
        let millis = |value: &str| {
            let header = ("grpc-timeout".parse().unwrap(), value.parse().unwrap());
            timeout(&HeaderMap::from_iter([header])).map(|limit| limit.as_millis())
        };
        let valid = ["1H", "2M", "3S", "4m", "5000u", "6000000n"];
        assert_eq!(valid.map(millis), [3_600_000, 120_000, 3000, 4, 5, 6].map(Some));
        assert_eq!(["", "S", "5", "5s", "-5S"].map(millis), [None; 5]);
    }

    #[test]
    fn a_reason_survives_the_trailers() {
        let reason = "100% of \"é\" [is] kept";
        assert_eq!(reason_in(&status(Some(&Refusal::invalid(reason)))).as_deref(), Some(reason));
        assert_eq!(reason_in(&status(None)), None);
    }
}
