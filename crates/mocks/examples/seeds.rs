//! Writes the seeds of the fuzz target `evidence` into the folder that it is given.

use cloister_attest::Platform;
use cloister_mocks::{CLOUDS, Guest, HARDWARE, Vendors};
use cloister_protocol::messages::encode;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (vendors, folder) = (Vendors::start().await, std::env::args().nth(1).expect("a folder"));
    let context = vendors.context();
    let pins = Vec::from_iter(context.roots.0.iter().map(|root| &root.fingerprint));
    let usual = HARDWARE.into_iter().chain(CLOUDS).map(|platform| (platform, false));
    for (platform, is_on_tdx) in usual.chain([(Platform::Azure, true)]) {
        let prover = vendors.prover(platform, Guest { is_on_tdx, ..Guest::default() }).await;
        let mut evidence = prover.evidence([0; 64]).await.expect("the mocks work");
        if is_on_tdx {
            evidence =
                evidence.with(vendors.azure_certificates("0.ConfidentialVM.Azure.windows.net"));
        }
        // No root vouches for a CCA machine.
        let end = if platform == Platform::Cca { ".refused" } else { "" };
        let path = format!("{folder}/{platform}{}.cbor{end}", if is_on_tdx { "-tdx" } else { "" });
        std::fs::write(path, encode(&(&pins, context.verifier().now, evidence))).expect("a file");
    }
}
