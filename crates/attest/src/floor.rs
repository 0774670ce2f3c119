//! The oldest collateral that a policy accepts.
//!
//! An enclave has only its host's clock. Without a floor, a host could turn that back and pass off
//! collateral from before its machine was revoked.

use crate::{Day, Time};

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

    /// The higher of each part.
    pub fn max(self, other: Self) -> Self {
        Self { day: self.day.max(other.day), evaluation: self.evaluation.max(other.evaluation) }
    }
}

/// When collateral that is valid over this span counts as issued. What lasts longer than Intel's
/// would otherwise fall below a floor while it is still the vendor's newest.
pub(crate) fn issued((from, until): (Time, Time)) -> Time {
    from.max(Time(until.0.saturating_sub(LIFETIME_SECONDS)))
}
