//! An answer as JSON, with any binary tensors after it. Spaces in the JSON pad it.

use std::mem::take;

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use cloister_protocol::inference::padding::{BODY_STEP, pad_head, shortened};
use cloister_protocol::inference::receipt::PARAMETER;
use cloister_protocol::inference::{JSON_LENGTH_HEADER, ModelMetadata, VERSION_HEADER};
use serde::Serialize;
use serde_json::{Value, json};

use crate::body::BodyWriter;
use crate::monitoring::RequestTracker;
use crate::reply::{Part, Reply, ReplyOutput, Substitute};

/// The response to a request that has run. A task of its own sends the body.
pub(super) fn of(reply: Reply, mut tracker: RequestTracker, version: Version) -> Response {
    let (len, json_len) = {
        let (json, binary) = parts(&reply);
        (Part::len_of(&json) + Part::len_of(&binary), Part::len_of(&json))
    };
    let (refusal, is_binary) = (reply.refusal(), reply.outputs().iter().any(|o| o.is_binary));
    let status = if refusal.is_some() { StatusCode::BAD_REQUEST } else { StatusCode::OK };
    let is_json = !is_binary || refusal.is_some();

    let (mut writer, body) = BodyWriter::new();
    let mut response = (status, body).into_response();
    let headers = response.headers_mut();
    let kind = if is_json { "application/json" } else { "application/octet-stream" };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    headers.insert(CONTENT_LENGTH, len.into());
    headers.insert(VERSION_HEADER, reply.loaded.version.into());
    headers.insert("server-timing", tracker.answered(&reply));
    if is_binary {
        headers.insert(JSON_LENGTH_HEADER, if is_json { len } else { json_len }.into());
    }
    pad_head(headers, Some(status), version);

    let substitute = refusal.map(|reason| {
        let reason = shortened(&reason, |text| json!(text).to_string().len());
        Substitute { start: json!({"error": reason}).to_string().into(), filler: b' ' }
    });
    // If it fails, the client has gone or stalled, and there is nobody to tell.
    tokio::spawn(async move {
        let (mut whole, binary) = parts(&reply);
        whole.extend(binary);
        reply.send(whole, substitute, &mut writer).await?;
        drop(reply);
        writer.flush().await
    });
    response
}

/// Streams a model's metadata. Its labels and columns may take megabytes, so no copy of them is made.
pub(super) fn of_metadata(mut metadata: ModelMetadata) -> Response {
    let parameters = &mut metadata.parameters;
    let (labels, mut table) = (take(&mut parameters.labels), take(&mut parameters.table));
    if labels.is_empty() && table.is_empty() {
        return axum::Json(metadata).into_response();
    }
    let mut head = json!(metadata);
    let parameters = head.as_object_mut().and_then(|fields| fields.shift_remove("parameters"));
    let start =
        open_field(&head, "parameters") + &open_field(&parameters.unwrap_or_default(), "labels");
    let (mut writer, body) = BodyWriter::new();
    tokio::spawn(async move {
        write_list(&mut writer, start, labels.iter()).await?;
        if !table.is_empty() {
            let (columns, vocabulary) = (take(&mut table.columns), take(&mut table.vocabulary));
            let start = format!(r#","table":{}"#, open_field(&json!(table), "columns"));
            write_list(&mut writer, start, columns.iter()).await?;
            write_list(&mut writer, r#","vocabulary":"#.into(), vocabulary.iter()).await?;
            writer.write(b"}").await?;
        }
        writer.write(b"}}").await?;
        writer.flush().await
    });
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn write_list(
    writer: &mut BodyWriter,
    start: String,
    items: impl Iterator<Item = impl Serialize>,
) -> std::io::Result<()> {
    writer.write((start + "[").as_bytes()).await?;
    for (number, item) in items.enumerate() {
        let piece = format!("{}{}", if number == 0 { "" } else { "," }, json!(item));
        writer.write(piece.as_bytes()).await?;
    }
    writer.write(b"]").await
}

/// Returns the parts of the JSON, and those of the binary tensors.
fn parts(reply: &Reply) -> (Vec<Part<'_>>, Vec<Part<'_>>) {
    let mut head =
        json!({"model_name": reply.loaded.name, "model_version": reply.loaded.version.to_string()});
    reply.id.as_ref().inspect(|id| head["id"] = json!(id));
    let (mut json, mut binary) = (vec![text(open_field(&head, "outputs") + "[")], Vec::new());
    for (number, output) in reply.outputs().into_iter().enumerate() {
        let ReplyOutput { name, datatype, shape, .. } = output;
        let head = json!({"name": name, "datatype": datatype, "shape": shape});
        json.extend((number > 0).then(|| text(",".into())));
        if output.is_binary {
            let bytes = output.binary();
            let sized = |len| {
                format!("{}{{\"binary_data_size\":{len}}}}}", open_field(&head, "parameters"))
            };
            let mut entry = text(sized(bytes.len));
            entry.max_len = sized(bytes.max_len).len();
            json.push(entry);
            binary.push(bytes);
        } else {
            json.extend([text(open_field(&head, "data") + "["), output.json(), text("]}".into())]);
        }
    }
    json.push(text("]".into()));
    if let Some(receipt) = &reply.receipt {
        let start = text(format!(r#","parameters":{{"{PARAMETER}":""#));
        json.extend([start, Part::bytes(receipt.as_bytes()), text(r#""}"#.into())]);
    }
    json.push(text("}".into()));
    let whole = (Part::max_len_of(&json) + Part::max_len_of(&binary)).max(BODY_STEP);
    json.push(Part::filler(b' ', whole - Part::len_of(&json) - Part::len_of(&binary)));
    (json, binary)
}

fn text<'a>(text: String) -> Part<'a> {
    Part::bytes(text.into_bytes())
}

/// The text of `object` without its closing brace, and with the key of one more field.
fn open_field(object: &Value, field: &str) -> String {
    let text = object.to_string();
    let comma = if text == "{}" { "" } else { "," };
    format!("{}{comma}\"{field}\":", &text[..text.len() - 1])
}
