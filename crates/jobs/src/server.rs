//! Serves one job instance over TLS. A party is identified by the key of its client certificate.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use cloister_attest::{Binding, Platform, Role};
use cloister_engine::Isa;
use cloister_net::{Acceptor, Endpoint, Fingerprint, Listener, TlsIdentity};
use cloister_protocol::job::messages::{
    ATTEST, AttestRequest, AttestResponse, BEGIN, COMPLETE, Entry, FILES, RUNS, STATUS, STOP,
    Status, UPLOADED, Uploaded, WAIT,
};
use cloister_protocol::job::policy::JobPath;
use cloister_protocol::job::{Error, Policy};
use cloister_protocol::{Prover, ServiceId, decode, encode};
use http_body_util::BodyExt;
use percent_encoding::percent_decode_str;
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until, timeout};

use crate::job::{Job, VerifiedParty};
use crate::sandbox::BoundsChecks;

const MAX_CONNECTIONS: usize = 256;
/// How long to wait for each piece of a request's body.
const READ_LIMIT: Duration = Duration::from_secs(30);
/// How long a long poll waits for a run to end.
const WAIT_LIMIT: Duration = Duration::from_secs(15);
/// How long the server stays up after `stop`, so that the response can be sent.
const SHUTDOWN_DELAY: Duration = Duration::from_millis(50);
const PIECE_BYTES: usize = 64 << 10;

/// The HTTPS server of one job instance.
pub struct Server {
    job: Arc<Job>,
    prover: Prover,
    /// The TLS identity. Its key is generated here, and never leaves the enclave.
    identity: TlsIdentity,
    acceptor: Acceptor,
    ended: Notify,
    stopped: Notify,
}

/// What the handlers of one connection share.
#[derive(Clone)]
struct ConnectionState {
    server: Arc<Server>,
    /// `None` if the client's key belongs to no party.
    caller: Option<VerifiedParty>,
}

impl Server {
    /// Creates an instance of the job. Fails if `policy` does not accept this enclave.
    ///
    /// `certifier` names a key service and one of its services. That service then signs the TLS
    /// certificate, so that stock clients can verify the instance too.
    pub async fn open(
        policy: Policy,
        prover: Prover,
        isa: Isa,
        certifier: Option<(Endpoint, ServiceId)>,
    ) -> Result<Self, Error> {
        let own = prover.measurement();
        if !policy.enclave().admits(own) {
            return Err(Error::Denied(format!(
                "the policy does not accept this enclave, which is {own}; no party would use it"
            )));
        }
        let mut identity = TlsIdentity::self_signed("Cloister job")?;
        if let Some((keys, service)) = certifier {
            identity =
                cloister_protocol::certify((&keys, service), policy.digest().0, identity, &prover)
                    .await?;
        }
        let bounds = if own.platform() == Platform::Sgx {
            BoundsChecks::Checked
        } else {
            BoundsChecks::Guarded
        };
        let (job, acceptor) = (
            Job::new(policy, bounds, isa)?,
            Acceptor::new(&identity, true, &[cloister_net::HTTP_1])?,
        );
        Ok(Self { job, prover, identity, acceptor, ended: Notify::new(), stopped: Notify::new() })
    }

    /// The digest of the instance's certificate, which distinguishes it from every other instance.
    pub fn id(&self) -> Fingerprint {
        Fingerprint::of(self.identity.certificate())
    }

    /// Serves until the job's lifetime ends or a party stops it. A run in progress continues until
    /// the process exits.
    pub async fn serve(self, listener: Listener) {
        let server = Arc::new(self);
        let serving = cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
            let server = server.clone();
            async move {
                if let Some((stream, key)) = server
                    .acceptor
                    .open_with(socket, cloister_protocol::certificates::owner_key)
                    .await
                {
                    let caller = key.and_then(|key| server.job.caller(key));
                    cloister_net::answer(stream, router(ConnectionState { server, caller })).await;
                }
            }
        });
        let stopped = async {
            server.stopped.notified().await;
            sleep(SHUTDOWN_DELAY).await;
        };
        tokio::select! {
            never = serving => match never {},
            () = stopped => tracing::info!("a party has stopped the job"),
            () = sleep_until(server.job.end().into()) => tracing::info!("the job's lifetime is over"),
        }
    }
}

fn router(connection: ConnectionState) -> Router {
    let with_paths = [
        (FILES, get(read).put(write).post(write)),
        (UPLOADED, get(uploaded)),
        (BEGIN, post(begin)),
        (COMPLETE, post(complete)),
    ];
    let mut router = Router::new();
    for (start, methods) in with_paths {
        router = router
            .route(&format!("{start}/"), methods.clone())
            .route(&format!("{start}/{{*path}}"), methods);
    }
    router
        .route(ATTEST, post(attest))
        .route(STATUS, get(status))
        .route(WAIT, get(wait))
        .route(&format!("{RUNS}/{{name}}"), post(run))
        .route(STOP, post(stop))
        .fallback(async || Error::Absent("there is no such route".into()))
        .with_state(connection)
}

