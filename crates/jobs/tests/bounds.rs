//! Both ways of bounds checking. Only SGX uses explicit checks, so the end-to-end tests never reach
//! them.

use cloister_engine::Isa;
use cloister_jobs::{BoundsChecks, Job, LocalJob};
use cloister_protocol::job::{Outcome, Policy};

/// A module that grows its memory to two pages, and loads four bytes from `address`, given in
/// LEB128.
fn module(address: [u8; 3]) -> Vec<u8> {
    let declarations = b"\0asm\x01\0\0\0\x01\x04\x01\x60\0\0\x03\x02\x01\0\x05\x03\x01\0\x01";
    let exports = b"\x07\x13\x02\x06memory\x02\0\x06_start\0\0";
    let (grow, load) = (b"\x0a\x11\x01\x0f\0\x41\x01\x40\0\x1a\x41", b"\x28\x02\0\x1a\x0b");
    [&declarations[..], exports, grow, &address, load].concat()
}

fn outcome(wasm: &[u8], bounds: BoundsChecks) -> Outcome {
    let (key, code) = ("11".repeat(32), "22".repeat(32));
    let digest = cloister_net::Fingerprint::of(wasm);
    let policy = format!(
        r#"version = 1
        name = "bounds"
        enclave = {{ simulated = true, measurements = ["simulated:{code}"] }}
        parties.me = {{ key = "{key}", write = ["/programs/it.wasm"], read = ["/run/"], run = ["it"] }}
        programs.it.sha256 = "{digest}""#
    );
    let job = LocalJob(Job::new(Policy::parse(&policy).unwrap(), bounds, Isa::best()).unwrap());
    let mut upload = job.put("/programs/it.wasm".parse().unwrap()).unwrap().unwrap();
    upload.write(wasm).unwrap();
    upload.finish().unwrap();
    job.run("it").unwrap()[0].1.outcome
}

#[test]
fn the_last_byte_can_be_read_and_the_next_cannot() {
    for bounds in [BoundsChecks::Checked, BoundsChecks::Guarded] {
        assert_eq!(outcome(&module([0xfc, 0xff, 0x07]), bounds), Outcome::Exited);
        assert_eq!(outcome(&module([0xfd, 0xff, 0x07]), bounds), Outcome::Trapped);
        assert_eq!(outcome(&module([0xff, 0xff, 0x7f]), bounds), Outcome::Trapped);
    }
}
