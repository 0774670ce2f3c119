//! The oldest collateral that a policy accepts.
//!
//! An enclave has only its host's clock. Without a floor, a host could turn that back and pass off
//! collateral from before its machine was revoked.

use crate::{Claims, Day, Policy, Tcb, Time};

const DAY_SECONDS: u64 = 24 * 60 * 60;
/// How long Intel's collateral lasts.
const LIFETIME_SECONDS: u64 = 30 * DAY_SECONDS;

/// The default accepts anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// The first day on which accepted collateral was issued.
    pub day: Option<Day>,
    /// The lowest number of Intel's TCB evaluation.
    pub evaluation: u32,
}

impl Floor {
    /// No collateral that is valid `now` is older than its day, so no honest host falls below it. That
    /// is the first of a month, so that all key services have the same one, and change it seldom.
    pub fn at(now: Time) -> Self {
        // One more day, for clocks that differ.
        let oldest = Time(now.0.saturating_sub(LIFETIME_SECONDS + DAY_SECONDS));
        Self { day: Some(Day::first_of_month(oldest)), evaluation: 0 }
    }

    /// The same with the evaluation of `claims`, which are valid `now`.
    pub fn from_evidence(claims: &Claims, now: Time) -> Self {
        let evaluation = if let Tcb::Intel(tcb) = &claims.tcb { tcb.evaluation } else { 0 };
        Self { evaluation, ..Self::at(now) }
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
}

/// When collateral that is valid over this span counts as issued. What lasts longer than Intel's
/// would otherwise fall below a floor while it is still the vendor's newest.
pub(crate) fn issued((from, until): (Time, Time)) -> Time {
    from.max(Time(until.0.saturating_sub(LIFETIME_SECONDS)))
}