impl FromRequestParts<ConnectionState> for VerifiedParty {
    type Rejection = Error;

    async fn from_request_parts(
        _: &mut Parts,
        connection: &ConnectionState,
    ) -> Result<Self, Error> {
        connection.caller.clone().ok_or_else(|| {
            Error::Denied("the caller's key is not that of a party to this job".into())
        })
    }
}

async fn attest(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    body: Body,
) -> Result<Vec<u8>, Error> {
    let Ok(Ok(body)) = timeout(READ_LIMIT, to_bytes(body, 1024)).await else {
        return Err(incomplete_request());
    };
    let AttestRequest { nonce } =
        decode(&body).map_err(|error| Error::Invalid(error.to_string()))?;
    let (policy, key) = (server.job.policy().digest(), server.identity.certificate());
    let binding = Binding { role: Role::Job, key, statement: &policy.0, nonce: &nonce };
    let evidence = server.prover.evidence(binding.report_data()).await?;
    Ok(encode(&AttestResponse { evidence, policy }).to_vec())
}

async fn status(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
) -> Json<Status> {
    Json(server.job.status(&caller))
}

async fn wait(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
) -> Json<Status> {
    let (ended, status) = (server.ended.notified(), server.job.status(&caller));
    if status.running || status.runs_done == 0 {
        let _ = timeout(WAIT_LIMIT, ended).await;
    }
    Json(server.job.status(&caller))
}

async fn run(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    Path(name): Path<String>,
) -> Result<Json<Status>, Error> {
    let told = server.clone();
    // The policy decides who may learn how a run ended, so that is not logged.
    server.job.start(&caller, &name, move |_| told.ended.notify_waiters())?;
    tracing::info!("{} has started {name}", caller.name());
    Ok(Json(server.job.status(&caller)))
}

async fn stop(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
) -> Result<Json<Status>, Error> {
    server.job.check_stop(&caller)?;
    server.stopped.notify_one();
    Ok(Json(server.job.status(&caller)))
}

async fn read(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    uri: Uri,
) -> Result<Response, Error> {
    let job_path = parse_path(FILES, &uri)?;
    if job_path.is_folder() {
        return Ok(Json(server.job.list(&caller, &job_path)?).into_response());
    }
    let mut file = server.job.get(&caller, &job_path)?;
    let headers = [
        (header::CONTENT_LENGTH, file.len.to_string()),
        (header::CONTENT_TYPE, "application/octet-stream".into()),
    ];
    let pieces = (0..file.len.div_ceil(PIECE_BYTES as u64)).map(move |_| {
        let mut piece = vec![0; PIECE_BYTES];
        file.read(&mut piece).map(|len| Bytes::from(piece).slice(..len))
    });
    Ok((headers, Body::from_stream(futures_util::stream::iter(pieces))).into_response())
}

async fn write(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    request: Request,
) -> Result<Json<Entry>, Error> {
    let (head, mut body) = request.into_parts();
    let mut upload =
        parse_path(FILES, &head.uri).and_then(|job_path| server.job.put(&caller, job_path));
    // Drain the body even after a refusal. Otherwise a client that is still sending would see a
    // broken connection instead of the error.
    while upload.is_ok() || !head.headers.contains_key(header::EXPECT) {
        let Some(frame) =
            timeout(READ_LIMIT, body.frame()).await.map_err(|_| incomplete_request())?
        else {
            break;
        };
        let bytes = frame.map_err(|_| incomplete_request())?.into_data().unwrap_or_default();
        upload = upload.and_then(|mut upload| upload.write(&bytes).map(|()| upload));
    }
    upload?.finish().map(Json)
}

async fn uploaded(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    uri: Uri,
) -> Result<Json<Vec<Uploaded>>, Error> {
    server.job.uploaded(&caller, &parse_path(UPLOADED, &uri)?).map(Json)
}

async fn begin(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    uri: Uri,
) -> Result<Json<Status>, Error> {
    server.job.begin(&caller, &parse_path(BEGIN, &uri)?)?;
    Ok(Json(server.job.status(&caller)))
}

async fn complete(
    State(ConnectionState { server, .. }): State<ConnectionState>,
    caller: VerifiedParty,
    uri: Uri,
) -> Result<Json<Status>, Error> {
    server.job.complete(&caller, &parse_path(COMPLETE, &uri)?)?;
    Ok(Json(server.job.status(&caller)))
}

/// Decodes the path that follows the route prefix `start`.
fn parse_path(start: &str, uri: &Uri) -> Result<JobPath, Error> {
    let path = percent_decode_str(&uri.path()[start.len()..]).decode_utf8();
    path.map_err(|_| "the path is not valid UTF-8".into())
        .and_then(|path| path.parse())
        .map_err(Error::Invalid)
}

fn incomplete_request() -> Error {
    Error::Invalid("the request's body is incomplete, or arrived too slowly".into())
}
