use cloister_protocol::job::Policy;
use cloister_protocol::job::policy::Sha256;

use super::{Site, assert_refused, sgx};
use crate::ErrorKind::Attestation;
use crate::jobs::JobTrust;
use crate::jobs::pin::InstancePin;

#[test]
fn a_measurement_without_the_job_role_is_refused_with_a_hint() {
    let (site, code) = (Site::new(), sgx('1'));
    let policy = Policy::parse(&format!(
        r#"version = 1
        name = "count"
        enclave = {{ measurements = ["{code}"] }}
        programs.count = {{ sha256 = "{}" }}
        [parties.ann]
        key = "{}"
        write = ["/programs/count.wasm"]
        read = ["/run/count/"]
        run = ["count"]"#,
        Sha256::of(b"program"),
        site.owner.public_key(),
    ))
    .unwrap();
    let check = || JobTrust::load(&site.trust.path)?.check(&policy);

    site.load(&format!("measurements = [\"{code}\"]")).unwrap();
    assert_refused(check(), Attestation, "job= before it");
    site.load(&format!("measurements = [\"serve={code}\"]")).unwrap();
    assert_refused(check(), Attestation, "the trust file does not");
    site.load(&format!("measurements = [\"job={code}\"]")).unwrap();
    check().unwrap();
    std::fs::write(&site.trust.path, format!("measurements = [\"{code}\"]")).unwrap();
    check().unwrap();
}

#[test]
fn a_second_instance_of_a_policy_must_be_named() {
    let site = Site::new();
    let pin = |instance: &str, named| {
        InstancePin::new(&site.trust.identity_path(), Sha256::of(b"policy"), instance.into(), named)
    };
    pin("aa", None).unwrap().note().unwrap();
    pin("aa", None).unwrap();
    assert_refused(pin("bb", None), Attestation, "add --instance bb");
    assert_refused(pin("bb", Some("aa")), Attestation, "this is instance bb, not aa");
    pin("bb", Some("bb")).unwrap().note().unwrap();
    assert_refused(pin("aa", None), Attestation, "another instance");
}
