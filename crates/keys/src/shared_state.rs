//! The state that replicas share. Every change is one compare-and-swap of the head, and a replica
//! never accepts a head that could not have followed the last one that it saw.

use std::sync::Arc;

use cloister_attest::Policy;
use cloister_net::Fingerprint;
use cloister_protocol::{Error, JoinPolicy, ServiceId};
use cloister_vault::Key;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::authority::Authority;
use crate::keyring::Keyring;
use crate::state::{Entry, HEAD, Head, Index, Record, edited};
use crate::storage::{Backoff, Condition, Fetched, Storage, Tag};

/// Deleted and moved services count too. Each takes about 200 bytes of the head.
const MAX_SERVICES: usize = 20_000;

/// One version of the head, decrypted.
pub(crate) struct Snapshot {
    pub join_policy: JoinPolicy,
    pub key: Key,
    pub index: Index,
    digest: Fingerprint,
    tag: Tag,
}

/// A replica's access to the shared state.
pub(crate) struct SharedState {
    pub storage: Arc<dyn Storage>,
    pub keyring: Keyring,
    pub snapshots: watch::Sender<Arc<Snapshot>>,
    /// Held while the head is read or written, so that answers cannot overtake each other and look
    /// like a rollback. It holds the time at which the last read began.
    head_lock: Mutex<Instant>,
}

/// A service's record, and its entry in the head.
pub(crate) struct StoredRecord {
    pub record: Record,
    pub entry: Entry,
}

impl Snapshot {
    pub fn open(bytes: &[u8], tag: Tag, head: Head, key: Key) -> Result<Self, Error> {
        let index = head.open(&key)?;
        Ok(Self { join_policy: head.join_policy, key, index, digest: Fingerprint::of(bytes), tag })
    }
}

impl SharedState {
    pub fn new(storage: Arc<dyn Storage>, keyring: Keyring, snapshot: Snapshot) -> Self {
        Self {
            storage,
            keyring,
            snapshots: watch::Sender::new(Arc::new(snapshot)),
            head_lock: Mutex::new(Instant::now()),
        }
    }

    /// The last head that was read or written.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    /// Reads the head. The result has every write that any replica acknowledged before this call.
    pub async fn current(&self) -> Result<Arc<Snapshot>, Error> {
        let (asked, mut backoff) = (Instant::now(), Backoff::new());
        let mut last_read = self.head_lock.lock().await;
        if *last_read <= asked {
            let started = Instant::now();
            backoff.retry(|| self.refresh()).await?;
            *last_read = started;
        }
        Ok(self.snapshot())
    }

    pub async fn read(&self, service: &ServiceId) -> Result<Option<StoredRecord>, Error> {
        let (mut missed, mut backoff) = (None, Backoff::new());
        loop {
            let snapshot = self.current().await?;
            let Some(entry) = snapshot.index.services.get(service).cloned() else {
                return Ok(None);
            };
            let place = self.storage.place(&entry.object());
            if let Some((bytes, _)) = self.storage.read(&entry.object()).await? {
                let stored = StoredRecord { record: entry.open(&bytes, &place)?, entry };
                if stored.entry.epoch == snapshot.join_policy.epoch() {
                    return Ok(Some(stored));
                }
                match self.renew(service, stored, &snapshot).await {
                    Ok(()) | Err(Error::Conflict(_)) => {}
                    Err(error) => return Err(error),
                }
                backoff.after(changed(service)).await?;
                continue;
            }
            // Another replica may just have replaced it.
            if missed.replace(entry.digest) == Some(entry.digest) {
                return Err(edited(&place));
            }
            backoff.after(changed(service)).await?;
        }
    }

