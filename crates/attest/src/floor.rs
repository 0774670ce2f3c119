//! The oldest collateral that a policy accepts.
//!
//! An enclave has only its host's clock. Without a floor, a host could turn that back and pass off
//! collateral from before its machine was revoked.

use crate::{Claims, Day, Platform, Policy, Tcb, Time};

/// How long Intel's collateral lasts.
const INTEL_DAYS: u64 = 30;
/// For AMD's revocation list, where the evidence does not show how long that lasts.
const UNKNOWN_DAYS: u64 = 366;

/// The default accepts anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// The first day on which accepted collateral was issued.
    pub day: Option<Day>,
    /// The lowest number of Intel's TCB evaluation.
    pub evaluation: u32,
}

impl Floor {
    /// What `claims`, which are valid `now`, show of the vendor's collateral. No collateral that is
    /// still valid is older than the day, so no honest machine of `policy` falls below it.
    pub fn from_evidence(claims: &Claims, now: Time, policy: &Policy) -> Self {
        if !policy.needs_floor() {
            return Self::default();
        }
        let shown = claims.validity.map(|(from, until)| until.0.saturating_sub(from.0));
        let shows_amd = matches!(claims.tcb, Tcb::Snp(_)) && shown.is_some();
        let least =
            if policy.uses(Platform::Snp) && !shows_amd { UNKNOWN_DAYS } else { INTEL_DAYS };
        let lifetime = shown.unwrap_or(0).max(least * Day::SECONDS);
        // One more day, for clocks that differ.
        let day = Day::of(Time(now.0.saturating_sub(lifetime + Day::SECONDS)));
        let evaluation = if let Tcb::Intel(tcb) = &claims.tcb { tcb.evaluation } else { 0 };
        Self { day: Some(day), evaluation }
    }

    /// Whether `newer` has a day that is over `days` after this one's, or this one has none.
    pub fn lags(self, newer: Self, days: u64) -> bool {
        let start = |day: Day| day.start().0;
        self.day.map(|day| start(day) + days * Day::SECONDS) < newer.day.map(start)
    }

    /// The higher of each part.
    pub fn max(self, other: Self) -> Self {
        Self { day: self.day.max(other.day), evaluation: self.evaluation.max(other.evaluation) }
    }
}

impl Policy {
    /// Whether it accepts a platform whose vendor revokes machines.
    pub fn needs_floor(&self) -> bool {
        self.accepted().any(|measurement| measurement.platform().has_collateral())
    }

    /// Its `oldest_collateral` and its `min_evaluation`.
    pub fn floor(&self) -> Floor {
        Floor { day: self.oldest_collateral, evaluation: self.intel.min_evaluation }
    }

    /// The same with `floor` in place of its own.
    pub fn with_floor(&self, floor: Floor) -> Self {
        let mut policy = self.clone();
        (policy.oldest_collateral, policy.intel.min_evaluation) = (floor.day, floor.evaluation);
        policy
    }

    /// The same with a floor of at least `floor`.
    pub fn raised_to(&self, floor: Floor) -> Self {
        self.with_floor(self.floor().max(floor))
    }

    /// What a key service with the policy `joining` holds this policy's enclaves to: its own floor
    /// counts too, unless that takes no account of how long AMD's lists last.
    pub fn at_key_service(&self, joining: &Self) -> Self {
        let is_apt = !self.uses(Platform::Snp) || joining.uses(Platform::Snp);
        self.raised_to(if is_apt { joining.floor() } else { Floor::default() })
    }
}
