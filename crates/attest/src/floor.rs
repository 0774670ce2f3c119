//! The oldest collateral that a policy accepts.
//!
//! An enclave has only its host's clock. Without a floor, a host could turn that back and pass off
//! collateral from before its machine was revoked.

use crate::{Day, Time};

const DAY_SECONDS: u64 = 24 * 60 * 60;
/// How long Intel's collateral lasts.
const LIFETIME_SECONDS: u64 = 30 * DAY_SECONDS;

/// A lower bound on the freshness of collateral. The default accepts any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// Collateral that was issued before this day is refused.
    pub day: Option<Day>,
    /// The lowest accepted number of Intel's TCB evaluation.
    pub evaluation: u32,
}

impl Floor {
    /// A floor that all collateral valid `now` meets, so that no honest host falls below it. Its
    /// day is the first of a month, so that key services agree on it and seldom change it.
    pub fn at(now: Time) -> Self {
        // One more day, for clocks that differ.
        let oldest = Time(now.0.saturating_sub(LIFETIME_SECONDS + DAY_SECONDS));
        Self { day: Some(Day::first_of_month(oldest)), evaluation: 0 }
    }

    /// Takes the stricter value of each field.
    pub fn max(self, other: Self) -> Self {
        Self { day: self.day.max(other.day), evaluation: self.evaluation.max(other.evaluation) }
    }
}

/// The time at which collateral with this validity period counts as issued. Without the adjustment,
/// collateral that lasts longer than Intel's would fall below a floor while it is still the
/// vendor's newest.
pub(crate) fn issued((from, until): (Time, Time)) -> Time {
    from.max(Time(until.0.saturating_sub(LIFETIME_SECONDS)))
}
