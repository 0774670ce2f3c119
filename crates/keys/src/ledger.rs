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

/// Ended ones count. Each takes about 200 bytes of the head.
const MAX_SERVICES: usize = 20_000;

/// One head, opened.
pub(crate) struct View {
    pub charter: JoinPolicy,
    pub key: Key,
    pub index: Index,
    digest: Fingerprint,
    tag: Tag,
}

pub(crate) struct Ledger {
    storage: Arc<dyn Storage>,
    pub keyring: Keyring,
    pub views: watch::Sender<Arc<View>>,
    /// Held while the head is read or written, so that answers cannot overtake each other and look
    /// like a rollback. It has the start of the last read.
    turn: Mutex<Instant>,
}

/// A record, and what the head said of it.
pub(crate) struct Stored {
    pub record: Record,
    pub entry: Entry,
}

impl View {
    pub fn open(bytes: &[u8], tag: Tag, head: Head, key: Key) -> Result<Self, Error> {
        let index = head.open(&key)?;
        Ok(Self { charter: head.charter, key, index, digest: Fingerprint::of(bytes), tag })
    }
}

impl Ledger {
    pub fn new(storage: Arc<dyn Storage>, keyring: Keyring, view: View) -> Self {
        Self {
            storage,
            keyring,
            views: watch::Sender::new(Arc::new(view)),
            turn: Mutex::new(Instant::now()),
        }
    }

    /// The last that was read or written.
    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    /// Has every write that any replica acknowledged before this call.
    pub async fn current(&self) -> Result<Arc<View>, Error> {
        let (asked, mut backoff) = (Instant::now(), Backoff::new());
        let mut last_read = self.turn.lock().await;
        if *last_read <= asked {
            let started = Instant::now();
            backoff.retry(|| self.refresh()).await?;
            *last_read = started;
        }
        Ok(self.view())
    }

