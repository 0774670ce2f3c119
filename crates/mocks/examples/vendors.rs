//! For `make test-clouds`: mock vendors that certify a software TPM, their collateral service, and a
//! simulated key service that trusts their roots. It takes the store's folder, and prints its URLs.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::routing::post;
use cloister_fleet::collateral::Fetcher;
use cloister_keys::{KeyService, Replica, storage};
use cloister_mocks::{Guest, Vendors, loopback};
use cloister_platform::simulated::Simulated;
use cloister_protocol::{Error, Prover};
use serde_json::json;

type Shared = State<Arc<Vendors>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let (vendors, store) = (Vendors::start().await, std::env::args().nth(1).expect("a folder"));
    let prover = Prover::new(Arc::new(Simulated::new(None)), vendors.context(), None)?;
    let storage = storage::folder(store.as_ref())?;
    let service = KeyService::open(Replica {
        prover,
        storage,
        peers: Vec::new(),
        policy: None,
        owners: Vec::new(),
    });
    let (service, fetcher) = (service.await?, Fetcher::new(vendors.sources())?);
    let gcp = async |State(vendors): Shared, point: Bytes| vendors.gcp_certificate(&point);
    let azure = async |State(vendors): Shared, modulus: Bytes| {
        vendors.azure_report(Guest::default(), &modulus)
    };
    let router = Router::new().route("/gcp", post(gcp)).route("/azure", post(azure));
    let router = router.with_state(vendors);

    let [keys, collateral, factory] = [loopback().await, loopback().await, loopback().await];
    let addresses = [&keys.address, &collateral.address, &factory.address];
    println!(
        "{}",
        json!({"keys": addresses[0], "collateral": addresses[1], "factory": addresses[2]})
    );
    tokio::spawn(service.serve(keys));
    tokio::spawn(fetcher.serve(collateral));
    match cloister_net::accept(factory, 4, |socket| cloister_net::answer(socket, router.clone()))
        .await {}
}
