//! The node monitor: the EPC's size, its paging and who is in it, once a second.

mod sources;

use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use cloister_net::{HttpClient, Listener, http_url};
use cloister_protocol::Error;
use hyper::Method;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};

use crate::exposition::{self, Labels, label};
use crate::lock;

pub use sources::Sources;

/// The time between samples.
pub const PERIOD: Duration = Duration::from_secs(1);
pub(crate) const SAMPLE: &str = "/sample";

/// One reading of a node's EPC. An unknown value is `None`, never zero.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// The driver that was read: `mainline`, `fortanix` or `emulated`.
    pub source: Option<String>,
    /// The EPC's size.
    pub epc_bytes: Option<u64>,
    /// A running count of the pages that were brought back into the EPC.
    pub paged_in: Option<u64>,
    /// Pages brought back in each second, since the previous sample.
    pub paging_rate: Option<f64>,
    /// The enclaves on the node.
    pub enclaves: Option<Vec<Enclave>>,
    /// Why the unknown values are unknown.
    pub missing: Vec<String>,
}

/// A process that has an enclave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enclave {
    /// Its process ID.
    pub pid: u32,
    /// Its command name, or its role in the emulated EPC.
    pub name: String,
    /// Its pod's UID. In the emulated EPC it is the host name, which in a pod is the pod's name.
    pub pod: Option<String>,
    /// How many of its pages are in the EPC.
    pub resident_pages: Option<u64>,
}

type Latest = Arc<Mutex<(Instant, Sample)>>;

impl Sample {
    /// Fetches the latest sample from the monitor at `url`.
    pub async fn fetch(http: &HttpClient, url: &str) -> Result<Self, Error> {
        exposition::ask(http, Method::GET, &http_url(url, SAMPLE)?).await
    }

    /// Computes the paging rate since `before`. A count that has fallen was reset, and gives no
    /// rate.
    fn with_rate_since(self, before: &Self, time: Duration) -> Self {
        let counts = self.paged_in.zip(before.paged_in).filter(|_| self.source == before.source);
        let pages = counts.and_then(|(now, then)| now.checked_sub(then));
        Self { paging_rate: pages.map(|pages| pages as f64 / time.as_secs_f64()), ..self }
    }
}

/// Serves until the future is dropped.
pub async fn serve(mut sources: Sources, listener: Listener) -> Infallible {
    let latest = Latest::new(Mutex::new((Instant::now(), Sample::default())));
    let mut take = {
        let latest = latest.clone();
        move || {
            let (sample, now) = (sources.read(), Instant::now());
            let (then, before) = &mut *lock(&latest);
            let is_new = |gap: &&String| !before.missing.contains(gap);
            sample.missing.iter().filter(is_new).for_each(|gap| tracing::warn!("{gap}"));
            (*then, *before) = (now, sample.with_rate_since(before, now - *then));
        }
    };
    take();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(PERIOD);
            take();
        }
    });
    let router = Router::new()
        .route(SAMPLE, get(async |State(latest)| fresh(&latest).map(Json)))
        .route("/metrics", get(async |State(latest)| fresh(&latest).map(metrics)));
    exposition::serve(listener, router.with_state(latest)).await
}

fn fresh(latest: &Latest) -> Result<Sample, (StatusCode, &'static str)> {
    let (taken, sample) = &*lock(latest);
    let stuck = (StatusCode::SERVICE_UNAVAILABLE, "reading the sources has stalled");
    (taken.elapsed() < 5 * PERIOD).then(|| sample.clone()).ok_or(stuck)
}

fn metrics(sample: Sample) -> Response {
    let (mut registry, known) =
        (Registry::with_prefix("cloister_node"), Family::<Labels, Gauge>::default());
    let enclaves = sample.enclaves.as_deref();
    let has_pages = enclaves.is_some_and(|all| all.iter().all(|one| one.resident_pages.is_some()));
    let source = sample.source.unwrap_or("none".into());
    for (what, is_known) in [
        ("size", sample.epc_bytes.is_some()),
        ("paging", sample.paged_in.is_some()),
        ("enclaves", enclaves.is_some()),
        ("resident_pages", has_pages && source != "mainline"),
    ] {
        let labels = vec![("what", what.into()), ("source", source.clone())];
        known.get_or_create(&labels).set(is_known.into());
    }
    registry.register("known", "Whether this node's driver tells of it", known);
    if let Some(bytes) = sample.epc_bytes {
        registry.register("epc_bytes", "The EPC's size", ConstGauge::new(bytes));
    }
    if let Some(pages) = sample.paged_in {
        registry.register("paged_in", "Pages brought back into the EPC", ConstCounter::new(pages));
    }
    if let Some(rate) = sample.paging_rate {
        registry.register("paging_rate", "Those of the last second", ConstGauge::new(rate));
    }
    if let Some(enclaves) = enclaves {
        registry.register(
            "enclaves",
            "Enclaves on the node",
            ConstGauge::new(enclaves.len() as u64),
        );
        let resident = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for Enclave { pid, name, pod, resident_pages } in enclaves {
            let pod = label(pod.as_deref().unwrap_or_default());
            let labels =
                vec![("pid", pid.to_string()), ("name", label(name)), ("enclave_pod", pod)];
            resident_pages.inspect(|pages| _ = resident.get_or_create(&labels).inc_by(*pages));
        }
        registry.register("enclave_resident_pages", "A process's pages in the EPC", resident);
    }
    exposition::text(&registry)
}
