//! Workers that share a run end with the bits of one that trains alone.

use std::net::TcpListener;
use std::thread;

use cloister_net::Network;
use cloister_train::{AttestedRun, Peers, PinnedFile, Report, TrainOrder};
use cloister_vault::{FolderStore, Kind, Reader, RunId};
use serde_json::json;

use crate::fixture::{Fixture, settings};

/// Trains with one worker in each of the `folders`, and returns their final reports.
fn train_together(fixture: &Fixture, folders: &[&str]) -> Vec<Report> {
    let (key, model, path) = (&fixture.key, fixture.path("start.sealed"), fixture.path("it.run"));
    std::fs::write(&model, fixture.model.sealed_bytes(key)).unwrap();
    let files = [(&model, Kind::Model), (&fixture.data, Kind::Data), (&fixture.data, Kind::Data)];
    let pinned = files.map(|(path, kind)| {
        let (reader, _) = Reader::open(path, key, kind).unwrap();
        PinnedFile::new(reader.digest(), &reader.file_key())
    });
    let keys = (key, RunId([1; 12]), key.clone());
    let order = TrainOrder::new(settings(json!({})), pinned.into(), keys, None);
    order.with_workers(folders.len()).unwrap().save(&path, key).unwrap();
    let (order, _) = Reader::open(&path, key, Kind::Run).unwrap();

    let free = Vec::from_iter(folders.iter().map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
    let addresses = Vec::from_iter(free.into_iter().map(|it| it.local_addr().unwrap().to_string()));
    thread::scope(|scope| {
        for (rank, folder) in folders.iter().enumerate() {
            let key = order.file_key().as_key().clone();
            let run = AttestedRun::new(order.digest().0, key, Network::Direct);
            let peers = Peers::new(addresses.clone(), Some(rank), None, None).unwrap();
            let (store, host) = (FolderStore(vec![fixture.path("")]), fixture.host(folder));
            scope.spawn(move || run.run(&store, (host, peers), None).unwrap());
        }
    });
    let open = |folder| Report::open(&fixture.path(folder).join(AttestedRun::REPORT), key);
    folders.iter().map(|folder| open(folder).unwrap().0).collect()
}

#[test]
fn one_two_and_three_workers_give_the_same_bits() {
    let fixture = Fixture::new();
    let alone = fixture.train(settings(json!({})), fixture.host("alone")).report;
    for folders in [&["a"][..], &["b", "c"], &["d", "e", "f"]] {
        for report in train_together(&fixture, folders) {
            assert_eq!(report.weights_sha256, alone.weights_sha256);
            assert_eq!(
                json!(Vec::from_iter(report.points())),
                json!(Vec::from_iter(alone.points()))
            );
        }
    }
}

#[test]
fn all_go_on_from_the_most_advanced_checkpoint() {
    let fixture = Fixture::new();
    let alone = fixture.train(settings(json!({})), fixture.host("alone")).report;
    fixture.interrupt(settings(json!({})), fixture.host("behind"), 2);
    fixture.interrupt(settings(json!({})), fixture.host("ahead"), 4);
    for report in train_together(&fixture, &["behind", "ahead", "empty"]) {
        assert_eq!(report.weights_sha256, alone.weights_sha256);
        assert_eq!(Vec::from_iter(report.points().map(|point| point.restarts)), [0, 0, 0, 1, 0, 0]);
    }
}
