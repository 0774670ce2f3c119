//! Metrics and health, on a plain port. They show only what the host can tell from times and sizes.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use cloister_net::{Listener, Stream};
use cloister_protocol::audit::Outcome;
use cloister_protocol::inference::Refusal;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::call::AdmittedCall;
use crate::catalog::LoadedModel;
use crate::reply::Reply;
use crate::scheduler::Progress;
use crate::{ServerState, rest};

const MAX_CONNECTIONS: usize = 8;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
type Seconds = Counter<f64, AtomicU64>;

#[derive(Clone)]
pub(crate) struct Metrics {
    requests: Family<Labels, Counter>,
    latency: Family<Labels, Histogram>,
    waiting: Family<Labels, Histogram>,
    batch: Family<Labels, Histogram>,
    running: Family<Labels, Seconds>,
    decrypted: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    tls: Seconds,
    load: Seconds,
}

/// Keeps one request's deadline and outcome, and adds the request to the metrics when dropped.
pub(crate) struct RequestTracker {
    metrics: Metrics,
    arrival: Instant,
    deadline: Option<Instant>,
    /// A deployed model's name, and never what a client has sent.
    pub model: String,
    outcome: Outcome,
    /// Present once the caller is admitted.
    pub call: Option<AdmittedCall>,
}

/// What a conversation has cost so far. The lengths are padded, so the host knows them anyway.
pub(crate) struct TokenCounts {
    prompt: usize,
    cached: usize,
    generated: usize,
    /// The sum of the sizes of its batches.
    batches: usize,
    ran: Duration,
    first_event: Instant,
    /// Its share of the steps up to the first event.
    prefill: Duration,
}

/// Adds up the time in a TLS stream's calls, those of its socket included.
struct Timed(Stream, Seconds);

impl Metrics {
    pub fn new() -> Self {
        let seconds = || {
            Family::<_, _>::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 17))
            })
        };
        Self {
            requests: Family::default(),
            latency: seconds(),
            waiting: seconds(),
            batch: Family::new_with_constructor(|| Histogram::new([1.0, 2.0, 3.0, 4.0, 6.0, 8.0])),
            running: Family::default(),
            decrypted: Family::default(),
            tokens: Family::default(),
            tls: Seconds::default(),
            load: Seconds::default(),
        }
    }

    /// Starts the clock of a request that has just arrived.
    pub fn track(&self) -> RequestTracker {
        RequestTracker {
            metrics: self.clone(),
            arrival: Instant::now(),
            deadline: None,
            model: String::new(),
            outcome: Outcome::Abandoned,
            call: None,
        }
    }

    pub fn timed(&self, stream: Stream) -> Stream {
        Box::new(Timed(stream, self.tls.clone()))
    }
}

impl TokenCounts {
    pub fn start(prompt: usize, &Progress { cached_tokens: cached, ran, .. }: &Progress) -> Self {
        Self {
            prompt: prompt - cached,
            cached,
            generated: 0,
            batches: 0,
            ran: Duration::ZERO,
            first_event: Instant::now(),
            prefill: ran,
        }
    }

    pub fn add(&mut self, progress: &Progress) {
        self.generated += 1;
        self.batches += progress.batch;
        self.ran += progress.ran;
    }
}

impl RequestTracker {
    /// Takes Triton's parameter `timeout`: microseconds from the request's arrival, or 0 for none.
    pub fn set_timeout(&mut self, micros: Option<u64>) {
        let limit = micros.filter(|micros| *micros > 0).map(Duration::from_micros);
        self.deadline = limit.and_then(|limit| self.arrival.checked_add(limit));
    }

    /// Awaits `work`, or refuses the request if its deadline passes first.
    pub async fn before_deadline<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        match self.deadline {
            Some(deadline) if deadline <= Instant::now() => Err(Refusal::late()),
            Some(deadline) => {
                tokio::time::timeout_at(deadline.into(), work).await.map_err(|_| Refusal::late())
            }
            None => Ok(work.await),
        }
    }

    /// Records a request that has run, even if its values were refused, since the host must not
    /// learn that. Returns the value of the `Server-Timing` header.
    pub fn answered(&mut self, Reply { loaded, result, .. }: &Reply) -> HeaderValue {
        let [all, waited, ran] =
            [self.arrival.elapsed(), result.waited(), result.ran()].map(|time| time.as_secs_f64());
        let (metrics, labels) = (&self.metrics, &self.labels());
        metrics.latency.get_or_create(labels).observe(all);
        metrics.waiting.get_or_create(labels).observe(waited);
        metrics.batch.get_or_create(labels).observe(result.batch() as f64);
        metrics.running.get_or_create(labels).inc_by(ran / result.batch() as f64);
        metrics.decrypted.get_or_create(labels).inc_by(loaded.model.take_decrypted());
        metrics.load.inc_by(waited + ran);
        self.outcome = Outcome::Answered;
        let [read, waited, ran] = [all - waited - ran, waited, ran].map(|seconds| 1000.0 * seconds);
        format!("read;dur={read:.3}, queue;dur={waited:.3}, run;dur={ran:.3}")
            .try_into()
            .expect("it is ASCII")
    }

    /// Records a conversation that has begun its answer, whether or not the client took all of it.
    pub fn generated(&mut self, loaded: &LoadedModel, counts: TokenCounts, is_sent: bool) {
        let TokenCounts { prompt, cached, generated, batches, ran, first_event, prefill } = counts;
        let (metrics, labels, all) = (&self.metrics, &self.labels(), self.arrival.elapsed());
        for (kind, count) in [("prompt", prompt), ("cached", cached), ("generated", generated)] {
            let labels = [&labels[..], &[("kind", kind.into())]].concat();
            metrics.tokens.get_or_create(&labels).inc_by(count as u64);
        }
        metrics.running.get_or_create(labels).inc_by(ran.as_secs_f64());
        metrics.decrypted.get_or_create(labels).inc_by(loaded.model.take_decrypted());
        if is_sent && self.outcome == Outcome::Abandoned {
            let waited = (first_event - self.arrival).saturating_sub(prefill);
            metrics.latency.get_or_create(labels).observe(all.as_secs_f64());
            metrics.waiting.get_or_create(labels).observe(waited.as_secs_f64());
            metrics.batch.get_or_create(labels).observe(batches as f64 / generated as f64);
            metrics.load.inc_by((waited + ran).as_secs_f64());
            self.outcome = Outcome::Answered;
        }
    }

    pub fn refused(&mut self, refusal: &Refusal) {
        self.outcome = match refusal.status.as_u16() {
            401 => Outcome::Unauthorized,
            429 => Outcome::Overloaded,
            504 => Outcome::Late,
            ..500 => Outcome::Invalid,
            _ => Outcome::Failed,
        };
    }

    fn labels(&self) -> Labels {
        vec![("model", self.model.clone())]
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        // Otherwise an overload in which every client gives up would look like no load.
        if matches!(self.outcome, Outcome::Late | Outcome::Abandoned) && !self.model.is_empty() {
            self.metrics.load.inc_by(self.arrival.elapsed().as_secs_f64());
        }
        let labels = [self.labels(), vec![("outcome", self.outcome.name().into())]].concat();
        self.metrics.requests.get_or_create(&labels).inc();
        if let Some(call) = self.call.take() {
            call.end(self.outcome);
        }
    }
}

