//! The protocol's gRPC form, with the calls of Triton's that its clients commonly make.

mod infer;
mod request;
mod response;

use axum::Router;
use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use cloister_protocol::inference::grpc::messages::{
    Config, ConfigInput, ConfigOutput, ConfigResponse, Flag, Index, IndexEntry, Model,
    ModelMetadata, ServerMetadata, Tensor,
};
use cloister_protocol::inference::grpc::{SERVICE, framed, refuse, respond, status};
use cloister_protocol::inference::{Datatype, EXTENSIONS, Refusal, TensorMetadata};
use prost::Message;
use request::Incoming;

use crate::caller::{Caller, Target};
use crate::streams::{Intake, Outlet};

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
