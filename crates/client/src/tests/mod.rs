//! Tests that need no server. The Python tests cover the client against real ones.

mod errors;
mod inputs;
mod jobs;
mod outputs;
mod seen;
mod trust;

use cloister_attest::Policy;
use cloister_attest::simulated::default_measurement;
use cloister_graph::{DType, Tensor};
use cloister_protocol::{Deployment, KeyServiceId, Owner};
use cloister_vault::Key;
use tempfile::TempDir;

use crate::{Error, ErrorKind, Trust};

/// A saved trust file that accepts the simulated platform, and an owner.
struct Site {
    trust: Trust,
    owner: Owner,
    folder: TempDir,
}

impl Site {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let (path, keys) = (folder.path().join("trust.toml"), "https://keys.invalid:1".parse());
        let trust = Trust::new(path, keys.unwrap(), Policy::only(default_measurement()));
        trust.save("A heading.").unwrap();
        Self { trust, owner: Owner::new(Key::generate()), folder }
    }

    fn deployment(&self, version: u64) -> Deployment {
        let first = Deployment::new(self.owner.service("demo").unwrap(), &self.trust.policy);
        Deployment { version, job: Some([7; 32]), ..first }
    }

    /// Replaces the trust file by the required keys and `rest`, and loads it.
    fn load(&self, rest: &str) -> Result<Trust, Error> {
        let text = format!("version = 1\nkeys = \"https://keys.invalid:1\"\n{rest}\n");
        std::fs::write(&self.trust.path, text).unwrap();
        Trust::load(&self.trust.path)
    }
}

fn key_service(digit: char) -> KeyServiceId {
    digit.to_string().repeat(64).parse().unwrap()
}

fn sgx(digit: char) -> String {
    format!("sgx:{}", digit.to_string().repeat(64))
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_values(DType::Float32, shape.into(), values.iter().copied()).unwrap()
}

/// Asserts that `result` is an error of this kind with these words, and returns its message.
#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) -> String {
    let error = result.map(drop).expect_err("it must be refused");
    assert_eq!(error.kind, kind, "{error}");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    error.to_string()
}
