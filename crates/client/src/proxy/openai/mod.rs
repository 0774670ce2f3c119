//! OpenAI's API, for stock clients. Servers take only token numbers and tensors, so all the work on
//! text is done here: chat templates, tokenizing, and reading tool calls out of an answer.
//!
//! ```text
//! body ▸ fields ▸ chat, completions or responses ▸ conversation, options ▸ choices ▸ server
//! client ◂ reply ◂ chat, completions or responses ◂ parser ◂ choices ◂ tokens
//! ```

mod chat;
mod choices;
mod completions;
mod conversation;
mod encoders;
mod error;
mod fields;
mod logprobs;
mod messages;
mod models;
mod options;
mod parser;
mod reply;
mod responses;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;
mod tools;

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::Response;
use cloister_net::Fingerprint;
use cloister_protocol::inference::{Refusal, VERSION_HEADER, receipt};
use cloister_vault::{Key, KeyFile};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use zeroize::Zeroizing;

pub(super) use self::error::ApiError;
use self::error::Result;
use self::fields::{Fields, shortened};
use self::options::Job;
use self::reply::Reply;
use crate::connector::lock;
use crate::text::TextModel;
use crate::{Connector, Service};

const MAX_BODY_BYTES: usize = 8 << 20;
/// A client that is still sending may not read the refusal, so this much of a body is read anyway.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// How many requests are parsed and tokenized at once. It leaves some of the runtime's blocking
/// threads free for accepting connections.
const TEXT_THREADS: usize = 2;
/// How many callers with tokens of their own keep their connections between requests.
const MAX_TOKEN_HOLDERS: usize = 16;

/// What all of the proxy's connections share.
pub(super) struct Api {
    connector: Arc<Connector>,
    /// Calls with the proxy's own credential, or with none.
    service: Arc<Service>,
    /// If the proxy has no credential: a service for each caller's token, the latest used last.
    token_holders: Mutex<Vec<(Fingerprint, Arc<Service>)>>,
    /// The keys of the servers' prompt caches are derived from it.
    secret: Key,
    text_threads: Arc<Semaphore>,
    started: u64,
}

/// The local user at the other end of one connection.
#[derive(Clone, Copy)]
pub(super) enum LocalUser {
    Id(u32),
    /// A random number, so that the connection shares a prompt cache with no other.
    Unknown([u8; 16]),
}

/// One request's way to the service.
struct Call<'a> {
    api: &'a Api,
    service: Arc<Service>,
    user: LocalUser,
    api_key: &'a str,
}

/// Reads a route's request, and begins its reply.
type Reader<R> = fn(Fields, &TextModel) -> Result<(Job, R)>;

enum Route<'a> {
    Models,
    Model(&'a str),
    Chat,
    Completions,
    Responses,
    Embeddings,
    Rerank,
}

/// Whether a path is this API's to answer. That includes its routes without `/v1`, so that a wrong
/// base URL is explained.
pub(super) fn owns(path: &str) -> bool {
    path == "/v1" || path.starts_with("/v1/") || path == "/v2/rerank" || Route::of(path).is_some()
}

impl<'a> Route<'a> {
    fn of(path: &'a str) -> Option<Self> {
        Some(match path.trim_end_matches('/') {
            "/models" => Self::Models,
            "/chat/completions" => Self::Chat,
            "/completions" => Self::Completions,
            "/responses" => Self::Responses,
            "/embeddings" => Self::Embeddings,
            "/rerank" => Self::Rerank,
            other => Self::Model(other.strip_prefix("/models/")?),
        })
    }

    fn find(method: &Method, path: &'a str) -> Result<Self> {
        let route = match path {
            "/rerank" | "/v2/rerank" => Some(Self::Rerank),
            _ => path.strip_prefix("/v1").and_then(Self::of),
        };
        let path = shortened(path);
        let route = route.ok_or_else(|| {
            let message = format!(
                "there is no route {path}; the base URL ends in /v1, and has models, \
                 chat/completions, completions, responses (which are not stored), embeddings and \
                 rerank"
            );
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("unknown_url")
        })?;
        let wanted = match route {
            Self::Models | Self::Model(_) => Method::GET,
            _ => Method::POST,
        };
        if *method != wanted {
            let message = format!("{path} takes {wanted} requests only");
            return Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message));
        }
        Ok(route)
    }
}

