use std::fs;
use std::time::SystemTime;

use cloister_attest::{Policy, Time};
use cloister_protocol::{Deployment, Owner, ServiceDescription};
use cloister_vault::Key;

use super::{Site, assert_refused, key_service};
use crate::lookup::rollback;
use crate::seen::SeenKeyService;
use crate::verdict::remembered;
use crate::{Error, ErrorKind, SeenDeployment, Trust};

/// A record of `version`, made just now.
fn record(site: &Site, version: u64) -> SeenDeployment {
    let (deployment, policy) = (site.deployment(version), site.trust.policy.clone());
    let signed = deployment.sign(&site.owner).unwrap();
    SeenDeployment {
        service: ServiceDescription { deployment, signed, authority: vec![1], earlier: Vec::new() },
        key_service: SeenKeyService {
            identity: key_service('a'),
            measurement: policy.measurements[0].clone(),
            policy,
            attested: SystemTime::now().into(),
        },
    }
}

#[test]
fn the_record_moves_only_forwards() {
    let site = Site::new();
    let service = site.deployment(1).service;
    assert!(site.trust.seen(&service).unwrap().is_none());
    for (remembered, expected) in [(2, 2), (1, 2), (3, 3)] {
        site.trust.remember(&record(&site, remembered)).unwrap();
        let seen = site.trust.seen(&service).unwrap().unwrap();
        assert_eq!(seen.service.deployment, site.deployment(expected));
    }
    let trust = Trust { services: vec![service], ..site.trust.clone() };
    assert_eq!(trust.last_key_service(), Some(key_service('a')));
}

#[test]
fn a_forged_or_damaged_record_is_an_error_and_not_a_fresh_start() {
    let site = Site::new();
    let (mut forged, service) = (record(&site, 1), site.deployment(1).service);
    forged.service.signed = site.deployment(1).sign(&Owner::new(Key::generate())).unwrap();
    site.trust.remember(&forged).unwrap();
    assert_refused(site.trust.seen(&service), ErrorKind::Input, "is damaged");

    let path = site.folder.path().join(format!("trust.seen/{service}.json"));
    fs::write(&path, "{").unwrap();
    assert_refused(site.trust.seen(&service), ErrorKind::Input, "is damaged");
    assert_refused(site.trust.remember(&record(&site, 2)), ErrorKind::Input, "is damaged");
}

#[test]
fn an_older_or_forked_deployment_is_a_rollback() {
    let site = Site::new();
    let seen = site.deployment(3);
    let is_rollback = |found: &Deployment, min| rollback(found, min, [&seen].into_iter()).is_some();
    assert!(!is_rollback(&seen, 3) && !is_rollback(&site.deployment(4), 3));
    assert!(is_rollback(&site.deployment(2), 0));
    assert!(is_rollback(&site.deployment(4), 5));
    assert!(is_rollback(&Deployment { names: vec!["fork".into()], ..seen.clone() }, 3));
}

#[test]
fn a_record_replaces_an_unreachable_key_service_only_while_it_is_fresh_and_trusted() {
    let site = Site::new();
    let is_used = |trust: &Trust, record, kind| {
        remembered(trust, Some(record), Error::new(kind, "the cause")).is_ok()
    };
    assert!(is_used(&site.trust, record(&site, 2), ErrorKind::Network));
    assert!(!is_used(&site.trust, record(&site, 2), ErrorKind::Attestation));

    for days in [-2, 1] {
        let mut dated = record(&site, 2);
        let Time(now) = dated.key_service.attested;
        dated.key_service.attested = Time(now.saturating_add_signed(days * 24 * 60 * 60));
        assert!(!is_used(&site.trust, dated, ErrorKind::Network), "{days} days from now");
    }
    for stricter in [
        Trust { key_service: Some(key_service('b')), ..site.trust.clone() },
        Trust { versions: [(site.deployment(1).service, 3)].into(), ..site.trust.clone() },
        Trust { policy: Policy::default(), ..site.trust.clone() },
    ] {
        assert!(!is_used(&stricter, record(&site, 2), ErrorKind::Network));
    }
}
