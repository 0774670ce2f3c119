//! The function service: a registry, and instances under one node's memory budget.
//!
//! The host runs it. Its access checks only protect the host's resources: no party's secret depends
//! on them.

mod budget;
mod instances;
mod kubernetes;
mod launcher;
mod process;
mod registry;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Path as Name, State};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::*;
use budget::MemoryBudget;
use cloister_graph::Bytes;
use cloister_net::{Acceptor, Listener, TlsIdentity};
use cloister_protocol::job::Error;
use cloister_protocol::job::function::Function;
use cloister_protocol::job::function::api::{
    FUNCTIONS, FunctionInfo, INSTANCES, InstanceInfo, MAX_MESSAGE_BYTES, Registration,
};
use cloister_protocol::{Owner, OwnerKey};
use cloister_vault::Key;
use instances::LiveInstance;
use registry::Registry;
use serde::de::DeserializeOwned;

use crate::lock;

pub use kubernetes::JobLauncher;
pub use launcher::{LaunchMethod, Launcher};

const MAX_CONNECTIONS: usize = 1024;
/// How long an instance may take to start. An SGX1 enclave takes seconds for each GiB, and a node
/// may have to pull the image.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const READ_LIMIT: Duration = Duration::from_secs(300);

/// The operator's settings for a function service.
pub struct FunctionServiceOptions {
    /// The keys that may list functions and start instances.
    pub users: Vec<OwnerKey>,
    /// The keys that may also register functions.
    pub publishers: Vec<OwnerKey>,
    /// The `[enclave]` section of each drafted policy. It must accept what the launcher starts.
    pub enclave: cloister_attest::Policy,
    /// How instances are started.
    pub launcher: Launcher,
    /// The memory budget of all instances together.
    pub memory: Bytes,
    /// How long a start waits for memory.
    pub max_wait: Duration,
    /// The longest lifetime that an instance may have.
    pub max_lifetime: Duration,
}

/// Stores functions, and starts instances of them on demand.
pub struct FunctionService {
    options: FunctionServiceOptions,
    registry: Mutex<Registry>,
    memory: MemoryBudget,
    instances: Mutex<BTreeMap<String, LiveInstance>>,
    /// The service's own key, with which it uploads a function's pinned files as a party to each
    /// instance. It is never stored, since instances do not outlive the service.
    owner: Owner,
    acceptor: Acceptor,
}

/// The service, and the key that the connection's client certificate proves.
#[derive(Clone)]
struct ConnectionState(Arc<FunctionService>, Option<OwnerKey>);

/// A caller whom the operator has named.
struct User(OwnerKey);

impl FunctionService {
    /// Opens the registry in the given folder, and locks it.
    pub fn open(registry: &Path, options: FunctionServiceOptions) -> Result<Self, Error> {
        Ok(Self {
            registry: Mutex::new(Registry::open(registry).map_err(cloister_protocol::Error::from)?),
            memory: MemoryBudget::new(options.memory, options.max_wait),
            instances: Mutex::default(),
            owner: Owner::new(Key::generate()),
            acceptor: Acceptor::new(
                &TlsIdentity::self_signed("Cloister function service")?,
                true,
                &[cloister_net::HTTP_1],
            )?,
            options,
        })
    }

    /// Serves until the future is dropped.
    pub async fn serve(self, listener: Listener) -> Infallible {
        let service = Arc::new(self);
        cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
            let service = service.clone();
            async move {
                if let Some((stream, key)) = service
                    .acceptor
                    .open_with(socket, cloister_protocol::certificates::owner_key)
                    .await
                {
                    cloister_net::answer(stream, router(ConnectionState(service, key))).await;
                }
            }
        })
        .await
    }

    async fn with_registry<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Registry) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let service = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&mut lock(&service.registry))).await;
        done.unwrap_or_else(|_| Err(Error::System("an internal fault".into())))
    }
}

fn router(state: ConnectionState) -> Router {
    Router::new()
        .route(FUNCTIONS, get(list).post(register))
        .route(&format!("{FUNCTIONS}/{{name}}"), get(show))
        .route(&format!("{FUNCTIONS}/{{name}}/remove"), post(remove))
        .route(INSTANCES, get(instances).post(start))
        .route(&format!("{INSTANCES}/{{id}}/stop"), post(stop))
        .with_state(state)
}

