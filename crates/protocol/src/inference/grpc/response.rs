//! The bytes around the tensors of a `ModelInferResponse`, padded so that its length depends on
//! types and shapes alone.

use std::io;

use prost::Message;

use super::framing::{FIELD_HEADER_BYTES, PREFIX_BYTES, field_header, padding_header, prefix};
use super::messages::{InferResponse, StreamInferResponse};
use crate::inference::padding::{BODY_STEP, shortened};

/// Which call a response belongs to.
#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    /// `ModelInfer`, which reports a failure in its trailers.
    Unary,
    /// `ModelStreamInfer`, which wraps each response or failure in a message of its own.
    Stream,
}

/// The size of an output's raw contents.
#[derive(Clone, Copy)]
pub struct OutputLen {
    /// The bytes that will be sent.
    pub actual: usize,
    /// The most that any values could take. Only class labels can take less.
    pub max: usize,
}

/// Everything in a response but the outputs' contents, which the server sends straight from its
/// memory. The fields are in their order on the wire.
pub struct ResponseLayout {
    /// The message's prefix and, in a stream, the header of the field that wraps the response.
    pub prefix: Vec<u8>,
    /// The fields that name the model and describe the outputs.
    pub head: Vec<u8>,
    /// For each output, the bytes that go before its contents.
    pub output_headers: Vec<Vec<u8>>,
    /// The bytes that follow the last output.
    pub padding_header: Vec<u8>,
    /// How many zeros end the message.
    pub zeros: usize,
    /// If the run refused its values: what to send in place of all of the above, followed by zeros
    /// up to the same length.
    pub substitute: Option<Vec<u8>>,
}

impl ResponseLayout {
    /// `refusal` is why the run refused its values, if it did. Fails if the message is over 4 GiB.
    pub fn new(
        kind: CallKind,
        response: InferResponse,
        outputs: &[OutputLen],
        refusal: Option<&str>,
    ) -> io::Result<Self> {
        let (head, mut output_headers) = (response.encode_to_vec(), Vec::new());
        let (mut used, mut max) = (head.len(), head.len());
        for output in outputs {
            let header = field_header(InferResponse::RAW_OUTPUT_FIELD, output.actual);
            used += header.len() + output.actual;
            max += FIELD_HEADER_BYTES + output.max;
            output_headers.push(header);
        }
        let mut wrapper = Vec::new();
        if kind == CallKind::Stream {
            wrapper = field_header(StreamInferResponse::RESPONSE_FIELD, used);
            used += wrapper.len();
            max += FIELD_HEADER_BYTES;
        }
        // Even the shortest response has room for a failure, which repeats the request's ID.
        let zeros = max.max(BODY_STEP + response.id.len()) - used;
        let len = u32::try_from(used + FIELD_HEADER_BYTES + zeros).map_err(io::Error::other)?;
        let substitute = refusal.map(|reason| match kind {
            CallKind::Unary => before_zeros(&[], len),
            CallKind::Stream => {
                before_zeros(&failure(Some(response.id), shortened(reason, str::len)), len)
            }
        });
        Ok(Self {
            prefix: [&prefix(len)[..], &wrapper].concat(),
            head,
            output_headers,
            padding_header: padding_header(zeros),
            zeros,
            substitute,
        })
    }
}

/// A stream's whole message for a request that was refused before its run.
pub fn stream_failure(id: Option<String>, reason: String) -> Vec<u8> {
    let fields = failure(id, reason);
    let len = (fields.len() + FIELD_HEADER_BYTES).next_multiple_of(BODY_STEP);
    let mut message = before_zeros(&fields, len as u32);
    message.resize(PREFIX_BYTES + len, 0);
    message
}

fn failure(id: Option<String>, error_message: String) -> Vec<u8> {
    let response = id.map(|id| InferResponse { id, ..InferResponse::default() });
    StreamInferResponse { error_message, response }.encode_to_vec()
}

/// A message of `fields` that is padded to `len` bytes, up to where the padding's zeros begin.
fn before_zeros(fields: &[u8], len: u32) -> Vec<u8> {
    let padding = padding_header(len as usize - fields.len() - FIELD_HEADER_BYTES);
    [&prefix(len)[..], fields, &padding].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inference::grpc::message_len;

    #[test]
    fn the_length_depends_on_the_most_that_an_output_can_take_and_not_on_what_it_takes() {
        for (kind, wrapper) in [(CallKind::Unary, 0), (CallKind::Stream, 7)] {
            for actual in [0, 127, 128, 20_000] {
                let response = InferResponse { id: "a".into(), ..InferResponse::default() };
                let outputs = [OutputLen { actual, max: 20_000 }];
                let layout = ResponseLayout::new(kind, response, &outputs, Some("why")).unwrap();
                let ResponseLayout { prefix, head, output_headers, padding_header, .. } = layout;
                let (contents, zeros) = (vec![1; actual], vec![0; layout.zeros]);
                let sent = [prefix, head, output_headers.concat(), contents, padding_header, zeros];
                let (sent, mut substitute) = (sent.concat(), layout.substitute.unwrap());
                assert_eq!(sent.len(), 5 + wrapper + 3 + (7 + 20_000) + 7);
                assert_eq!([message_len(&sent), message_len(&substitute)], [Some(sent.len()); 2]);

                substitute.resize(sent.len(), 0);
                let failure = StreamInferResponse::decode(&substitute[5..]).unwrap();
                assert_eq!(failure.error_message, if wrapper == 0 { "" } else { "why" });
                let decoded = match kind {
                    CallKind::Unary => InferResponse::decode(&sent[5..]).ok(),
                    CallKind::Stream => StreamInferResponse::decode(&sent[5..]).unwrap().response,
                };
                assert_eq!(decoded.unwrap().id, "a");
            }
        }
    }
}
