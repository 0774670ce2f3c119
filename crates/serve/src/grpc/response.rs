//! A `ModelInferResponse`, alone or in a stream. A field that no client knows pads it.

use std::io;

use axum::http::StatusCode;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::messages::{InferResponse, StreamFailure, Tensor};
use super::{escaped, prefix, status};
use crate::padding::{BODY_STEP, huffman_len, shortened};
use crate::refusal::Refusal;
use crate::reply::{Part, Reply};
use crate::streams::Outlet;

const RAW_OUTPUT: u32 = 6;
pub(super) const STREAMED_RESPONSE: u32 = 2;
/// Far above the fields that the protocol has, and the last whose key takes two bytes.
const PADDING: u32 = 2047;
/// The most that a field's key and length take, and exactly what those of the padding take.
const START_BYTES: usize = 7;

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

/// A stream's message for a request that was refused before its run.
pub(super) fn stream_failure(id: Option<String>, reason: String) -> Vec<u8> {
    let message = failure(id, reason);
    let len = (message.len() + START_BYTES).next_multiple_of(BODY_STEP);
    let mut padded = start_of_padded(message, len as u32);
    padded.resize(super::PREFIX_BYTES + len, 0);
    padded
}

fn failure(id: Option<String>, error_message: String) -> Vec<u8> {
    let response = id.map(|id| InferResponse { id, ..InferResponse::default() });
    StreamFailure { error_message, response }.encode_to_vec()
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

/// All but the last zeros of a message of `len` bytes that has `fields`, and padding.
fn start_of_padded(fields: Vec<u8>, len: u32) -> Vec<u8> {
    let padding = start_of_padding(len as usize - fields.len() - START_BYTES);
    [&prefix(len)[..], &fields, &padding].concat()
}

/// Its length always takes five bytes, which every decoder allows, so that any size can be reached.
fn start_of_padding(zeros: usize) -> Vec<u8> {
    let mut start = Vec::new();
    encode_key(PADDING, WireType::LengthDelimited, &mut start);
    start.extend([0, 7, 14, 21].map(|shift| (zeros >> shift) as u8 | 0x80));
    start.push((zeros >> 28) as u8);
    start
}
