//! The arithmetic is right, and does not depend on the host's choices.

use cloister_graph::Bytes;
use cloister_kernels::Isa;
use cloister_train::{Error, HostOptions, Learner, Progress, Settings};
use serde_json::json;

use crate::fixture::{AMPLE, Fixture, Weights, settings};

/// Trains `model` in memory, and returns each step's progress and the final weights.
fn learn(fixture: &Fixture, model: &Weights, settings: Settings) -> (Vec<Progress>, Weights) {
    let job = fixture.job(model, settings).unwrap();
    let mut learner = Learner::in_memory(job, AMPLE, Isa::best()).unwrap();
    let steps = std::iter::from_fn(|| learner.step(None).unwrap()).collect();
    let sealed = learner.export(Vec::new(), "trained".as_ref(), &fixture.key).unwrap();
    (steps, Weights::open(sealed, &fixture.key))
}

#[test]
fn the_loss_falls_with_each_optimizer() {
    let fixture = Fixture::new();
    for (optimizer, lr) in [("sgd", 0.05), ("adamw", 0.01)] {
        let settings = settings(json!({"steps": 30, "optimizer": optimizer, "lr": lr}));
        let (steps, _) = learn(&fixture, &fixture.model, settings);
        let (first, last) = (steps[0].score, steps[29].validation.unwrap());
        assert!(last.loss < first.loss / 4.0, "{optimizer}: from {first:?} to {last:?}");
        assert_eq!(last.accuracy, Some(1.0), "{optimizer}");
    }
}

#[test]
fn gradients_agree_with_finite_differences() {
    const DELTA: f32 = 0.02;
    let fixture = Fixture::new();
    // One step of plain SGD at a rate of 1 subtracts exactly the gradient.
    let step = |model: &Weights| {
        learn(&fixture, model, settings(json!({"steps": 1, "lr": 1.0, "momentum": 0.0})))
    };
    let (trained, mut checked) = (step(&fixture.model).1, 0);
    for (tensor, (name, before)) in fixture.model.tensors.iter().enumerate() {
        // Running statistics change without a gradient.
        if fixture.model.running_statistics.contains(name) {
            continue;
        }
        let gradient = |at: usize| before[at] - trained.tensors[tensor].1[at];
        let largest =
            (0..before.len()).max_by(|&a, &b| gradient(a).abs().total_cmp(&gradient(b).abs()));
        assert!(gradient(largest.unwrap()).abs() > 1e-3, "{name} has no gradient");
        for at in [0, largest.unwrap()] {
            let [below, above] = [-DELTA, DELTA].map(|delta| {
                let mut moved = fixture.model.clone();
                moved.tensors[tensor].1[at] += delta;
                step(&moved).0[0].score.loss
            });
            let (found, expected) = (gradient(at), (above - below) / (2.0 * DELTA));
            let tolerance = 2e-5 + 0.01 * expected.abs();
            assert!((found - expected).abs() < tolerance, "{name}[{at}]: {found}, not {expected}");
        }
        checked += 1;
    }
    assert!(checked >= 9, "only {checked} tensors were checked");
}

#[test]
fn a_frozen_layer_keeps_its_weights() {
    let fixture = Fixture::new();
    let (first, last) = (&fixture.model.tensors[0], fixture.model.tensors.len() - 1);
    let (_, trained) = learn(&fixture, &fixture.model, settings(json!({"freeze": [first.0]})));
    assert!(trained.tensors[0] == *first);
    assert!(trained.tensors[last] != fixture.model.tensors[last]);
}

#[test]
fn the_budget_and_the_threads_change_no_bit() {
    let fixture = Fixture::new();
    // The batch is large enough for threads to share the work.
    let settings = || settings(json!({"steps": 2, "batch": 32}));
    let host = |name: &str, memory, threads| HostOptions {
        memory,
        threads,
        mirror_every: 0,
        ..fixture.host(name)
    };
    let open = |memory| fixture.open(settings(), host("refused", memory, 1));
    let Err(Error::Budget { needed, .. }) = open(Bytes(1)) else { panic!("one byte was enough") };
    assert!(matches!(open(Bytes(needed.0 - 1)), Err(Error::Budget { .. })));
    assert!(!fixture.path("refused").exists());
    // The smallest budget must spill, or this test would compare a plan with itself.
    let job = fixture.job(&fixture.model, settings()).unwrap();
    assert!(matches!(Learner::in_memory(job, needed, Isa::best()), Err(Error::Budget { .. })));

    let hash = |host| fixture.train(settings(), host).report.weights_sha256.unwrap();
    let expected = hash(host("ample", AMPLE, 1));
    for (memory, threads) in [(needed, 1), (needed, 3), (Bytes(needed.0 * 3 / 2), 2), (AMPLE, 4)] {
        assert_eq!(hash(host("other", memory, threads)), expected, "{memory}, {threads} threads");
    }
}

/// If this fails, existing checkpoints no longer resume to the same result: raise `ARITHMETIC`.
#[test]
fn the_arithmetic_is_that_of_its_version() {
    let fixture = Fixture::new();
    let hashes = ["sgd", "adamw"].map(|optimizer| {
        let settings =
            settings(json!({"optimizer": optimizer, "weight_decay": 0.01, "schedule": "cosine"}));
        let host = HostOptions { mirror_every: 0, ..fixture.host(optimizer) };
        hex::encode(&fixture.train(settings, host).report.weights_sha256.unwrap()[..8])
    });
    assert_eq!(hashes, ["ab2978477ccc6d46", "39fe9d0e47b6bfd2"]);
}
