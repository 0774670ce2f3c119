//! The decision whether to trust a prover.

use serde::{Deserialize, Serialize};

use crate::{Binding, Measurement, Platform, ReportData, simulated};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub platform: Platform,
    /// In the platform's own format.
    #[serde(with = "serde_bytes")]
    pub report: Vec<u8>,
}

/// What a platform's signature vouches for.
pub(crate) struct Claims {
    pub measurement: Measurement,
    pub report_data: ReportData,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// Whether to accept a platform that protects nothing.
    pub simulated: bool,
    pub measurements: Vec<Measurement>,
}

/// Proof that an accepted enclave holds a key right now. Only [`Policy::verify`] makes one.
#[derive(Clone, Debug)]
pub struct Verified {
    measurement: Measurement,
    key: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the simulated platform protects nothing and is not accepted; to try things out, opt in \
         with `simulated = true` in the trust file (`cloister init --simulated`)"
    )]
    Simulated,
    #[error("the evidence is damaged or its signature is wrong")]
    Signature,
    #[error("measurement {found} is not listed; the accepted ones are [{}]", list(accepted))]
    Unlisted { found: Measurement, accepted: Vec<Measurement> },
    #[error("the evidence was made for another nonce, key or role: it is replayed or relayed")]
    Binding,
}

fn list(measurements: &[Measurement]) -> String {
    measurements.iter().map(Measurement::to_string).collect::<Vec<_>>().join(", ")
}

impl Policy {
    pub fn verify(&self, evidence: &Evidence, expected: &Binding) -> Result<Verified, Refusal> {
        let claims = match evidence.platform {
            Platform::Simulated => simulated::claims(&evidence.report)?,
        };
        self.accepts(&claims.measurement)?;
        if claims.report_data != expected.report_data() {
            return Err(Refusal::Binding);
        }
        Ok(Verified { measurement: claims.measurement, key: expected.key.to_vec() })
    }

    pub fn accepts(&self, measurement: &Measurement) -> Result<(), Refusal> {
        if measurement.platform == Platform::Simulated && !self.simulated {
            return Err(Refusal::Simulated);
        }
        if !self.measurements.contains(measurement) {
            let (found, accepted) = (measurement.clone(), self.measurements.clone());
            return Err(Refusal::Unlisted { found, accepted });
        }
        Ok(())
    }
}

impl Verified {
    pub fn measurement(&self) -> &Measurement {
        &self.measurement
    }

    /// The key that the evidence was bound to.
    pub fn key(&self) -> &[u8] {
        &self.key
    }
}
