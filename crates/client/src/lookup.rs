//! Asks the key service for a service's deployment, and checks the answer for a rollback.

use cloister_attest::Checks;
use cloister_protocol::{
    AttestedKeyService, Deployment, End, KeyServiceId, MAX_MOVES, ServiceDescription, ServiceId,
};

use crate::seen::SeenDeployment;
use crate::{Error, ErrorKind, Trust};

/// A key service's answer about one service, with what was known of that service before.
pub struct Lookup {
    /// The key service that gave the answer.
    pub keys: AttestedKeyService,
    /// The service, if that key service has it.
    pub found: Option<ServiceDescription>,
    /// The record from `trust.seen`. It must be read before asking: a newer record that another
    /// command writes meanwhile would look like a rollback.
    pub seen: Option<SeenDeployment>,
    /// The highest version that is known to have been deployed, or 0.
    pub min_version: u64,
    /// The key service at the trust file's URL. It differs from `keys` if a move was followed.
    pub entry: KeyServiceId,
    /// The owner's last note that the service has moved, if one was followed.
    note: Option<Deployment>,
    /// If the trust file does not pin `keys`: the key service that had the service before.
    first_used: Option<KeyServiceId>,
}

impl Lookup {
    /// Asks the trust file's key service, and no other.
    pub async fn direct(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<SeenDeployment>,
    ) -> Result<Self, Error> {
        let mut keys = trust.attest(&trust.keys).await?;
        let found = keys.describe(id).await?;
        let versions =
            seen.iter().map(|seen| &seen.service.deployment.version).chain(trust.versions.get(id));
        let (min_version, entry) = (versions.max().copied().unwrap_or(0), keys.identity());
        let first_used = match (trust.key_service, &seen) {
            (Some(_), _) => None,
            (None, Some(seen)) => Some(seen.key_service.identity),
            (None, None) => trust.last_key_service(),
        };
        Ok(Self { keys, found, seen, min_version, entry, note: None, first_used })
    }

    /// Asks the trust file's key service, and follows the service to wherever its owner has moved
    /// it.
    pub async fn following_moves(
        trust: &Trust,
        id: &ServiceId,
        seen: Option<SeenDeployment>,
    ) -> Result<Self, Error> {
        let mut lookup = Self::direct(trust, id, seen).await?;
        for _ in 0..MAX_MOVES {
            let Some(End::Moved(next)) = lookup.deployment().and_then(|found| found.end.clone())
            else {
                return Ok(lookup);
            };
            lookup.keys = trust.attest_as(&next, None).await.map_err(|error| {
                error.context(format!("its owner has moved {:?} to {next}", id.name()))
            })?;
            let found = lookup.keys.describe(id).await?;
            let note = std::mem::replace(&mut lookup.found, found).map(|note| note.deployment);
            let version = note.as_ref().map_or(0, |note| note.version);
            let since =
                lookup.seen.as_ref().filter(|seen| seen.service.deployment.version > version);
            lookup.first_used = since.map(|seen| seen.key_service.identity);
            (lookup.min_version, lookup.note) = (lookup.min_version.max(version + 1), note);
        }
        Err(Error::new(
            ErrorKind::Network,
            format!("{id} is moved in a circle; deploy it with --anew"),
        ))
    }

    /// The deployment that the key service has.
    pub fn deployment(&self) -> Option<&Deployment> {
        self.found.as_ref().map(|found| &found.deployment)
    }

    /// Whether the service was last seen at another key service.
    pub fn is_elsewhere(&self) -> bool {
        self.seen.as_ref().is_none_or(|seen| seen.key_service.identity != self.keys.identity())
    }

    /// Whether the key service lacks a service that is known to have been deployed.
    pub fn is_lost(&self) -> bool {
        self.found.is_none() && self.min_version > 0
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

    /// Checks for a rollback or a fork. A key service that never had the service passes without it,
    /// since it may be replacing a lost one.
    pub(crate) fn check_fresh(&self, checks: &mut Checks) {
        self.check_identity(checks);
        let problem = match self.deployment() {
            None if self.is_elsewhere() => return,
            None => Some("no such service".into()),
            Some(found) => rollback(found, self.min_version, self.remembered()),
        };
        let version = self.deployment().map_or(0, |found| found.version);
        checks.require(
            "newest deployment",
            problem.is_none(),
            (
                format!("version {} or later", self.min_version.max(1)),
                problem.unwrap_or_else(|| format!("version {version}")),
            ),
            "its state was rolled back or forked; its host must restore the newest, or the owner \
             must deploy with --recover or --anew",
        );
    }

    /// Fails if the key service has changed, or has less than was seen before.
    pub fn require_fresh(&self) -> Result<(), Error> {
        self.require(Self::check_fresh)
    }

    /// Fails if the key service has changed, but accepts an older deployment.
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

/// Describes why `found` cannot be the newest deployment, or returns `None` if it can.
pub(crate) fn rollback<'a>(
    found: &Deployment,
    min_version: u64,
    mut remembered: impl Iterator<Item = &'a Deployment>,
) -> Option<String> {
    if found.version < min_version {
        return Some(format!("version {}", found.version));
    }
    remembered.find_map(|known| found.check_follows(known).err())
}
