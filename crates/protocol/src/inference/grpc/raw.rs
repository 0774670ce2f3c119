//! What the proxy needs of gRPC: requests with raw tensors, and streams made of single calls.

use axum::http::HeaderMap;
use bytes::Bytes;
use percent_encoding::percent_decode;
use prost::Message;
use prost::encoding::{bytes as bytes_field, message as message_field};

use super::contents::{Input, field};
use super::messages::{InferRequest, Tensor};
use super::{
    INPUT, PREFIX_BYTES, RAW_INPUT, STREAMED_RESPONSE, malformed, message_len, prefix,
    stream_failure,
};
use crate::inference::Refusal;

/// The same `ModelInferRequest`, with a length that does not depend on the values of its tensors.
/// Both have their prefix.
pub fn with_raw_tensors(framed: Bytes) -> Result<Bytes, Refusal> {
    match (framed.first(), message_len(&framed)) {
        (Some(0), Some(len)) if len == framed.len() => {}
        (Some(1), _) => return Err(Refusal::compressed()),
        _ => return Err(malformed()),
    }
    let (mut rest, mut message, mut inputs) = (&framed[PREFIX_BYTES..], Vec::new(), Vec::new());
    while !rest.is_empty() {
        let start = rest;
        match field(&mut rest).ok_or_else(malformed)? {
            // Only an input that has both kinds of contents is refused for it.
            (RAW_INPUT, _) if inputs.iter().all(|input: &Input| !input.has_contents()) => {
                return Ok(framed);
            }
            (RAW_INPUT, _) => return Err(Refusal::invalid("it has both raw and typed contents")),
            (INPUT, encoded) => inputs.push(Input::decode(framed.slice_ref(encoded))?),
            _ => message.extend_from_slice(&start[..start.len() - rest.len()]),
        }
    }
    for input in &inputs {
        let bare: Tensor = input.without_contents();
        message_field::encode(INPUT, &bare, &mut message);
    }
    for input in &inputs {
        bytes_field::encode(RAW_INPUT, &input.with_contents()?.bytes().to_vec(), &mut message);
    }
    with_prefix(&message)
}

/// A stream's message for the answer to one call, or for its failure. `request` and the answer have
/// their prefix.
pub fn streamed(request: &[u8], answer: Result<Bytes, String>) -> Bytes {
    let wrapped = answer.and_then(|answer| {
        let mut message = Vec::new();
        let answer = answer.slice(PREFIX_BYTES.min(answer.len())..);
        bytes_field::encode(STREAMED_RESPONSE, &answer, &mut message);
        with_prefix(&message).map_err(|refusal| refusal.message)
    });
    wrapped.unwrap_or_else(|reason| {
        let head =
            request.get(PREFIX_BYTES..).and_then(|message| InferRequest::decode(message).ok());
        stream_failure(head.map(|head| head.id), reason).into()
    })
}

/// Why a call has failed, by its trailers.
pub fn reason_in(trailers: &HeaderMap) -> Option<String> {
    let reason = trailers.get("grpc-message").map_or(&b"the call failed"[..], |text| text.as_ref());
    let has_failed = trailers.get("grpc-status").is_none_or(|status| status != "0");
    has_failed.then(|| percent_decode(reason).decode_utf8_lossy().into())
}

fn with_prefix(message: &[u8]) -> Result<Bytes, Refusal> {
    let len = u32::try_from(message.len()).map_err(|_| Refusal::invalid("it takes over 4 GiB"))?;
    Ok([&prefix(len)[..], message].concat().into())
}
