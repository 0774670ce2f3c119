//! One inference request, from its body to its answer, on a thread that may block.

mod elements;
mod request;
mod streams;

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use cloister_engine::{Error as EngineError, Outputs, Runner};
use cloister_graph::{Model, View};
use request::Request;
use serde::Serialize;
use streams::{BodyReader, BodyWriter, PIECE_BYTES};
use tokio::sync::{Mutex, oneshot};

use crate::catalog::Served;
use crate::protocol::{JSON_LENGTH_HEADER, TensorEntry};
use crate::routes::Refusal;

#[derive(Serialize)]
struct Answer<'a> {
    model_name: &'a str,
    model_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    outputs: Vec<TensorEntry<'a>>,
}

/// A refusal comes with what is left of the request's body.
type Head = Result<Response, (Body, Refusal)>;

pub(crate) async fn answer(
    runner: Arc<Mutex<Runner>>,
    served: Arc<Served>,
    headers: &HeaderMap,
    body: Body,
) -> Response {
    let json_len = match json_length(headers) {
        Ok(len) => len,
        Err(refusal) => return refuse(body, refusal).await,
    };
    let mut runner = runner.lock_owned().await;
    let (head, received) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let mut body = BodyReader::new(body);
        let request = request::read(&mut body, json_len, served.model.description(), &mut runner);
        match request.and_then(|request| Ok((run(&mut runner, &served, &request)?, request))) {
            // If it fails, the client has gone or stalled, and there is nobody to tell.
            Ok((outputs, request)) => drop(respond(&served, &request, &outputs, head)),
            Err(refusal) => drop(head.send(Err((body.into_rest(), refusal)))),
        }
    });
    match received.await {
        Ok(Ok(response)) => response,
        Ok(Err((rest, refusal))) => refuse(rest, refusal).await,
        Err(_) => {
            Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "an internal fault").into_response()
        }
    }
}

/// Reads the body first: a client that is still sending would see a reset instead of the reason.
pub(crate) async fn refuse(body: Body, refusal: Refusal) -> Response {
    streams::discard(body).await;
    refusal.into_response()
}

/// Whether `body` is a valid request for `model`. It lets the parser be fuzzed without a socket.
pub fn accepts(mut body: &[u8], json_len: Option<u64>, model: &Model, runner: &mut Runner) -> bool {
    request::read(&mut body, json_len, model, runner).is_ok()
}

fn json_length(headers: &HeaderMap) -> Result<Option<u64>, Refusal> {
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed"));
    }
    let Some(value) = headers.get(JSON_LENGTH_HEADER) else { return Ok(None) };
    let len = value.to_str().ok().and_then(|text| text.parse().ok());
    len.map(Some).ok_or_else(|| Refusal::invalid(format!("{JSON_LENGTH_HEADER} is not a number")))
}

fn run<'a>(
    runner: &'a mut Runner,
    served: &Served,
    request: &Request,
) -> Result<Outputs<'a>, Refusal> {
    let outputs = runner.run(&served.model, &request.inputs);
    if matches!(outputs, Ok(_) | Err(EngineError::Vault(_))) {
        served.ready.store(outputs.is_ok(), Ordering::Relaxed);
    }
    Ok(outputs?)
}

fn respond(
    served: &Served,
    request: &Request,
    outputs: &Outputs,
    head: oneshot::Sender<Head>,
) -> io::Result<()> {
    let (ports, views): (_, Vec<View>) =
        (&served.model.description().outputs, outputs.iter().collect());
    let entries = request.outputs.iter().map(|&(index, binary)| {
        let entry = if binary { TensorEntry::binary } else { TensorEntry::with_data };
        entry(&ports[index].name, views[index])
    });
    let answer = Answer {
        model_name: &served.name,
        model_version: served.version.to_string(),
        id: request.id.as_deref(),
        outputs: entries.collect(),
    };
    let binary = request.outputs.iter().filter(|(_, binary)| *binary);
    let binary: Vec<&[u8]> = binary.map(|&(index, _)| views[index].bytes).collect();

    // The headers need the JSON's length, and the JSON is too large to hold, so it is made twice.
    let mut json_len = Counter(0);
    serde_json::to_writer(&mut json_len, &answer)?;
    let len = json_len.0 + binary.iter().map(|bytes| bytes.len()).sum::<usize>();
    let response = Response::builder().header(CONTENT_LENGTH, len);
    let response = match binary.len() {
        0 => response.header(CONTENT_TYPE, "application/json"),
        _ => response
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(JSON_LENGTH_HEADER, json_len.0),
    };
    let (writer, body) = BodyWriter::new();
    let _ = head.send(Ok(response.body(body).expect("the headers are valid")));
    let mut writer = BufWriter::with_capacity(PIECE_BYTES.min(len), writer);
    serde_json::to_writer(&mut writer, &answer)?;
    binary.iter().try_for_each(|bytes| writer.write_all(bytes))?;
    writer.flush()
}

struct Counter(usize);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