    pub async fn read(&self, service: &ServiceId) -> Result<Option<Stored>, Error> {
        let (mut missed, mut backoff) = (None, Backoff::new());
        loop {
            let view = self.current().await?;
            let Some(entry) = view.index.services.get(service).cloned() else { return Ok(None) };
            let place = self.storage.place(&entry.object());
            if let Some((bytes, _)) = self.storage.read(&entry.object()).await? {
                let stored = Stored { record: entry.open(&bytes, &place)?, entry };
                if stored.entry.epoch == view.charter.epoch() {
                    return Ok(Some(stored));
                }
                match self.renew(service, stored, &view).await {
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

    /// Durable when it returns. Fails with [`Error::Conflict`] unless the service is still at `old`.
    pub async fn write(
        &self,
        service: &ServiceId,
        old: Option<&Entry>,
        record: &Record,
    ) -> Result<(), Error> {
        let epoch = old.map_or_else(|| self.view().charter.epoch(), |old| old.epoch);
        let (entry, bytes) = Entry::seal(record, epoch)?;
        self.storage.write(&entry.object(), &bytes).await?;
        let written = self.commit(|view| {
            let services = &view.index.services;
            match services.get(service).map(|found| found.digest) {
                found if found == Some(entry.digest) => return Ok(None),
                found if found != old.map(|old| old.digest) => return Err(changed(service)),
                None if services.len() >= MAX_SERVICES => {
                    return Err(Error::Invalid(format!(
                        "it has its limit of {MAX_SERVICES} services"
                    )));
                }
                _ => {}
            }
            // The floor may have been raised meanwhile, which leaves the authority good.
            let (mut index, mut entry) = (view.index.clone(), entry.clone());
            entry.epoch = services.get(service).map_or(epoch, |found| found.epoch.max(epoch));
            index.services.insert(service.clone(), entry);
            Ok(Some((view.charter.clone(), view.key.clone(), index)))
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

    /// Makes `policy` the one for joining. Each service gets a new authority when it is next read.
    pub async fn tighten(&self, policy: &Policy) -> Result<(), Error> {
        let old = self.view().charter.clone();
        // Whoever had the old key could have written any number there.
        let cap = |entry: &mut Entry| entry.epoch = entry.epoch.min(old.epoch());
        self.rekey(&old, policy, |index| index.services.values_mut().for_each(cap)).await
    }

    /// Puts the state under a new key, which only replicas that meet `policy` can get; unless
    /// another replica has replaced `old` first.
    pub async fn rekey(
        &self,
        old: &JoinPolicy,
        policy: &Policy,
        edit: impl Fn(&mut Index),
    ) -> Result<(), Error> {
        let (charter, key) = self.keyring.propose(|key| old.tightened(policy.clone(), key)).await?;
        self.commit(|view| {
            let mut index = view.index.clone();
            edit(&mut index);
            Ok((view.charter.bytes == old.bytes).then(|| (charter.clone(), key.clone(), index)))
        })
        .await?;
        if self.view().charter.bytes != charter.bytes {
            self.keyring.forget(&charter).await;
        }
        self.keyring.forget(old).await;
        self.keyring.drop_proposals();
        Ok(())
    }

    /// Code that the policy no longer accepts may know the authority's key, or have planted it.
    /// The rest of a record is checked against the owner's signature wherever it is used.
    async fn renew(
        &self,
        service: &ServiceId,
        Stored { mut record, entry }: Stored,
        view: &View,
    ) -> Result<(), Error> {
        record.authority = record.authority.map(|_| Authority::generate()).transpose()?;
        record.earlier = None;
        let mut old = entry;
        old.epoch = view.charter.epoch();
        self.write(service, Some(&old), &record).await
    }

    /// Whether the service has moved on without `entry`, so that no late write can bring it in.
    async fn is_unused(&self, service: &ServiceId, entry: &Entry) -> bool {
        let view = self.current().await;
        view.is_ok_and(|view| {
            view.index.services.get(service).is_some_and(|found| {
                found.digest != entry.digest
                    && (found.version, found.epoch) >= (entry.version, entry.epoch)
            })
        })
    }

    /// Repeats `change` on the newest head until it is stored, or until it finds nothing to do.
    /// An attempt that seemed to fail may have landed, so `change` must recognise its own work.
    async fn commit(
        &self,
        change: impl Fn(&View) -> Result<Option<(JoinPolicy, Key, Index)>, Error>,
    ) -> Result<(), Error> {
        let mut backoff = Backoff::new();
        let _turn = self.turn.lock().await;
        loop {
            let view = self.view();
            let Some((charter, key, mut index)) = change(&view)? else { return Ok(()) };
            index.generation += 1;
            let bytes = Head::encode(&charter, &key, &index)?;
            let failure = match self
                .storage
                .put(HEAD, &bytes, Condition::Still(view.tag.clone()))
                .await
            {
                Ok(Some(tag)) => {
                    let digest = Fingerprint::of(&bytes);
                    self.views.send_replace(Arc::new(View { charter, key, index, digest, tag }));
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

    /// Only with the turn.
    async fn refresh(&self) -> Result<(), Error> {
        let (seen, place) = (self.view(), self.storage.place(HEAD));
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
        let key = if head.charter.bytes == seen.charter.bytes {
            seen.key.clone()
        } else if head.charter.succeeds(&seen.charter) {
            self.keyring.obtain(&head.charter).await?
        } else {
            return Err(rolled_back("it has an older policy, or another service's"));
        };
        let view = View::open(&bytes, tag, head, key)?;
        if view.digest != seen.digest {
            view.index.check_follows(&seen.index).map_err(|problem| rolled_back(&problem))?;
        }
        self.views.send_replace(Arc::new(view));
        Ok(())
    }
}

pub(crate) fn changed(service: &ServiceId) -> Error {
    Error::Conflict(format!("{service} was changed meanwhile; try again"))
}
