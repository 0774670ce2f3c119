use std::fs;

use cloister_attest::{Floor, ImageRole};

use super::{Site, assert_refused, key_service, sgx};
use crate::ErrorKind::Input;
use crate::Trust;

#[test]
fn a_saved_file_loads_as_it_was() {
    let mut site = Site::new();
    let service = site.deployment(1).service;
    let trust = &mut site.trust;
    trust.key_service = Some(key_service('a'));
    trust.policy.measurements.push(format!("serve={}", sgx('1')).parse().unwrap());
    (trust.policy.debug, trust.policy.intel.min_evaluation) = (true, 19);
    trust.policy.oldest_collateral = Some("2026-06-01".parse().unwrap());
    trust.services.push(service.clone());
    trust.versions.insert(service, 3);
    trust.save("A heading.").unwrap();
    assert!(Trust::load(&trust.path).unwrap() == *trust);
}

#[test]
fn simulation_and_debugging_need_an_opt_in() {
    let site = Site::new();
    let simulated = &site.trust.policy.measurements[0];
    let policy = site.load(&format!("measurements = [\"{simulated}\"]")).unwrap().policy;
    assert!(!policy.admits(simulated) && !policy.debug);
}

#[test]
fn real_code_is_trusted_only_in_its_role() {
    let (site, [keys, serve, bare]) = (Site::new(), ['1', '2', '3'].map(sgx));
    let trust = site.load(&format!(r#"measurements = ["keys={keys}", "serve={serve}", "{bare}"]"#));
    let trust = trust.unwrap();
    assert_eq!(trust.policy_for(ImageRole::Keys).measurements, [keys.parse().unwrap()]);
    assert_eq!(trust.policy_for(ImageRole::Serve).measurements, [serve.parse().unwrap()]);
    assert!(trust.policy_for(ImageRole::Job).measurements.is_empty());
    assert!(trust.missing_roles().unwrap().contains(&bare));
}

#[test]
fn mistakes_are_refused_with_their_line() {
    let site = Site::new();
    assert_refused(site.load("measurements = []\nsimulatd = true"), Input, "line 4");
    assert_refused(site.load("measurements = [\"sgx:12\"]"), Input, "line 3");
    assert_refused(site.load(""), Input, "measurements");
    let misplaced = site.load("measurements = []\n[versions]\ndebug = true");
    assert_refused(misplaced, Input, "`debug` is under [versions]");

    fs::write(&site.trust.path, "version = 2\nunheard_of = 1").unwrap();
    assert_refused(Trust::load(&site.trust.path), Input, "cannot read version 2");
    assert_refused(Trust::load(&site.folder.path().join("absent")), Input, "cloister init");
}

#[test]
fn a_key_that_is_named_by_mistake_is_not_quoted() {
    let site = Site::new();
    fs::write(&site.trust.path, format!("cloister-key-v1:{}", "5ec2e7".repeat(10))).unwrap();
    let message = assert_refused(Trust::load(&site.trust.path), Input, "not a valid trust file");
    assert!(!message.contains("5ec2e7"), "{message}");
}

#[test]
fn a_minimum_version_under_a_misspelt_name_is_refused() {
    let site = Site::new();
    let [meant, written] = ["demo", "dmeo"].map(|name| site.owner.service(name).unwrap());
    let rest =
        format!("measurements = []\nservices = [\"{meant}\"]\n[versions]\n\"{written}\" = 2");
    assert_refused(site.load(&rest), Input, "[versions] has dmeo@");
}

#[test]
fn pinning_keeps_comments_and_never_lowers_a_version_or_a_floor() {
    let site = Site::new();
    let trust = site.load("# My own remark.\nmeasurements = []").unwrap();
    let floor = |day: &str, evaluation| Floor { day: Some(day.parse().unwrap()), evaluation };
    trust.pin(&site.deployment(5), (key_service('a'), floor("2026-06-01", 19))).unwrap();
    trust.pin(&site.deployment(4), (key_service('a'), floor("2026-05-01", 18))).unwrap();

    let (pinned, service) = (Trust::load(&trust.path).unwrap(), site.deployment(1).service);
    assert_eq!(pinned.versions[&service], 5);
    assert_eq!(pinned.services, [service]);
    assert_eq!(pinned.key_service, Some(key_service('a')));
    assert_eq!(pinned.policy.oldest_collateral, floor("2026-06-01", 0).day);
    assert_eq!(pinned.policy.intel.min_evaluation, 19);
    assert!(fs::read_to_string(&trust.path).unwrap().contains("# My own remark."));
}

#[test]
fn a_key_service_is_not_pinned_once_the_file_names_another_url() {
    let site = Site::new();
    let stale = Trust { keys: "https://old.invalid:1".parse().unwrap(), ..site.trust.clone() };
    stale.pin(&site.deployment(1), (key_service('a'), Floor::default())).unwrap();
    assert_eq!(Trust::load(&site.trust.path).unwrap().key_service, None);
}