    /// Stores `record` durably. Fails with [`Error::Conflict`] unless the service is still at
    /// `old`.
    pub async fn write(
        &self,
        service: &ServiceId,
        old: Option<&Entry>,
        record: &Record,
    ) -> Result<(), Error> {
        let epoch = old.map_or_else(|| self.snapshot().join_policy.epoch(), |old| old.epoch);
        let (entry, bytes) = Entry::seal(record, epoch, old.map_or(0, |old| old.revision + 1))?;
        self.storage.write(&entry.object(), &bytes).await?;
        let written = self.commit(|snapshot| {
            let services = &snapshot.index.services;
            match services.get(service).map(|found| found.digest) {
                found if found == Some(entry.digest) => return Ok(None),
                found if found != old.map(|old| old.digest) => return Err(changed(service)),
                None if services.len() >= MAX_SERVICES => {
                    return Err(Error::Invalid(format!(
                        "the key service has reached its limit of {MAX_SERVICES} services"
                    )));
                }
                _ => {}
            }
            // The floor may have been raised meanwhile, which leaves the authority good.
            let (mut index, mut entry) = (snapshot.index.clone(), entry.clone());
            entry.epoch = services.get(service).map_or(epoch, |found| found.epoch.max(epoch));
            index.services.insert(service.clone(), entry);
            Ok(Some((snapshot.join_policy.clone(), snapshot.key.clone(), index)))
        });
        let written = written.await;
        // After any other failure the write may still land, and would need its record.
        let unused = match written {
            Ok(()) => old,
            Err(Error::Conflict(_) | Error::Invalid(_))
                if self.is_unused(service, &entry).await =>
            {
                Some(&entry)
            }
            Err(_) => None,
        };
        if let Some(unused) = unused {
            self.storage.discard(&unused.object()).await;
        }
        written
    }

    /// Applies `edit` to the service's newest record. It returns its result, and whether the record
    /// is to be stored.
    pub async fn update<T>(
        &self,
        service: &ServiceId,
        edit: impl Fn(&mut Record) -> Result<(T, bool), Error>,
    ) -> Result<T, Error> {
        let mut backoff = Backoff::new();
        loop {
            let StoredRecord { mut record, entry } = self.require(service).await?;
            let (result, is_changed) = edit(&mut record)?;
            if !is_changed {
                return Ok(result);
            }
            match self.write(service, Some(&entry), &record).await {
                Err(conflict @ Error::Conflict(_)) => backoff.after(conflict).await?,
                written => return written.map(|()| result),
            }
        }
    }

    /// Like [`Self::read`], for a service that must exist.
    pub async fn require(&self, service: &ServiceId) -> Result<StoredRecord, Error> {
        self.read(service).await?.ok_or_else(|| Error::UnknownService(service.clone()))
    }

    /// Makes `policy` the join policy. Each service gets a new authority when it is next read.
    pub async fn tighten(&self, policy: &Policy) -> Result<(), Error> {
        let old = self.snapshot().join_policy.clone();
        // Whoever had the old key could have written any number there.
        let cap = |entry: &mut Entry| entry.epoch = entry.epoch.min(old.epoch());
        self.rekey(&old, policy, |index| index.services.values_mut().for_each(cap)).await
    }

    /// Puts the state under a new key, which only replicas that meet `policy` can get. It does
    /// nothing if another replica has replaced `old` first.
    pub async fn rekey(
        &self,
        old: &JoinPolicy,
        policy: &Policy,
        edit: impl Fn(&mut Index),
    ) -> Result<(), Error> {
        let (join_policy, key) =
            self.keyring.propose(|key| old.tightened(policy.clone(), key)).await?;
        self.commit(|snapshot| {
            let mut index = snapshot.index.clone();
            edit(&mut index);
            Ok((snapshot.join_policy.bytes == old.bytes)
                .then(|| (join_policy.clone(), key.clone(), index)))
        })
        .await?;
        if self.snapshot().join_policy.bytes != join_policy.bytes {
            self.keyring.forget(&join_policy).await;
        }
        self.keyring.forget(old).await;
        self.keyring.drop_proposals();
        Ok(())
    }

