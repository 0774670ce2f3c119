//! Evidence that anyone can make: a measurement and report data, signed with a published key.
//!
//! It lets the whole protocol run on any machine, and proves nothing.

use ring::digest::{SHA256, digest};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::policy::Claims;
use crate::{Measurement, Platform, Refusal, transcript};

/// The Ed25519 seed of the pretended vendor.
pub const VENDOR_SEED: &[u8; 32] = b"cloister simulated vendor key v1";

/// What the vendor signs of a report's measurement and report data. The signature follows them.
pub fn signed_part(measurement: &[u8], report_data: &[u8]) -> Vec<u8> {
    transcript("cloister/simulated-report/v1", &[measurement, report_data])
}

/// What a simulated enclave reports unless told otherwise. It is the same for every build, so that
/// simulated state and trust files survive an upgrade.
pub fn default_measurement() -> Measurement {
    let value = digest(&SHA256, b"cloister/simulated-measurement/v1").as_ref().to_vec();
    Measurement { platform: Platform::Simulated, value }
}

pub(crate) fn claims(report: &[u8]) -> Result<Claims, Refusal> {
    let (measurement, rest) = report.split_first_chunk::<32>().ok_or(Refusal::Signature)?;
    let (report_data, signature) = rest.split_first_chunk().ok_or(Refusal::Signature)?;
    let vendor = Ed25519KeyPair::from_seed_unchecked(VENDOR_SEED).expect("any 32 bytes are a seed");
    UnparsedPublicKey::new(&ED25519, vendor.public_key())
        .verify(&signed_part(measurement, report_data), signature)
        .map_err(|_| Refusal::Signature)?;
    let measurement = Measurement { platform: Platform::Simulated, value: measurement.to_vec() };
    Ok(Claims { measurement, report_data: *report_data })
}
