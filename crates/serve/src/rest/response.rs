//! An answer as JSON, with any binary tensors after it. The JSON may be too large to hold.

use std::io;

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::Response;
use cloister_graph::View;
use serde_json::json;

use crate::inference::{Content, Output, Reply};
use crate::monitoring::Visit;
use crate::protocol::{Elements, JSON_LENGTH_HEADER};
use crate::streams::Outlet;

/// Those that are turned into text at once.
const PIECE_ELEMENTS: usize = 2048;

pub(super) async fn of(reply: Reply, mut visit: Visit) -> Response {
    // The headers need its length, so it is made twice.
    let mut json_len = 0;
    for (number, piece) in json(&reply).enumerate() {
        json_len += piece.len();
        if number % 8 == 7 {
            tokio::task::yield_now().await;
        }
    }
    let binary: Vec<usize> = reply
        .outputs()
        .iter()
        .filter(|output| output.is_binary)
        .map(|output| output.bytes.len())
        .collect();
    let response = Response::builder()
        .header(CONTENT_LENGTH, json_len + binary.iter().sum::<usize>())
        .header("server-timing", visit.answered(&reply));
    let response = match binary.len() {
        0 => response.header(CONTENT_TYPE, "application/json"),
        _ => response
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(JSON_LENGTH_HEADER, json_len),
    };
    let (outlet, body) = Outlet::new();
    // If it fails, the client has gone or stalled, and there is nobody to tell.
    tokio::spawn(send(reply, outlet));
    response.body(body).expect("the headers are valid")
}

async fn send(reply: Reply, mut outlet: Outlet) -> io::Result<()> {
    for piece in json(&reply) {
        outlet.write(piece.as_bytes()).await?;
    }
    for output in reply.outputs().iter().filter(|output| output.is_binary) {
        outlet.write(output.bytes).await?;
    }
    drop(reply);
    outlet.flush().await
}

type Pieces<'a> = Box<dyn Iterator<Item = String> + Send + 'a>;

fn json(reply: &Reply) -> Pieces<'_> {
    let mut head =
        json!({"model_name": reply.served.name, "model_version": reply.served.version.to_string()});
    reply.id.as_ref().inspect(|id| head["id"] = json!(id));
    let outputs = reply.outputs().into_iter().map(entry);
    with_list(head, "outputs", outputs)
}

fn entry(Output { name, datatype, shape, is_binary, bytes, content }: Output) -> Pieces {
    let mut head = json!({"name": name, "datatype": datatype, "shape": shape});
    match content {
        _ if is_binary => head["parameters"] = json!({"binary_data_size": bytes.len()}),
        Content::Texts(texts) => head["data"] = json!(texts),
        Content::Numbers(View { dtype, .. }) => {
            let pieces = bytes.chunks(PIECE_ELEMENTS * dtype.size()).map(move |bytes| {
                let shape = &[bytes.len() / dtype.size()];
                let elements = Elements(View { dtype, shape, bytes });
                let list = serde_json::to_string(&elements).expect("JSON can hold numbers");
                [list[1..list.len() - 1].to_owned()]
            });
            return with_list(head, "data", pieces);
        }
    }
    Box::new([head.to_string()].into_iter())
}

/// The object `head`, with one more field that lists `items`.
fn with_list<'a, I>(
    head: serde_json::Value,
    field: &str,
    items: impl Iterator<Item = I> + Send + 'a,
) -> Pieces<'a>
where
    I: IntoIterator<Item = String, IntoIter: Send> + 'a,
{
    let head = head.to_string();
    let start = format!("{},\"{field}\":[", &head[..head.len() - 1]);
    let items = items
        .enumerate()
        .flat_map(|(number, item)| (number > 0).then(|| ",".into()).into_iter().chain(item));
    Box::new([start].into_iter().chain(items).chain(["]}".into()]))
}
