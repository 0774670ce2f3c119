//! What the proxy needs of gRPC: requests with raw tensors, and streams made of single calls.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{bytes as bytes_field, message as message_field};

use super::framing::{PREFIX_BYTES, malformed, message_len, prefix, split_field};
use super::input::InputTensor;
use super::messages::{InferRequest, StreamInferResponse};
use super::response::stream_failure;
use crate::inference::Refusal;

/// Rewrites a `ModelInferRequest` to use raw contents, so that its length does not depend on the
/// values of its tensors. Other fields are copied as they are. Argument and result include their
/// prefix.
pub fn with_raw_tensors(framed: Bytes) -> Result<Bytes, Refusal> {
    match (framed.first(), message_len(&framed)) {
        (Some(0), Some(len)) if len == framed.len() => {}
        (Some(1), _) => return Err(Refusal::compressed()),
        _ => return Err(malformed()),
    }
    let (mut rest, mut message, mut inputs) = (&framed[PREFIX_BYTES..], Vec::new(), Vec::new());
    while !rest.is_empty() {
        let start = rest;
        match split_field(&mut rest).ok_or_else(malformed)? {
            // A request that is raw already passes unchanged.
            (InferRequest::RAW_INPUT_FIELD, _)
                if inputs.iter().all(|input: &InputTensor| !input.has_contents()) =>
            {
                return Ok(framed);
            }
            (InferRequest::RAW_INPUT_FIELD, _) => {
                return Err(Refusal::invalid("it has both raw and typed contents"));
            }
            (InferRequest::INPUT_FIELD, encoded) => {
                inputs.push(InputTensor::decode(framed.slice_ref(encoded))?)
            }
            _ => message.extend_from_slice(&start[..start.len() - rest.len()]),
        }
    }
    for input in &inputs {
        message_field::encode(InferRequest::INPUT_FIELD, &input.without_contents(), &mut message);
    }
    for input in &inputs {
        bytes_field::encode(
            InferRequest::RAW_INPUT_FIELD,
            &input.with_contents()?.bytes().to_vec(),
            &mut message,
        );
    }
    with_prefix(&message)
}

/// Wraps the answer to one `ModelInfer` call, or its failure, as a message of `ModelStreamInfer`.
/// `request`, the answer and the result include their prefix.
pub fn streamed(request: &[u8], answer: Result<Bytes, String>) -> Bytes {
    let wrapped = answer.and_then(|answer| {
        let mut message = Vec::new();
        let answer = answer.slice(PREFIX_BYTES.min(answer.len())..);
        bytes_field::encode(StreamInferResponse::RESPONSE_FIELD, &answer, &mut message);
        with_prefix(&message).map_err(|refusal| refusal.message)
    });
    wrapped.unwrap_or_else(|reason| {
        let head =
            request.get(PREFIX_BYTES..).and_then(|message| InferRequest::decode(message).ok());
        stream_failure(head.map(|head| head.id), reason).into()
    })
}

fn with_prefix(message: &[u8]) -> Result<Bytes, Refusal> {
    let len = u32::try_from(message.len()).map_err(|_| Refusal::invalid("it takes over 4 GiB"))?;
    Ok([&prefix(len)[..], message].concat().into())
}
