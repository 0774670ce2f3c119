//! The protocol's gRPC form, with the calls of Triton's that its clients commonly make.

mod contents;
mod infer;
mod messages;
mod raw;
mod request;
mod response;

use axum::Router;
use axum::body::Body;
use axum::extract::Extension;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use messages::{
    Config, ConfigInput, ConfigOutput, ConfigResponse, Flag, Index, IndexEntry, Model,
    ModelMetadata, ServerMetadata, Tensor,
};
use percent_encoding::percent_encode_byte;
use prost::Message;
pub use raw::{reason_in, streamed, with_raw_tensors};
use request::Incoming;

use crate::caller::{Caller, Target};
use crate::padding::{is_measurable, pad_head};
use crate::protocol::{Datatype, ERROR_HEADER, EXTENSIONS, TensorMetadata};
use crate::refusal::Refusal;
use crate::streams::{Intake, Outlet};

/// The start of each call's path.
pub const SERVICE: &str = "/inference.GRPCInferenceService/";
/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;

/// In the order of Triton's `DataType`, from 1.
const TRITON_TYPES: [&str; 14] = [
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16",
    "FP32", "FP64", "STRING", "BF16",
];

pub(crate) fn router() -> Router {
    let calls = [
        ("ServerLive", call(|_, _, ()| async { Ok(Flag { value: true }) })),
        (
            "ServerReady",
            call(|caller, _, ()| async move { Ok(Flag { value: caller.shared.is_ready() }) }),
        ),
        ("ServerMetadata", call(server_metadata)),
        ("ModelReady", call(model_ready)),
        ("ModelMetadata", call(model_metadata)),
        ("ModelConfig", call(model_config)),
        ("RepositoryIndex", call(index)),
        ("ModelInfer", post(infer::unary)),
        ("ModelStreamInfer", post(infer::stream)),
    ];
    calls
        .into_iter()
        .fold(Router::new(), |router, (name, call)| router.route(&format!("{SERVICE}{name}"), call))
}

/// The bytes of the message that starts `stream`, with its prefix, once that is there.
pub fn message_len(stream: &[u8]) -> Option<usize> {
    let [_, len @ ..] = *stream.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(len) as usize)
}

pub(crate) fn unimplemented() -> Response {
    refuse(&Refusal::new(StatusCode::NOT_IMPLEMENTED, "Cloister does not have this call"))
}

fn call<Q, A, F>(answer: fn(Caller, HeaderMap, Q) -> F) -> MethodRouter
where
    Q: Message + Default + 'static,
    A: Message,
    F: Future<Output = Result<A, Refusal>> + Send + 'static,
{
    post(move |Extension(caller): Extension<Caller>, headers: HeaderMap, body: Body| async move {
        let work = async {
            let question = Incoming::begin(&mut Intake::new(body)).await?.decode().await?;
            answer(caller, headers, question).await.map(|answer| framed(&answer))
        };
        work.await.map_or_else(
            |refusal| refuse(&refusal),
            |message| {
                let (mut outlet, body) = Outlet::new();
                tokio::spawn(async move {
                    outlet.write(&message).await?;
                    outlet.end_with(status(None)).await
                });
                respond(body)
            },
        )
    })
}

async fn server_metadata(_: Caller, _: HeaderMap, (): ()) -> Result<ServerMetadata, Refusal> {
    Ok(ServerMetadata {
        name: "cloister".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        extensions: EXTENSIONS.map(String::from).into(),
    })
}

async fn model_ready(
    caller: Caller,
    headers: HeaderMap,
    Model { name, version }: Model,
) -> Result<Flag, Refusal> {
    Ok(Flag {
        value: caller.admit(&headers)?.is_ready(&target(name, version)).await.unwrap_or(false),
    })
}

async fn model_metadata(
    caller: Caller,
    headers: HeaderMap,
    Model { name, version }: Model,
) -> Result<ModelMetadata, Refusal> {
    let found = caller.admit(&headers)?.metadata(&target(name, version)).await?;
    let describe = |TensorMetadata { name, datatype, shape }| Tensor {
        name,
        datatype: <&str>::from(datatype).into(),
        shape,
        ..Tensor::default()
    };
    let [inputs, outputs] =
        [found.inputs, found.outputs].map(|ports| ports.into_iter().map(describe).collect());
    Ok(ModelMetadata {
        name: found.name,
        versions: found.versions,
        platform: found.platform,
        inputs,
        outputs,
    })
}

async fn model_config(
    caller: Caller,
    headers: HeaderMap,
    Model { name, version }: Model,
) -> Result<ConfigResponse, Refusal> {
    let found = caller.admit(&headers)?.metadata(&target(name, version)).await?;
    let number = |datatype: Datatype| {
        TRITON_TYPES
            .iter()
            .position(|name| *name == <&str>::from(datatype))
            .map_or(0, |at| at as i32 + 1)
    };
    let input = found.inputs.into_iter().map(|port| ConfigInput {
        name: port.name,
        data_type: number(port.datatype),
        dims: port.shape,
    });
    let output = found.outputs.into_iter().map(|port| ConfigOutput {
        name: port.name,
        data_type: number(port.datatype),
        dims: port.shape,
    });
    Ok(ConfigResponse {
        config: Some(Config {
            name: found.name,
            platform: found.platform,
            input: input.collect(),
            output: output.collect(),
        }),
    })
}

async fn index(caller: Caller, headers: HeaderMap, (): ()) -> Result<Index, Refusal> {
    let admitted = caller.admit(&headers)?;
    let entries = admitted.slots().iter().map(|slot| IndexEntry {
        name: slot.deployed.name.clone(),
        version: slot.deployed.version.to_string(),
        state: slot.state_name().into(),
    });
    Ok(Index { models: entries.collect() })
}

fn target(name: String, version: String) -> Target {
    Target { name, version: Some(version).filter(|version| !version.is_empty()) }
}

fn malformed() -> Refusal {
    Refusal::invalid("the message is not valid")
}

fn prefix(len: u32) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = len.to_be_bytes();
    [0, a, b, c, d]
}

fn framed(message: &impl Message) -> Vec<u8> {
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

fn escaped(message: &str) -> String {
    let mut text = String::new();
    for byte in message.bytes() {
        match byte != b'%' && is_measurable(byte) {
            true => text.push(byte.into()),
            false => text.push_str(percent_encode_byte(byte)),
        }
    }
    text
}
