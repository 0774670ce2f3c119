//! A platform that protects nothing: every key here follows from published constants.

use cloister_attest::simulated::{VENDOR_SEED, default_measurement, signed_part};
use cloister_attest::{Binding, Evidence, Measurement, Platform};
use cloister_vault::Key;
use ring::signature::Ed25519KeyPair;

use crate::{Enclave, Error};

pub(crate) struct Simulated(Measurement);

impl Simulated {
    pub fn new(pretended: Option<Measurement>) -> Self {
        Self(pretended.unwrap_or_else(default_measurement))
    }
}

impl Enclave for Simulated {
    fn measurement(&self) -> Measurement {
        self.0.clone()
    }

    fn evidence(&self, binding: &Binding) -> Result<Evidence, Error> {
        let (measurement, report_data) = (self.0.value(), binding.report_data());
        let vendor = Ed25519KeyPair::from_seed_unchecked(VENDOR_SEED).expect("32 bytes are a seed");
        let signature = vendor.sign(&signed_part(measurement, &report_data));
        let report = [measurement, &report_data, signature.as_ref()].concat();
        Ok(Evidence { platform: Platform::Simulated, report })
    }

    fn sealing_key(&self) -> Result<Key, Error> {
        Ok(Key::from_bytes(*VENDOR_SEED).derive("cloister/simulated-sealing/v1", self.0.value()))
    }
}
