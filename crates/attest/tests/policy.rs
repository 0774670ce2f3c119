//! `covers` is what lets one replica's evidence speak for all, so it must be an order.

use cloister_attest::Policy;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

/// Each number loosens one part of the policy: 0 not at all.
fn policy(slack: &[usize]) -> Policy {
    let code = [("sgx", 64), ("snp", 96), ("nitro", 96)].map(|(name, len)| {
        let suffix = if name == "snp" { format!("+{:064}", 0) } else { String::new() };
        format!("{name}:{}{suffix}", "1".repeat(len))
    });
    let level = json!({"bootloader": 9 - slack[6], "tee": 0, "snp": 9 - slack[7], "microcode": 0});
    serde_json::from_value(json!({
        "measurements": code[..2 + slack[0]],
        "debug": slack[1] > 0,
        "oldest_collateral": Some("2026-06-01").filter(|_| slack[2] == 0),
        "intel": {
            "statuses": (["OutOfDate"][..slack[3]]),
            "advisories": (["INTEL-SA-00615"][..slack[4]]),
            "min_evaluation": 9 - slack[5],
        },
        "snp": {"min_tcb": {"genoa": level}, "allow_missing_crl": slack[8] > 0},
    }))
    .unwrap()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_policy_is_within_another_only_if_no_part_is_looser(
        outer in prop::collection::vec(0..2_usize, 9),
        flipped in prop::collection::vec(0..9_usize, 0..3),
    ) {
        let mut inner = outer.clone();
        flipped.iter().for_each(|&part| inner[part] ^= 1);
        let is_within = inner.iter().zip(&outer).all(|(inner, outer)| inner <= outer);
        prop_assert_eq!(policy(&inner).is_within(&policy(&outer)), is_within);
    }
}
