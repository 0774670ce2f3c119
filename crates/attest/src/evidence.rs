//! Evidence as it is sent, before anything in it is verified.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Measurement, Platform};

/// An enclave's signed report, with the vendor's files that are needed to verify it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    /// The TEE that the report claims to come from.
    pub platform: Platform,
    /// The quote, report or attestation document, in the platform's own format.
    #[serde(with = "serde_bytes")]
    pub report: Vec<u8>,
    /// The vendor's certificates, revocation lists and ratings, so that a verifier needs no network.
    pub collateral: Vec<ByteBuf>,
}

/// A cache key for collateral: two reports have equal IDs if they need the same files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CollateralId(String);

impl CollateralId {
    /// `query` holds all that the vendor's service would be asked.
    pub(crate) fn of(query: impl Debug) -> Self {
        Self(format!("{query:?}"))
    }
}

impl Evidence {
    /// The measurement that the report states, **unverified**. An enclave learns its own this way.
    pub fn stated_measurement(&self) -> Result<Measurement, String> {
        (self.platform.tee().stated_measurement)(&self.report)
    }

    /// Identifies the collateral that the report needs, or gives `None` if it needs none.
    pub fn collateral_id(&self) -> Result<Option<CollateralId>, String> {
        self.platform.tee().collateral_id.map(|read| read(&self.report)).transpose()
    }
}
