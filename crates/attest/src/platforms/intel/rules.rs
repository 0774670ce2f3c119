//! How up to date an SGX or TDX platform must be.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::IntelTcb;
use crate::Checks;
use crate::check::list;

/// The `[intel]` table of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The TCB statuses that are accepted besides `UpToDate`.
    pub statuses: BTreeSet<Status>,
    /// Each advisory that applies to a platform must be among these.
    pub advisories: BTreeSet<Advisory>,
    /// The lowest accepted TCB evaluation number. Intel reissues an evaluation with fresh dates for
    /// about a year after the next one, and under it a platform that lacks the newer fixes still
    /// looks up to date.
    pub min_evaluation: u32,
}

/// Intel's rating of a platform's TCB. `Revoked` is left out, so that no policy can accept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Status {
    /// The platform has every fix.
    UpToDate,
    /// It has every fix, but the enclave's software needs mitigations too.
    SWHardeningNeeded,
    /// It has every fix, but needs other settings, such as hyper-threading off.
    ConfigurationNeeded,
    /// It needs both other settings and mitigations in software.
    ConfigurationAndSWHardeningNeeded,
    /// Its firmware or microcode lacks a fix.
    OutOfDate,
    /// It lacks a fix, and also needs other settings.
    OutOfDateConfigurationNeeded,
    /// It has every fix, but the TDX guest was launched before the last update.
    TDRelaunchAdvised,
    /// The guest was launched before the last update, and the platform needs other settings.
    TDRelaunchAdvisedConfigurationNeeded,
}

/// The ID of one of Intel's security advisories, such as `INTEL-SA-00615`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Advisory(String);

impl Rules {
    pub(super) fn check(&self, tcb: &IntelTcb, checks: &mut Checks) {
        self.check_rating(
            std::slice::from_ref(&tcb.status),
            &tcb.advisories,
            tcb.evaluation,
            checks,
        );
    }

    pub(super) fn check_covers(&self, other: &Self, checks: &mut Checks) {
        self.check_rating(
            &other.status_names(),
            &other.advisory_names(),
            other.min_evaluation,
            checks,
        );
    }

    fn check_rating(
        &self,
        statuses: &[String],
        advisories: &[String],
        evaluation: u32,
        checks: &mut Checks,
    ) {
        let mut subset = |name, accepted: Vec<String>, found: &[String], problem| {
            let passed = found.iter().all(|item| accepted.contains(item));
            checks.require(name, passed, (list(accepted), list(found)), problem);
        };
        let problem = "the platform is not up to date; update it, or accept its status in \
                       `statuses` under [intel]";
        subset("TCB status", self.status_names(), statuses, problem);
        let problem = "the platform is affected by an advisory; update it, or accept the advisory in \
                       `advisories` under [intel]";
        subset("advisories", self.advisory_names(), advisories, problem);
        let values = (format!("{} or higher", self.min_evaluation), evaluation);
        let problem = "the TCB evaluation is too old; the host must fetch a newer one, if need be \
                       with `cloister collateral --update early`";
        checks.require("TCB evaluation", evaluation >= self.min_evaluation, values, problem);
    }

    fn status_names(&self) -> Vec<String> {
        let all = &self.statuses | &[Status::UpToDate].into();
        all.iter().map(|status| format!("{status:?}")).collect()
    }

    fn advisory_names(&self) -> Vec<String> {
        self.advisories.iter().map(Advisory::to_string).collect()
    }
}

impl TryFrom<String> for Advisory {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_number =
            |part: &str| part.len() >= 5 && part.bytes().all(|byte| byte.is_ascii_digit());
        match text.split('-').collect::<Vec<_>>()[..] {
            ["INTEL", "SA" | "DOC" | "TA", number] if is_number(number) => Ok(Self(text)),
            _ => Err(format!("{text:?} is not an advisory like INTEL-SA-00615")),
        }
    }
}

impl fmt::Display for Advisory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
