//! Which authority certifies which code, as a service's measurements change.
//!
//! An authority is never kept once code that it has certified is dropped, and never certifies code
//! that was not allowed when it was made. So while an upgrade overlaps, there are two:
//!
//! ```text
//! allowed    old        old + new      new   (or back to old)
//! old code   A          A              -      A
//! new code   -          B              B      -
//! ```

use cloister_attest::{Floor, Measurement, Policy};
use cloister_protocol::{Deployment, Error, IdentityChange};
use serde::{Deserialize, Serialize};

use crate::authority::Authority;
use crate::state::Record;

/// The authority from before an upgrade, and the code that it goes on certifying.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EarlierAuthority {
    pub authority: Authority,
    servers: Policy,
}

impl Record {
    /// The authority that certifies `code`, or `None` for a deleted or moved service.
    pub fn authority_for(&self, code: &Measurement) -> Option<&Authority> {
        let earlier = self.earlier.as_ref().filter(|earlier| earlier.servers.admits(code));
        earlier.map(|earlier| &earlier.authority).or(self.authority.as_ref())
    }

    /// The authorities that carry over from this record, which holds `old`, to `new`.
    pub fn kept(
        &self,
        (old, new): (&Deployment, &Deployment),
        identity: IdentityChange,
    ) -> Result<(Option<Authority>, Option<EarlierAuthority>), Error> {
        let current = self.authority.clone();
        if identity == IdentityChange::New
            || old.job != new.job
            || current.is_none()
            || new.end.is_some()
        {
            return Ok((None, None));
        }
        // The floor rises with each deployment, and changes no code.
        let [before, after] = &[old, new].map(|it| it.servers.with_floor(Floor::default()));
        match &self.earlier {
            _ if before == after => return Ok((current, self.earlier.clone())),
            Some(earlier) if earlier.servers.with_floor(Floor::default()) == *after => {
                return Ok((Some(earlier.authority.clone()), None));
            }
            // Only old code is dropped. Any old code that stays listed, such as the key service's,
            // moves to the current authority.
            Some(earlier)
                if is_part(&without(before, &earlier.servers), after) && is_part(after, before) =>
            {
                return Ok((current, None));
            }
            _ if identity == IdentityChange::Usual => return Ok((None, None)),
            _ => {}
        }
        if self.earlier.is_some() {
            return Err(Error::Invalid(
                "an upgrade overlaps already; first deploy with only its old or its new code"
                    .into(),
            ));
        }
        if !is_part(before, after) {
            return Err(Error::Invalid(
                "identities overlap only if measurements are added and nothing else that servers \
                 must meet is changed; make the other change first, without --overlap"
                    .into(),
            ));
        }
        Ok((None, current.map(|authority| EarlierAuthority { authority, servers: before.clone() })))
    }
}

/// Whether `whole` equals `part` except for having more measurements.
fn is_part(part: &Policy, whole: &Policy) -> bool {
    let rules = |policy: &Policy| Policy {
        measurements: Vec::new(),
        ..policy.with_floor(Floor::default())
    };
    without(part, whole).measurements.is_empty() && rules(part) == rules(whole)
}

fn without(policy: &Policy, other: &Policy) -> Policy {
    let mut rest = policy.clone();
    rest.measurements.retain(|measurement| !other.measurements.contains(measurement));
    rest
}
