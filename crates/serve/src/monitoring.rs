//! Metrics and health, on a plain port. They show only what the host knows anyway.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use cloister_keys::https;
use cloister_platform::Listener;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::{Shared, routes};

const MAX_CONNECTIONS: usize = 8;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) async fn serve(listener: Option<Listener>, shared: Arc<Shared>) -> Infallible {
    let Some(listener) = listener else { return std::future::pending().await };
    let router =
        Router::new().route("/metrics", get(metrics)).merge(routes::health()).with_state(shared);
    https::accept(listener, MAX_CONNECTIONS, |socket| https::answer(socket, router.clone())).await
}

async fn metrics(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let (terms, mut registry) = (shared.terms(), Registry::with_prefix("cloister"));
    let gauges = [
        (
            "certificate_expiry_timestamp_seconds",
            "When the server's certificate ends",
            terms.expiry.0,
        ),
        (
            "deployment_version",
            "The deployment that the server was last given",
            terms.deployment.version,
        ),
        ("ready", "Whether the server can answer", terms.is_ready().into()),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to memory succeeds");
    ([(CONTENT_TYPE, OPEN_METRICS)], text)
}
