//! The function service: a registry, and instances under one node's memory budget.
//!
//! It is the host's. Its checks keep order, and no party's secret depends on them.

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
    FUNCTIONS, INSTANCES, Listed, MAX_MESSAGE_BYTES, Registration, Running,
};
use cloister_protocol::{Owner, OwnerKey};
use cloister_vault::Key;
use instances::Live;
use registry::Registry;
use serde::de::DeserializeOwned;

use crate::lock;

pub use instances::ALLOWANCE;
pub use kubernetes::Jobs;
pub use launcher::{Launcher, Means};

const MAX_CONNECTIONS: usize = 1024;
const READ_LIMIT: Duration = Duration::from_secs(300);

/// What the operator chooses.
pub struct Terms {
    /// They may list, and start instances.
    pub users: Vec<OwnerKey>,
    /// They may also register.
    pub publishers: Vec<OwnerKey>,
    /// What the launcher starts.
    pub enclave: cloister_attest::Policy,
    pub launcher: Launcher,
    pub memory: Bytes,
    /// How long a start waits for memory.
    pub patience: Duration,
    pub max_lifetime: Duration,
}

pub struct FunctionService {
    terms: Terms,
    registry: Mutex<Registry>,
    memory: MemoryBudget,
    instances: Mutex<BTreeMap<String, Live>>,
    /// A party to each instance, who may put in the pinned files. It lasts as long as they do.
    owner: Owner,
    acceptor: Acceptor,
}

#[derive(Clone)]
struct Visit(Arc<FunctionService>, Option<OwnerKey>);

/// A caller whom the operator has named.
struct User(OwnerKey);

impl FunctionService {
    pub fn open(registry: &Path, terms: Terms) -> Result<Self, Error> {
        Ok(Self {
            registry: Mutex::new(Registry::open(registry).map_err(cloister_protocol::Error::from)?),
            memory: MemoryBudget::new(terms.memory, terms.patience),
            instances: Mutex::default(),
            owner: Owner::new(Key::generate()),
            acceptor: Acceptor::new(
                &TlsIdentity::self_signed("Cloister function service")?,
                true,
                &[cloister_net::HTTP_1],
            )?,
            terms,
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
                    cloister_net::answer(stream, router(Visit(service, key))).await;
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

fn router(visit: Visit) -> Router {
    Router::new()
        .route(FUNCTIONS, get(list).post(register))
        .route(&format!("{FUNCTIONS}/{{name}}"), get(show))
        .route(&format!("{FUNCTIONS}/{{name}}/remove"), post(remove))
        .route(INSTANCES, get(instances).post(start))
        .route(&format!("{INSTANCES}/{{id}}/stop"), post(stop))
        .with_state(visit)
}

impl FromRequestParts<Visit> for User {
    type Rejection = Error;

    async fn from_request_parts(_: &mut Parts, Visit(service, key): &Visit) -> Result<Self, Error> {
        let Terms { users, publishers, .. } = &service.terms;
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

async fn list(State(Visit(service, _)): State<Visit>, _: User) -> Result<Json<Vec<Listed>>, Error> {
    service.with_registry(|registry| Ok(registry.list())).await.map(Json)
}

async fn show(
    State(Visit(service, _)): State<Visit>,
    _: User,
    Name(name): Name<String>,
) -> Result<Json<Listed>, Error> {
    let published = service.with_registry(move |registry| registry.get(&name).cloned()).await?;
    Ok(Json(Listed { text: Some(published.function.text().into()), ..published.listed() }))
}

async fn register(
    State(Visit(service, key)): State<Visit>,
    mut body: Body,
) -> Result<Json<Listed>, Error> {
    let Some(publisher) = key.filter(|key| service.terms.publishers.contains(key)) else {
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
    State(Visit(service, _)): State<Visit>,
    User(key): User,
    Name(name): Name<String>,
) -> Result<Json<Listed>, Error> {
    service.with_registry(move |registry| registry.remove(&name, key)).await.map(Json)
}

async fn instances(State(Visit(service, _)): State<Visit>, User(key): User) -> Json<Vec<Running>> {
    Json(
        lock(&service.instances)
            .values()
            .filter(|live| live.concerns(key))
            .map(Live::describe)
            .collect(),
    )
}

async fn start(
    State(Visit(service, _)): State<Visit>,
    User(key): User,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Running>, Error> {
    let host = headers.get("host").and_then(|host| host.to_str().ok()).unwrap_or_default();
    service.start(read(body, 1 << 20).await?, key, host).await.map(Json)
}

async fn stop(
    State(Visit(service, _)): State<Visit>,
    User(key): User,
    Name(id): Name<String>,
) -> Result<Json<Running>, Error> {
    service.stop(&id, key).await.map(Json)
}