impl FromRequestParts<ConnectionState> for User {
    type Rejection = Error;

    async fn from_request_parts(
        _: &mut Parts,
        ConnectionState(service, key): &ConnectionState,
    ) -> Result<Self, Error> {
        let FunctionServiceOptions { users, publishers, .. } = &service.options;
        let key = key.filter(|key| users.contains(key) || publishers.contains(key));
        key.map(Self).ok_or_else(|| Error::Denied("the caller is not a user of this service; its operator can add the key with --user".into()))
    }
}

async fn read<T: DeserializeOwned>(body: Body, most: usize) -> Result<T, Error> {
    let Ok(Ok(bytes)) = tokio::time::timeout(READ_LIMIT, to_bytes(body, most)).await else {
        return Err(Error::TooLarge(format!(
            "the request has over {}, or is too slow",
            Bytes(most)
        )));
    };
    serde_json::from_slice(&bytes)
        .map_err(|error| Error::Invalid(format!("the request is wrong: {error}")))
}

async fn list(
    State(ConnectionState(service, _)): State<ConnectionState>,
    _: User,
) -> Result<Json<Vec<FunctionInfo>>, Error> {
    service.with_registry(|registry| Ok(registry.list())).await.map(Json)
}

async fn show(
    State(ConnectionState(service, _)): State<ConnectionState>,
    _: User,
    Name(name): Name<String>,
) -> Result<Json<FunctionInfo>, Error> {
    let published = service.with_registry(move |registry| registry.get(&name).cloned()).await?;
    Ok(Json(FunctionInfo { text: Some(published.function.text().into()), ..published.listed() }))
}

async fn register(
    State(ConnectionState(service, key)): State<ConnectionState>,
    mut body: Body,
) -> Result<Json<FunctionInfo>, Error> {
    let Some(publisher) = key.filter(|key| service.options.publishers.contains(key)) else {
        // A client that is still sending would see a broken connection, and not the refusal.
        let _ = tokio::time::timeout(Duration::from_secs(10), async {
            while let Some(Ok(_)) = http_body_util::BodyExt::frame(&mut body).await {}
        })
        .await;
        return Err(Error::Denied("the caller may not register functions; the service's operator can add the key with --publisher".into()));
    };
    let Registration { text, files } = read(body, MAX_MESSAGE_BYTES).await?;
    let add = move |registry: &mut Registry| {
        let function = Function::parse(&text)
            .map_err(|problem| Error::Invalid(format!("it is not a valid function: {problem}")))?;
        let files = files
            .into_iter()
            .map(|(place, digits)| BASE64_STANDARD.decode(digits).map(|bytes| (place, bytes)));
        let files = files
            .collect::<Result<_, _>>()
            .map_err(|_| Error::Invalid("a file is not in Base64".into()))?;
        registry.add(function, &files, publisher)
    };
    service.with_registry(add).await.map(Json)
}

async fn remove(
    State(ConnectionState(service, _)): State<ConnectionState>,
    User(key): User,
    Name(name): Name<String>,
) -> Result<Json<FunctionInfo>, Error> {
    service.with_registry(move |registry| registry.remove(&name, key)).await.map(Json)
}

async fn instances(
    State(ConnectionState(service, _)): State<ConnectionState>,
    User(key): User,
) -> Json<Vec<InstanceInfo>> {
    Json(
        lock(&service.instances)
            .values()
            .filter(|live| live.concerns(key))
            .map(LiveInstance::describe)
            .collect(),
    )
}

async fn start(
    State(ConnectionState(service, _)): State<ConnectionState>,
    User(key): User,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<InstanceInfo>, Error> {
    let host = headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
    service.start(read(body, 1 << 20).await?, key, host).await.map(Json)
}

async fn stop(
    State(ConnectionState(service, _)): State<ConnectionState>,
    User(key): User,
    Name(id): Name<String>,
) -> Result<Json<InstanceInfo>, Error> {
    service.stop(&id, key).await.map(Json)
}
