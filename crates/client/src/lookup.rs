//! Asking the key service about a service, and holding its answer against what was seen before.

use cloister_attest::Checks;
use cloister_keys::{Attested, Deployment, Description, End, MAX_MOVES, ServiceId};

use crate::seen::Sighting;
use crate::{Error, Kind, Trust};

pub(crate) struct Lookup {
    pub keys: Attested,
    pub found: Option<Description>,
    /// Read before asking, or another command's newer sighting would look like a rollback.
    pub seen: Option<Sighting>,
    /// The highest version that is known to have been deployed, or 0.
    pub floor: u64,
}

impl Lookup {
    /// At the trust file's key service.
    pub async fn first(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<Sighting>,
    ) -> Result<Self, Error> {
        let mut keys = trust.attest(&trust.keys).await?;
        let found = keys.describe(id).await?;
        let versions =
            seen.iter().map(|seen| &seen.service.deployment.version).chain(trust.versions.get(id));
        Ok(Self { keys, found, floor: versions.max().copied().unwrap_or(0), seen })
    }

    /// The same, and then on to wherever the owner has moved the service.
    pub async fn last(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<Sighting>,
    ) -> Result<Self, Error> {
        let mut lookup = Self::first(trust, id, seen).await?;
        for _ in 0..MAX_MOVES {
            let Some(End::Moved(next)) = lookup.deployment().and_then(|found| found.end.clone())
            else {
                return Ok(lookup);
            };
            lookup.keys = trust.attest(&next).await.map_err(|error| {
                error.after(format!("its owner has moved {:?} to {next}", id.name()))
            })?;
            lookup.found = lookup.keys.describe(id).await?;
        }
        Err(Error::new(Kind::Network, format!("{id} is moved in a circle; deploy it with --anew")))
    }

    pub fn deployment(&self) -> Option<&Deployment> {
        self.found.as_ref().map(|found| &found.deployment)
    }

    /// A key service that never had the service may lack it: it takes a lost one's place.
    pub fn check_fresh(&self, checks: &mut Checks) {
        let seen = self.seen.as_ref();
        let problem = match self.deployment() {
            None if seen.is_none_or(|seen| seen.witness.identity != self.keys.identity()) => return,
            None => Some("no such service".into()),
            Some(found) if found.version < self.floor => Some(format!("version {}", found.version)),
            Some(found) => {
                seen.and_then(|seen| found.check_follows(&seen.service.deployment).err())
            }
        };
        let version = self.deployment().map_or(0, |found| found.version);
        checks.require(
            "newest deployment",
            problem.is_none(),
            (
                format!("version {} or later", self.floor.max(1)),
                problem.unwrap_or_else(|| format!("version {version}")),
            ),
            "its state was rolled back or forked; its host must restore the newest, or the owner \
             must deploy with --anew",
        );
    }

    pub fn require_fresh(&self) -> Result<(), Error> {
        let mut checks = Checks::default();
        self.check_fresh(&mut checks);
        checks
            .passed()
            .map(drop)
            .map_err(|refusal| Error::refused("the key service is refused", &refusal))
    }
}
