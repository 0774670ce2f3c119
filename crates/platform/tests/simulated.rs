#![cfg(feature = "simulated")]

use cloister_attest::{Binding, Evidence, Policy, Refusal, Role};

const BINDING: Binding = Binding { role: Role::KeyService, key: b"key", nonce: &[1; 32] };

fn prove(platform: &str) -> (Evidence, Policy) {
    let enclave = cloister_platform::open(platform).unwrap();
    let policy = Policy { simulated: true, measurements: vec![enclave.measurement()] };
    (enclave.evidence(&BINDING).unwrap(), policy)
}

#[test]
fn evidence_holds_only_for_its_role_key_and_nonce() {
    let (evidence, policy) = prove("simulated");
    assert_eq!(policy.verify(&evidence, &BINDING).unwrap().key(), b"key");
    for other in [
        Binding { role: Role::ModelServer, ..BINDING },
        Binding { key: b"other", ..BINDING },
        Binding { nonce: &[2; 32], ..BINDING },
    ] {
        assert_eq!(policy.verify(&evidence, &other).unwrap_err(), Refusal::Binding);
    }
}

#[test]
fn listing_a_simulated_measurement_is_not_opting_in() {
    let (evidence, policy) = prove("simulated");
    let policy = Policy { simulated: false, ..policy };
    assert_eq!(policy.verify(&evidence, &BINDING).unwrap_err(), Refusal::Simulated);
}

#[test]
fn other_code_is_refused() {
    let ((_, policy), (other, _)) = (prove("simulated"), prove(&format!("simulated:{:064}", 7)));
    assert!(matches!(policy.verify(&other, &BINDING), Err(Refusal::Unlisted { .. })));
}

#[test]
fn every_changed_byte_and_every_prefix_is_refused() {
    let (evidence, policy) = prove("simulated");
    for position in 0..evidence.report.len() {
        let (mut changed, mut short) = (evidence.clone(), evidence.clone());
        changed.report[position] ^= 1;
        short.report.truncate(position);
        assert_eq!(policy.verify(&changed, &BINDING).unwrap_err(), Refusal::Signature);
        assert_eq!(policy.verify(&short, &BINDING).unwrap_err(), Refusal::Signature);
    }
}