pub(crate) async fn serve(listener: Option<Listener>, shared: Arc<ServerState>) -> Infallible {
    let Some(listener) = listener else { return std::future::pending().await };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/load", get(load))
        .route("/drain", post(drain))
        .merge(rest::health())
        .with_state(shared);
    cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
        cloister_net::answer(socket, router.clone())
    })
    .await
}

/// The readiness and the load, which the autoscaling controller polls.
async fn load(State(shared): State<Arc<ServerState>>) -> Json<serde_json::Value> {
    Json(json!({"ready": shared.is_ready(), "load_seconds": shared.metrics.load.get()}))
}

/// Asks the clients to reconnect. No request is refused, so whoever calls this can cost them no
/// more than a handshake.
async fn drain(state: State<Arc<ServerState>>) -> Json<serde_json::Value> {
    state.connections.rebalancing.notify_waiters();
    load(state).await
}

async fn metrics(State(shared): State<Arc<ServerState>>) -> impl IntoResponse {
    let (active, mut registry) = (shared.active(), Registry::with_prefix("cloister"));
    let Metrics { requests, latency, waiting, batch, running, decrypted, tokens, tls, load } =
        shared.metrics.clone();
    registry.register("requests", "Inference requests that have ended", requests);
    registry.register("request_seconds", "From a request's arrival to its answer", latency);
    registry.register("queue_seconds", "From a request's last byte to its run", waiting);
    registry.register("batch_size", "The requests in the batch that a request ran in", batch);
    registry.register("run_seconds", "Time in runs", running);
    registry.register("decrypted_bytes", "Weights that were decrypted", decrypted);
    registry.register("tokens", "Tokens of language models, with their padding", tokens);
    registry.register("tls_seconds", "Time in TLS and its sockets, but for handshakes", tls);
    registry.register("load_seconds", "Time that requests have waited and run", load);

    let (usage, limits) = (shared.scheduler.usage(), shared.scheduler.limits());
    let gauges = [
        (
            "certificate_expiry_timestamp_seconds",
            "When the server's certificate ends",
            active.expiry.0 as usize,
        ),
        (
            "deployment_version",
            "The deployment that the server was last given",
            active.deployment.version as usize,
        ),
        ("ready", "Whether the server can answer", shared.is_ready().into()),
        (
            "connections",
            "Open connections and streams of requests",
            shared.draining.receiver_count(),
        ),
        ("waiting_requests", "Requests that have a place and do not run", usage.waiting),
        ("running_requests", "Requests that run", usage.running),
        ("queue_limit", "The most requests that wait", limits.queue),
        ("budget_bytes", "The memory budget", limits.budget.0),
        ("tensor_bytes", "Inputs and outputs of requests that do not run", usage.tensors.0),
        ("pool_bytes", "Working memory, in use or kept for the next run", usage.working.0),
        ("resident_bytes", "Weights that stay decrypted", usage.resident.0),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value as u64));
    }
    if let Some(faults) = page_faults() {
        registry.register(
            "page_faults",
            "The process's page faults, minor and major",
            ConstCounter::new(faults),
        );
    }
    if let Some(memory) = &limits.memory {
        registry.register(
            "emulated_epc_faults",
            "Pages that the emulated EPC brought back in",
            ConstCounter::new(memory.faults()),
        );
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to memory succeeds");
    ([(CONTENT_TYPE, OPEN_METRICS)], text)
}

fn page_faults() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    [7, 9].iter().map(|&field| fields.get(field)?.parse::<u64>().ok()).sum()
}

impl Timed {
    fn time<T>(&mut self, call: impl FnOnce(Pin<&mut Stream>) -> T) -> T {
        let (start, result) = (Instant::now(), call(Pin::new(&mut self.0)));
        self.1.inc_by(start.elapsed().as_secs_f64());
        result
    }
}

impl AsyncRead for Timed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.time(|stream| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Timed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.time(|stream| stream.poll_write(context, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.time(|stream| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.time(|stream| stream.poll_shutdown(context))
    }
}
