//! Sending a reply as a `ModelInferResponse`, straight from the memory of its outputs.

use std::io;

use cloister_protocol::inference::grpc::messages::{InferResponse, Tensor, TextParameter};
use cloister_protocol::inference::grpc::{CallKind, OutputLen, ResponseLayout, status_after_run};
use cloister_protocol::inference::receipt::PARAMETER;

use crate::body::BodyWriter;
use crate::reply::{Part, Reply, Substitute};

/// Sends the one message of a `ModelInfer` call, and its trailers. If the run refused its values,
/// the message is all padding and the trailers say why.
pub(super) async fn send_unary(reply: Reply, mut writer: BodyWriter) -> io::Result<()> {
    let refusal = reply.refusal();
    send(&reply, CallKind::Unary, &mut writer).await?;
    drop(reply);
    writer.end_with(status_after_run(refusal.as_deref())).await
}

/// Sends the next message of a `ModelStreamInfer` call.
pub(super) async fn send_in_stream(reply: Reply, writer: &mut BodyWriter) -> io::Result<()> {
    send(&reply, CallKind::Stream, writer).await
}

async fn send(reply: &Reply, kind: CallKind, writer: &mut BodyWriter) -> io::Result<()> {
    let (parts, substitute) = parts(reply, kind)?;
    reply.send(parts, substitute, writer).await
}

fn parts(reply: &Reply, kind: CallKind) -> io::Result<(Vec<Part<'_>>, Option<Substitute>)> {
    let outputs = reply.outputs();
    let described = outputs.iter().map(|out| Tensor::described(out.name, out.datatype, out.shape));
    let receipt = reply.receipt.clone().map(|text| (PARAMETER.into(), TextParameter { text }));
    let response = InferResponse {
        parameters: receipt.into_iter().collect(),
        model_name: reply.loaded.name.clone(),
        model_version: reply.loaded.version.to_string(),
        id: reply.id.clone().unwrap_or_default(),
        outputs: described.collect(),
    };
    let contents = Vec::from_iter(outputs.iter().map(|output| output.binary()));
    let lens = contents.iter().map(|part| OutputLen { actual: part.len, max: part.max_len });
    let layout =
        ResponseLayout::new(kind, response, &Vec::from_iter(lens), reply.refusal().as_deref())?;

    let mut parts = vec![Part::bytes(layout.prefix), Part::bytes(layout.head)];
    for (header, content) in layout.output_headers.into_iter().zip(contents) {
        parts.extend([Part::bytes(header), content]);
    }
    parts.extend([Part::bytes(layout.padding_header), Part::filler(0, layout.zeros)]);
    Ok((parts, layout.substitute.map(|start| Substitute { start, filler: 0 })))
}
