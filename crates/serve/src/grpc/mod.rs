//! The routes of the protocol's gRPC form, with the calls of Triton's that its clients commonly
//! make. `cloister_protocol::inference::grpc` has the wire format.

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
    ConfigResponse, HealthResponse, IndexEntry, IndexResponse, Message, ModelMetadataResponse,
    ModelRequest, ServerMetadataResponse,
};
use cloister_protocol::inference::grpc::{MessageReader, SERVICE, framed, refuse, respond, status};
use cloister_protocol::inference::{EXTENSIONS, Refusal};

use crate::body::{BodyReader, BodyWriter};
use crate::caller::{Caller, ModelRef};

pub(crate) fn router() -> Router {
    let calls = [
        ("ServerLive", call(|_, _, ()| async { Ok(HealthResponse { value: true }) })),
        (
            "ServerReady",
            call(
                |caller, _, ()| async move { Ok(HealthResponse { value: caller.shared.is_ready() }) },
            ),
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

/// The route of a unary call whose messages are small enough to hold whole.
fn call<Q, A, F>(answer: fn(Caller, HeaderMap, Q) -> F) -> MethodRouter
where
    Q: Message + Default + 'static,
    A: Message,
    F: Future<Output = Result<A, Refusal>> + Send + 'static,
{
    post(move |Extension(caller): Extension<Caller>, headers: HeaderMap, body: Body| async move {
        let work = async {
            let request = MessageReader::begin(&mut BodyReader::new(body)).await?.decode().await?;
            answer(caller, headers, request).await.map(|answer| framed(&answer))
        };
        work.await.map_or_else(
            |refusal| refuse(&refusal),
            |message| {
                let (mut writer, body) = BodyWriter::new();
                tokio::spawn(async move {
                    writer.write(&message).await?;
                    writer.end_with(status(None)).await
                });
                respond(body)
            },
        )
    })
}

async fn server_metadata(
    _: Caller,
    _: HeaderMap,
    (): (),
) -> Result<ServerMetadataResponse, Refusal> {
    Ok(ServerMetadataResponse {
        name: "cloister".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        extensions: EXTENSIONS.map(String::from).into(),
    })
}

async fn model_ready(
    caller: Caller,
    headers: HeaderMap,
    ModelRequest { name, version }: ModelRequest,
) -> Result<HealthResponse, Refusal> {
    Ok(HealthResponse {
        value: caller
            .authorize(&headers)?
            .is_ready(&ModelRef::from_grpc(name, version))
            .await
            .unwrap_or(false),
    })
}

async fn model_metadata(
    caller: Caller,
    headers: HeaderMap,
    ModelRequest { name, version }: ModelRequest,
) -> Result<ModelMetadataResponse, Refusal> {
    Ok(caller.authorize(&headers)?.metadata(&ModelRef::from_grpc(name, version)).await?.into())
}

async fn model_config(
    caller: Caller,
    headers: HeaderMap,
    ModelRequest { name, version }: ModelRequest,
) -> Result<ConfigResponse, Refusal> {
    Ok(caller.authorize(&headers)?.metadata(&ModelRef::from_grpc(name, version)).await?.into())
}

async fn index(caller: Caller, headers: HeaderMap, (): ()) -> Result<IndexResponse, Refusal> {
    let authorized = caller.authorize(&headers)?;
    let entries = authorized.slots().iter().map(|slot| IndexEntry {
        name: slot.deployed.name.clone(),
        version: slot.deployed.version.to_string(),
        state: slot.state_name().into(),
    });
    Ok(IndexResponse { models: entries.collect() })
}