    /// Replaces the service's authority after the join policy was tightened. Code that the policy
    /// no longer accepts may know the authority's key, or have planted it. The rest of a record is
    /// checked against the owner's signature wherever it is used.
    async fn renew(
        &self,
        service: &ServiceId,
        StoredRecord { mut record, entry }: StoredRecord,
        snapshot: &Snapshot,
    ) -> Result<(), Error> {
        record.authority = record.authority.map(|_| Authority::generate()).transpose()?;
        (record.earlier, record.staged) = (None, None);
        let mut old = entry;
        old.epoch = snapshot.join_policy.epoch();
        self.write(service, Some(&old), &record).await
    }

    /// Whether the service has moved on without `entry`, so that no late write can bring it in.
    async fn is_unused(&self, service: &ServiceId, entry: &Entry) -> bool {
        let snapshot = self.current().await;
        snapshot.is_ok_and(|snapshot| {
            snapshot
                .index
                .services
                .get(service)
                .is_some_and(|found| found.digest != entry.digest && found.rank() >= entry.rank())
        })
    }

    /// Repeats `change` on the newest head until it is stored, or until it finds nothing to do.
    /// An attempt that seemed to fail may have landed, so `change` must recognise its own work.
    async fn commit(
        &self,
        change: impl Fn(&Snapshot) -> Result<Option<(JoinPolicy, Key, Index)>, Error>,
    ) -> Result<(), Error> {
        let mut backoff = Backoff::new();
        let _locked = self.head_lock.lock().await;
        loop {
            let snapshot = self.snapshot();
            let Some((join_policy, key, mut index)) = change(&snapshot)? else { return Ok(()) };
            index.generation += 1;
            let bytes = Head::encode(&join_policy, &key, &index)?;
            let failure = match self
                .storage
                .put(HEAD, &bytes, Condition::Still(snapshot.tag.clone()))
                .await
            {
                Ok(Some(tag)) => {
                    let digest = Fingerprint::of(&bytes);
                    self.snapshots.send_replace(Arc::new(Snapshot {
                        join_policy,
                        key,
                        index,
                        digest,
                        tag,
                    }));
                    return Ok(());
                }
                Ok(None) => Error::Network("the store is too busy; try again".into()),
                Err(error @ Error::Network(_)) => error,
                Err(error) => return Err(error),
            };
            backoff.after(failure).await?;
            backoff.retry(|| self.refresh()).await?;
        }
    }

    /// Reads the head again, and refuses a rollback. The caller must hold `head_lock`.
    async fn refresh(&self) -> Result<(), Error> {
        let (seen, place) = (self.snapshot(), self.storage.place(HEAD));
        let rolled_back = |problem: &str| {
            Error::Untrusted(format!(
                "{place} was rolled back or edited: {problem}; restore the newest"
            ))
        };
        let (bytes, tag) = match self.storage.get(HEAD, Some(&seen.tag)).await? {
            Fetched::Unchanged => return Ok(()),
            Fetched::Missing => return Err(rolled_back("it is gone")),
            Fetched::Found(bytes, tag) => (bytes, tag),
        };
        let head = Head::parse(&bytes, &place)?;
        let key = if head.join_policy.bytes == seen.join_policy.bytes {
            seen.key.clone()
        } else if head.join_policy.succeeds(&seen.join_policy) {
            self.keyring.obtain(&head.join_policy).await?
        } else {
            return Err(rolled_back("it has an older policy, or another service's"));
        };
        let snapshot = Snapshot::open(&bytes, tag, head, key)?;
        if snapshot.digest != seen.digest {
            snapshot.index.check_follows(&seen.index).map_err(|problem| rolled_back(&problem))?;
        }
        self.snapshots.send_replace(Arc::new(snapshot));
        Ok(())
    }
}

pub(crate) fn changed(service: &ServiceId) -> Error {
    Error::Conflict(format!("{service} was changed meanwhile; try again"))
}
