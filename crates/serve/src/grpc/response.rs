//! A `ModelInferResponse`, alone or in a stream. A field that no client knows pads it.

use std::io;

use axum::http::StatusCode;
use cloister_protocol::inference::Refusal;
use cloister_protocol::inference::grpc::messages::{InferResponse, Tensor};
use cloister_protocol::inference::grpc::{
    START_BYTES, STREAMED_RESPONSE, escaped, failure, prefix, start_of_padded, start_of_padding,
    status,
};
use cloister_protocol::inference::padding::{BODY_STEP, huffman_len, shortened};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::reply::{Part, Reply};
use crate::streams::Outlet;

const RAW_OUTPUT: u32 = 6;
/// If the run has refused its values, the message is all padding, and the trailers say why.
pub(super) async fn send_alone(reply: Reply, mut outlet: Outlet) -> io::Result<()> {
    let refusal = reply.refusal().map(|reason| {
        let reason = shortened(&reason, |text| huffman_len(escaped(text).as_bytes()));
        Refusal::new(StatusCode::BAD_REQUEST, reason)
    });
    let cover = refusal.as_ref().map(|_| Vec::new());
    send(&reply, fields(&reply), cover, &mut outlet).await?;
    drop(reply);
    outlet.end_with(status(refusal.as_ref())).await
}

pub(super) async fn send_in_stream(reply: Reply, outlet: &mut Outlet) -> io::Result<()> {
    let mut parts = fields(&reply);
    parts.insert(0, start_of(STREAMED_RESPONSE, Part::len_of(&parts)));
    let cover =
        reply.refusal().map(|reason| failure(reply.id.clone(), shortened(&reason, str::len)));
    send(&reply, parts, cover, outlet).await
}

/// Sends a message of `fields`, or else one of the fields in `cover` that is as long.
async fn send(
    reply: &Reply,
    fields: Vec<Part<'_>>,
    cover: Option<Vec<u8>>,
    outlet: &mut Outlet,
) -> io::Result<()> {
    let least = BODY_STEP + reply.id.as_ref().map_or(0, String::len);
    let (used, len) = (Part::len_of(&fields), Part::most_of(&fields).max(least) + START_BYTES);
    let (whole, zeros) = (u32::try_from(len).map_err(io::Error::other)?, len - used - START_BYTES);
    let padding = [Part::bytes(start_of_padding(zeros)), Part::filler(0, zeros)];
    let parts = [Part::bytes(prefix(whole).to_vec())].into_iter().chain(fields).chain(padding);
    let cover = cover.map(|fields| (start_of_padded(fields, whole), 0));
    reply.send(parts.collect(), cover, outlet).await
}

fn fields(reply: &Reply) -> Vec<Part<'_>> {
    let outputs = reply.outputs();
    let described = outputs.iter().map(|output| Tensor {
        name: output.name.into(),
        datatype: output.datatype.into(),
        shape: output.shape.iter().map(|&len| len as i64).collect(),
        ..Tensor::default()
    });
    let head = InferResponse {
        model_name: reply.served.name.clone(),
        model_version: reply.served.version.to_string(),
        id: reply.id.clone().unwrap_or_default(),
        outputs: described.collect(),
    };
    let raw = outputs.iter().map(|output| output.binary());
    let raw = raw.flat_map(|bytes| [start_of(RAW_OUTPUT, bytes.len), bytes]);
    [Part::bytes(head.encode_to_vec())].into_iter().chain(raw).collect()
}

fn start_of<'a>(field: u32, len: usize) -> Part<'a> {
    let mut start = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut start);
    encode_varint(len as u64, &mut start);
    let mut part = Part::bytes(start);
    part.most = START_BYTES;
    part
}
