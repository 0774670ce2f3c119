//! The framing and the status of gRPC calls.

pub mod contents;
pub mod messages;
mod raw;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue, Version};
use axum::response::{IntoResponse, Response};
use messages::{InferResponse, StreamFailure};
use percent_encoding::percent_encode_byte;
use prost::Message;
use prost::encoding::{WireType, encode_key};

use super::padding::{BODY_STEP, is_measurable, pad_head};
use super::{ERROR_HEADER, Refusal};

pub use raw::{reason_in, streamed, with_raw_tensors};

/// The start of each call's path.
pub const SERVICE: &str = "/inference.GRPCInferenceService/";
/// Before each message: whether it is compressed, and its length.
pub const PREFIX_BYTES: usize = 5;

pub const INPUT: u32 = 5;
pub const RAW_INPUT: u32 = 7;
pub const STREAMED_RESPONSE: u32 = 2;
/// Far above the fields that the protocol has, and the last whose key takes two bytes.
pub const PADDING: u32 = 2047;
/// The most that a field's key and length take, and exactly what those of the padding take.
pub const START_BYTES: usize = 7;

/// The bytes of the message that starts `stream`, with its prefix, once that is there.
pub fn message_len(stream: &[u8]) -> Option<usize> {
    let [_, len @ ..] = *stream.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(len) as usize)
}

pub fn malformed() -> Refusal {
    Refusal::invalid("the message is not valid")
}

pub fn prefix(len: u32) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = len.to_be_bytes();
    [0, a, b, c, d]
}

pub fn framed(message: &impl Message) -> Vec<u8> {
    [&prefix(message.encoded_len() as u32)[..], &message.encode_to_vec()].concat()
}

/// The start of a call's answer, whose messages and trailers are `body`.
pub fn respond(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/grpc")], body).into_response()
}

/// A refusal, as a client of gRPC reads it.
pub fn refuse(refusal: &Refusal) -> Response {
    let mut response = respond(Body::empty());
    response.headers_mut().extend(status(Some(refusal)));
    response
}

/// The trailers that end a call. Those of a short refusal are as long as those of an answer.
pub fn status(refusal: Option<&Refusal>) -> HeaderMap {
    let code = refusal.map_or(0, |refusal| match (refusal.status.as_u16(), refusal.cause) {
        (400, _) => 3,
        (504, _) => 4,
        (404, _) => 5,
        (403, _) => 7,
        (413 | 429, _) => 8,
        (415 | 501, _) => 12,
        (502 | 503, _) => 14,
        (_, Some("integrity")) => 15,
        (401, _) => 16,
        _ => 13,
    });
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from(code));
    // Clients take 8 KiB of trailers, and a character may take twelve bytes.
    let message = refusal.map(|refusal| String::from_iter(refusal.message.chars().take(600)));
    let message = escaped(&message.unwrap_or_default());
    trailers.insert("grpc-message", message.try_into().expect("it is printable ASCII"));
    if let Some(cause) = refusal.and_then(|refusal| refusal.cause) {
        trailers.insert(ERROR_HEADER, HeaderValue::from_static(cause));
    }
    pad_head(&mut trailers, None, Version::HTTP_2);
    trailers
}

pub fn escaped(message: &str) -> String {
    let mut text = String::new();
    for byte in message.bytes() {
        match byte != b'%' && is_measurable(byte) {
            true => text.push(byte.into()),
            false => text.push_str(percent_encode_byte(byte)),
        }
    }
    text
}

/// A stream's message for a request that was refused before its run.
pub fn stream_failure(id: Option<String>, reason: String) -> Vec<u8> {
    let message = failure(id, reason);
    let len = (message.len() + START_BYTES).next_multiple_of(BODY_STEP);
    let mut padded = start_of_padded(message, len as u32);
    padded.resize(PREFIX_BYTES + len, 0);
    padded
}

pub fn failure(id: Option<String>, error_message: String) -> Vec<u8> {
    let response = id.map(|id| InferResponse { id, ..InferResponse::default() });
    StreamFailure { error_message, response }.encode_to_vec()
}

/// All but the last zeros of a message of `len` bytes that has `fields`, and padding.
pub fn start_of_padded(fields: Vec<u8>, len: u32) -> Vec<u8> {
    let padding = start_of_padding(len as usize - fields.len() - START_BYTES);
    [&prefix(len)[..], &fields, &padding].concat()
}

/// Its length always takes five bytes, which every decoder allows, so that any size can be reached.
pub fn start_of_padding(zeros: usize) -> Vec<u8> {
    let mut start = Vec::new();
    encode_key(PADDING, WireType::LengthDelimited, &mut start);
    start.extend([0, 7, 14, 21].map(|shift| (zeros >> shift) as u8 | 0x80));
    start.push((zeros >> 28) as u8);
    start
}