impl Api {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self {
            service: Arc::new(Service::over(connector.clone(), None)),
            connector,
            token_holders: Mutex::default(),
            secret: Key::generate(),
            text_threads: Arc::new(Semaphore::new(TEXT_THREADS)),
            started: reply::now(),
        }
    }

    /// The work is done as the future and then the body are polled, so it ends when the client goes.
    pub async fn answer(&self, user: LocalUser, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let body = read_body(&head.headers, body).await?;
        let route = Route::find(&head.method, head.uri.path())?;
        let api_key = api_key(&head.headers);
        let (route, body, api_key) = (&route, &body, &api_key);
        let work = |service| async move {
            let call = Call { api: self, service, user, api_key };
            match route {
                Route::Models => models::list(&call).await,
                Route::Model(name) => models::get(&call, name).await,
                Route::Chat => call.generate(body, chat::read).await,
                Route::Completions => call.generate(body, completions::read).await,
                Route::Responses => call.generate(body, responses::read).await,
                Route::Embeddings => encoders::embed(&call, body).await,
                Route::Rerank => encoders::rerank(&call, body).await,
            }
        };
        let wants_receipts = receipt::is_requested(&head.headers)?;
        let (mut response, record) = self.service_for(api_key).call(wants_receipts, work).await?;
        record
            .version()
            .map(|version| response.headers_mut().insert(VERSION_HEADER, version.into()));
        Ok(response)
    }

    /// Stock clients insist on an API key, so most are dummies. One is sent on only if it is a
    /// Cloister token and the proxy has no credential of its own.
    fn service_for(&self, api_key: &str) -> Arc<Service> {
        let is_token = KeyFile::Token.parse(api_key.as_bytes(), "".as_ref()).is_ok();
        if !is_token || self.connector.authorization().is_some() {
            return self.service.clone();
        }
        let (mut holders, token) = (lock(&self.token_holders), Fingerprint::of(api_key.as_bytes()));
        let service = match holders.iter().position(|(held, _)| *held == token) {
            Some(position) => holders.remove(position).1,
            None => {
                let authorization = Zeroizing::new(format!("Bearer {api_key}"));
                Arc::new(Service::over(self.connector.clone(), Some(authorization)))
            }
        };
        if holders.len() == MAX_TOKEN_HOLDERS {
            holders.remove(0);
        }
        holders.push((token, service.clone()));
        service
    }

    /// Runs `work` off the async thread.
    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.text_threads.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _held = permit;
            work()
        });
        done.await.map_err(|_| Refusal::fault())?
    }
}

impl Call<'_> {
    /// Parses a body, and finds the model that it names.
    async fn open(&self, body: &[u8]) -> Result<(Fields, Arc<TextModel>)> {
        let body = body.to_vec();
        let mut fields = self.api.compute(move || Fields::parse(&body)).await?;
        let name: String = fields.required("model")?;
        Ok((fields, self.service.text_model(models::checked(&name)?).await?))
    }

    async fn generate<R: Reply>(&self, body: &[u8], read: Reader<R>) -> Result<Response> {
        let (fields, model) = self.open(body).await?;
        let shared = model.clone();
        let (mut job, reply) = self.api.compute(move || read(fields, &shared)).await?;
        job.options.request.cache_key = Some(self.cache_key(&job.options.cache_names));
        let is_streamed = job.options.is_streamed;
        let steps = choices::run(self.service.clone(), model, job);
        reply::respond((steps, self.service.record.clone()), reply, is_streamed).await
    }

    /// A hit in a prompt cache shows in an answer's time and usage, so callers must not share one.
    fn cache_key(&self, names: &[String]) -> [u8; 16] {
        let user = match self.user {
            LocalUser::Id(id) => id.to_le_bytes().to_vec(),
            LocalUser::Unknown(random) => random.to_vec(),
        };
        let parts = [&user, self.api_key.as_bytes()].into_iter();
        let parts = parts.chain(names.iter().map(String::as_bytes));
        // Digests have one length, so no two lists of parts give the same salt.
        let salt = Vec::from_iter(parts.flat_map(|part| Fingerprint::of(part).bytes()));
        let key = self.api.secret.derive("cloister/proxy/v1/prompt-cache", &salt);
        *key.expose().first_chunk().expect("a key has 32 bytes")
    }
}

/// Reads `body` as each route that generates does, and then `answer` as the model's text. Returns
/// whether any route takes the body. It is for fuzzing.
pub fn accepts(body: &[u8], answer: &str, model: &TextModel) -> bool {
    fn job<R>(read: Reader<R>, body: &[u8], model: &TextModel) -> Result<Job> {
        let mut fields = Fields::parse(body)?;
        fields.ignore(&["model"]);
        Ok(read(fields, model)?.0)
    }
    let jobs = [
        job(chat::read, body, model),
        job(completions::read, body, model),
        job(responses::read, body, model),
    ];
    let parse = |mut job: Job| {
        answer.split_inclusive('"').for_each(|part| drop(job.parser.push(part, false)));
        job.parser.push("", true)
    };
    !Vec::from_iter(jobs.into_iter().flatten().map(parse)).is_empty()
}

/// The bearer token, or else the whole header.
fn api_key(headers: &HeaderMap) -> Zeroizing<String> {
    let header = headers.get(AUTHORIZATION).map(|value| value.as_bytes()).unwrap_or_default();
    let header = Zeroizing::new(String::from_utf8_lossy(header).into_owned());
    match header.split_once(' ') {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => {
            key.trim().to_owned().into()
        }
        _ => header,
    }
}

async fn read_body(headers: &HeaderMap, mut body: Body) -> Result<Vec<u8>> {
    let (mut bytes, mut len) = (Vec::new(), 0);
    while len <= MAX_DISCARDED_BYTES
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|cause| {
            Refusal::invalid(format!("the request did not arrive whole: {cause}"))
        })?;
        let data = frame.into_data().unwrap_or_default();
        len += data.len();
        if len <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&data);
        }
    }
    if len > MAX_BODY_BYTES {
        let message = format!("the body is over {} MiB; send less at once", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::compressed().into());
    }
    Ok(bytes)
}
