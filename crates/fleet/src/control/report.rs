//! What the controller has found at its last step, for Prometheus and for an autoscaler.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use cloister_net::{Acceptor, Listener, TlsIdentity};
use cloister_protocol::Error;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::exposition::{self, Labels, MAX_CONNECTIONS, label};

const GROUP: &str = "custom.metrics.k8s.io/v1beta2";
const METRIC: &str = "cloister_fleet_replicas_needed";

pub(super) type Reports = watch::Receiver<Report>;

#[derive(Default)]
pub(super) struct Report {
    pub replicas: BTreeMap<String, ReplicaStatus>,
    pub target_load: f64,
    pub drains: u64,
    pub step: Duration,
}

pub(super) struct ReplicaStatus {
    pub is_out: bool,
    pub is_healthy: bool,
    pub load: Option<f64>,
    pub paging_rate: Option<f64>,
}

impl Report {
    pub fn is_out(&self, name: &str) -> bool {
        self.replicas.get(name).is_some_and(|replica| replica.is_out)
    }

    /// The number of replicas for the current load, plus the drained ones, which an autoscaler
    /// counts too. Returns `None` if no load is known, and the autoscaler then changes nothing.
    fn needed(&self) -> Option<f64> {
        let (out, serving): (Vec<_>, Vec<_>) = self.replicas.values().partition(|it| it.is_out);
        let load = serving.iter().filter_map(|replica| replica.load).reduce(|a, b| a + b)?;
        // At zero load, the autoscaler must still keep one replica in rotation.
        Some((load / self.target_load).max(0.001) + out.len() as f64)
    }
}

pub(super) async fn serve_metrics(listener: Listener, reports: Reports) -> Infallible {
    exposition::serve(listener, Router::new().route("/metrics", get(metrics)).with_state(reports))
        .await
}

async fn metrics(State(reports): State<Reports>) -> Response {
    type Reading = fn(&ReplicaStatus) -> Option<f64>;
    let (report, mut registry) = (reports.borrow(), Registry::with_prefix("cloister_fleet"));
    let gauges: [(_, _, Reading); 4] = [
        ("in_rotation", "Whether the replica is to get traffic", |it| Some(f64::from(!it.is_out))),
        ("healthy", "Whether it says that it is ready", |it| Some(it.is_healthy.into())),
        ("load", "Its requests that wait or run, on average", |it| it.load),
        ("paging_rate", "Pages a second that its node brings back in", |it| it.paging_rate),
    ];
    for (name, help, read) in gauges {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (replica, status) in &report.replicas {
            let labels = vec![("replica", label(replica))];
            read(status).inspect(|value| _ = family.get_or_create(&labels).set(*value));
        }
        registry.register(name, help, family);
    }
    if let Some(needed) = report.needed() {
        registry.register(
            "replicas_needed",
            "For the load, with those out",
            ConstGauge::new(needed),
        );
    }
    registry.register("drains", "Times that one was taken out", ConstCounter::new(report.drains));
    let step = ConstGauge::new(report.step.as_secs_f64());
    registry.register("step_seconds", "How long the last round of samples took", step);
    exposition::text(&registry)
}

/// Serves Kubernetes's custom metrics API. It asks for no credentials, since the same number is
/// public on the metrics port.
pub(super) async fn serve_api(listener: Listener, reports: Reports) -> Result<Infallible, Error> {
    let identity = TlsIdentity::self_signed("Cloister controller")?;
    let acceptor = Acceptor::new(&identity, false, &[cloister_net::HTTP_1])?;
    let resource = json!({"name": format!("services/{METRIC}"), "singularName": "", "namespaced": true, "kind": "MetricValueList", "verbs": ["get"]});
    let discovery = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": GROUP, "resources": [resource]});
    let router = Router::new()
        .route(&format!("/apis/{GROUP}"), get(Json(discovery)))
        .route(
            &format!("/apis/{GROUP}/namespaces/{{namespace}}/services/{{name}}/{METRIC}"),
            get(value),
        )
        .with_state(reports);
    let serving = cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
        let (acceptor, router) = (acceptor.clone(), router.clone());
        async move {
            if let Some((stream, _)) = acceptor.open(socket).await {
                cloister_net::answer(stream, router).await;
            }
        }
    });
    Ok(serving.await)
}

async fn value(
    State(reports): State<Reports>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<Value>, (StatusCode, &'static str)> {
    let needed = reports.borrow().needed();
    let needed = needed.ok_or((StatusCode::SERVICE_UNAVAILABLE, "no server's load is known"))?;
    let item = json!({
        "describedObject": {"kind": "Service", "apiVersion": "v1", "namespace": namespace, "name": name},
        "metric": {"name": METRIC},
        "timestamp": Time(Timestamp::now()),
        "value": format!("{}m", (1000.0 * needed).ceil()),
    });
    Ok(Json(
        json!({"kind": "MetricValueList", "apiVersion": GROUP, "metadata": {}, "items": [item]}),
    ))
}

#[cfg(test)]
mod tests {
    use super::{ReplicaStatus, Report};

    #[test]
    fn replicas_that_are_out_are_made_up_for_and_unknown_load_is_not_zero() {
        let needed = |replicas: &[(bool, Option<f64>)]| {
            let status = |(number, &(is_out, load)): (usize, _)| {
                (
                    number.to_string(),
                    ReplicaStatus { is_out, is_healthy: true, load, paging_rate: None },
                )
            };
            let replicas = replicas.iter().enumerate().map(status).collect();
            Report { replicas, target_load: 0.5, ..Report::default() }.needed()
        };
        assert_eq!(
            needed(&[(false, Some(1.0)), (false, Some(0.25)), (true, Some(9.0))]),
            Some(3.5)
        );
        assert_eq!(needed(&[(false, Some(0.0)), (true, None)]).map(f64::ceil), Some(2.0));
        assert_eq!(needed(&[(false, None), (true, Some(1.0))]), None);
    }
}
