//! Asking the key service about a service, and holding its answer against what was seen before.

use cloister_attest::Checks;
use cloister_protocol::{
    AttestedKeyService, Deployment, Description, End, KeyServiceId, MAX_MOVES, ServiceId,
};

use crate::seen::SeenDeployment;
use crate::{Error, Kind, Trust};

pub struct Lookup {
    pub keys: AttestedKeyService,
    pub found: Option<Description>,
    /// Read before asking, or another command's newer sighting would look like a rollback.
    pub seen: Option<SeenDeployment>,
    /// The highest version that is known to have been deployed, or 0.
    pub floor: u64,
    /// The key service at the trust file's URL, which may have led to another.
    pub entry: KeyServiceId,
    /// The owner's last note that the service has moved, if one was followed.
    note: Option<Deployment>,
    /// Where the trust file does not pin `keys`: the key service that had the service before.
    first_used: Option<KeyServiceId>,
}

impl Lookup {
    /// At the trust file's key service.
    pub async fn first(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<SeenDeployment>,
    ) -> Result<Self, Error> {
        let mut keys = trust.attest(&trust.keys).await?;
        let found = keys.describe(id).await?;
        let versions =
            seen.iter().map(|seen| &seen.service.deployment.version).chain(trust.versions.get(id));
        let (floor, entry) = (versions.max().copied().unwrap_or(0), keys.identity());
        let first_used = match (trust.key_service, &seen) {
            (Some(_), _) => None,
            (None, Some(seen)) => Some(seen.witness.identity),
            (None, None) => trust.last_key_service(),
        };
        Ok(Self { keys, found, seen, floor, entry, note: None, first_used })
    }

    /// The same, and then on to wherever the owner has moved the service.
    pub async fn last(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<SeenDeployment>,
    ) -> Result<Self, Error> {
        let mut lookup = Self::first(trust, id, seen).await?;
        for _ in 0..MAX_MOVES {
            let Some(End::Moved(next)) = lookup.deployment().and_then(|found| found.end.clone())
            else {
                return Ok(lookup);
            };
            lookup.keys = trust.attest_as(&next, None).await.map_err(|error| {
                error.after(format!("its owner has moved {:?} to {next}", id.name()))
            })?;
            let found = lookup.keys.describe(id).await?;
            let note = std::mem::replace(&mut lookup.found, found).map(|note| note.deployment);
            let version = note.as_ref().map_or(0, |note| note.version);
            let since =
                lookup.seen.as_ref().filter(|seen| seen.service.deployment.version > version);
            lookup.first_used = since.map(|seen| seen.witness.identity);
            (lookup.floor, lookup.note) = (lookup.floor.max(version + 1), note);
        }
        Err(Error::new(Kind::Network, format!("{id} is moved in a circle; deploy it with --anew")))
    }

    pub fn deployment(&self) -> Option<&Deployment> {
        self.found.as_ref().map(|found| &found.deployment)
    }

    /// Whether the service was last seen at another key service.
    pub fn is_elsewhere(&self) -> bool {
        self.seen.as_ref().is_none_or(|seen| seen.witness.identity != self.keys.identity())
    }

    /// Whether the key service lacks a service that is known to have been deployed.
    pub fn is_lost(&self) -> bool {
        self.found.is_none() && self.floor > 0
    }

    /// The newest deployment that is known here, whatever the key service has.
    pub fn newest(&self) -> Option<&Deployment> {
        self.deployment().into_iter().chain(self.remembered()).max_by_key(|known| known.rank())
    }

    fn remembered(&self) -> impl Iterator<Item = &Deployment> {
        self.note.iter().chain(self.seen.iter().map(|seen| &seen.service.deployment))
    }

    fn check_identity(&self, checks: &mut Checks) {
        self.first_used.inspect(|pinned| pinned.check(self.keys.identity(), checks));
    }

    /// A key service that never had the service may lack it: it takes a lost one's place.
    pub fn check_fresh(&self, checks: &mut Checks) {
        self.check_identity(checks);
        let problem = match self.deployment() {
            None if self.is_elsewhere() => return,
            None => Some("no such service".into()),
            Some(found) if found.version < self.floor => Some(format!("version {}", found.version)),
            Some(found) => self.remembered().find_map(|known| found.check_follows(known).err()),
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
             must deploy with --recover or --anew",
        );
    }

    pub fn require_fresh(&self) -> Result<(), Error> {
        self.require(Self::check_fresh)
    }

    /// Only that it is the key service from before.
    pub fn require_identity(&self) -> Result<(), Error> {
        self.require(Self::check_identity)
    }

    fn require(&self, check: fn(&Self, &mut Checks)) -> Result<(), Error> {
        let mut checks = Checks::default();
        check(self, &mut checks);
        checks
            .passed()
            .map(drop)
            .map_err(|refusal| Error::refused("the key service is refused", &refusal))
    }
}
