//! A run resumes from its own checkpoint, and from no other.

use std::fs;

use cloister_train::{Error, HostOptions, Trainer};
use cloister_vault::{Key, Kind, Reader};
use serde_json::json;

use crate::fixture::{Fixture, seal_examples, settings};

/// A fixture whose folder `run` has the checkpoint of step 2.
fn interrupted() -> Fixture {
    let fixture = Fixture::new();
    fixture.interrupt(settings(json!({})), fixture.host("run"), 3);
    fixture
}

fn difference(opened: Result<Trainer, Error>) -> String {
    match opened.err().expect("the checkpoint was accepted") {
        Error::OtherRun { difference, .. } => difference,
        other => panic!("{other}"),
    }
}

#[test]
fn a_resumed_run_gives_the_bits_of_an_unbroken_one() {
    for optimizer in ["sgd", "adamw"] {
        let fixture = Fixture::new();
        let settings = || settings(json!({"optimizer": optimizer, "steps": 8, "warmup": 4}));
        let unbroken =
            fixture.train(settings(), HostOptions { mirror_every: 0, ..fixture.host("whole") });
        fixture.interrupt(settings(), fixture.host("run"), 3);
        fixture.interrupt(settings(), HostOptions { mirror_every: 2, ..fixture.host("run") }, 6);
        let resumed = fixture.train(settings(), HostOptions { threads: 2, ..fixture.host("run") });

        assert_eq!((unbroken.resumed_at, resumed.resumed_at), (0, 4));
        assert_eq!(resumed.report.weights_sha256, unbroken.report.weights_sha256);
        let [whole, parts] = [&unbroken, &resumed]
            .map(|run| Vec::from_iter(run.report.points().map(|it| (it.score, it.validation))));
        assert_eq!(parts, whole);
        assert_eq!(resumed.report.points().map(|point| point.restarts).sum::<u32>(), 2);

        let (output, _) =
            Reader::open(&fixture.path("run.sealed"), &fixture.key, Kind::Model).unwrap();
        let written = cloister_train::Report::hash_weights(&output, |_| Ok(())).unwrap();
        assert_eq!(Some(written), unbroken.report.weights_sha256);
    }
}

#[test]
fn the_checkpoint_of_another_run_is_refused_and_kept() {
    let mut fixture = interrupted();
    let saved = fs::read(fixture.path("run/state")).unwrap();
    let changed = |changes| difference(fixture.open(settings(changes), fixture.host("run")));
    assert_eq!(changed(json!({"lr": 0.5})), "--lr 0.05, not 0.5");
    assert_eq!(changed(json!({"batch": 4})), "--batch 8, not 4");
    assert_eq!(changed(json!({"seed": 2})), "--seed 1, not 2");

    let job = fixture.job(&fixture.model, settings(json!({}))).unwrap();
    let opened = Trainer::open(job, Key::generate(), fixture.host("run"));
    assert_eq!(difference(opened), "other data, or another key");

    let reopen = |fixture: &Fixture| fixture.open(settings(json!({})), fixture.host("run"));
    assert_eq!(reopen(&fixture).unwrap().report().steps, [2, 6]);
    let original = fixture.model.clone();
    fixture.model.tensors[0].1[0] += 1.0;
    assert_eq!(difference(reopen(&fixture)), "another model");
    fixture.model = original;
    seal_examples(&fixture.data, &fixture.key, 1);
    assert_eq!(difference(reopen(&fixture)), "other data");
    assert!(fs::read(fixture.path("run/state")).unwrap() == saved);
}

#[test]
fn a_changed_checkpoint_is_refused() {
    let fixture = interrupted();
    let path = fixture.path("run/state");
    let saved = fs::read(&path).unwrap();
    let refusal = |change: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = saved.clone();
        change(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let opened = fixture.open(settings(json!({})), fixture.host("run"));
        opened.err().expect("the checkpoint was accepted")
    };
    // The file has two headers of 4 KiB, and then two copies. One bit changes in the middle of each.
    let flipped = refusal(&|bytes| {
        let quarter = (bytes.len() - 8192) / 4;
        [1, 3].into_iter().for_each(|part| bytes[8192 + part * quarter] ^= 1);
    });
    assert!(matches!(flipped, Error::Vault(_)), "{flipped}");
    let headerless = refusal(&|bytes| bytes[..8192].fill(0)).to_string();
    assert!(
        headerless.contains("both copies of the checkpoint's header are damaged"),
        "{headerless}"
    );
    let truncated = refusal(&|bytes| bytes.truncate(bytes.len() - 1));
    assert!(matches!(truncated, Error::Damaged { .. }), "{truncated}");
}

#[test]
fn a_longer_run_keeps_its_learning_curve() {
    let fixture = Fixture::new();
    let host = |name| HostOptions { mirror_every: 500, ..fixture.host(name) };
    let train = |steps: u64, name| {
        fixture.train(settings(json!({"steps": steps, "batch": 2, "lr": 0.001})), host(name)).report
    };
    train(700, "run");
    let [longer, whole] = ["run", "whole"].map(|name| train(1300, name));
    assert_eq!(longer.weights_sha256, whole.weights_sha256);
    let [longer, whole] = [longer, whole]
        .map(|report| Vec::from_iter(report.points().map(|point| (point.step, point.score))));
    assert_eq!((longer.len(), longer), (1000, whole));
}
