//! A replica's start: it founds the service in an empty store, or joins the one that is there.

use std::sync::Arc;
use std::time::Duration;

use cloister_attest::{ImageRole, Policy};
use cloister_protocol::{Error, JoinPolicy};

use crate::Replica;
use crate::keyring::Keyring;
use crate::ledger::{Ledger, View};
use crate::state::{HEAD, Head, Index, RECORD_PREFIX};
use crate::storage::{Backoff, Condition, Storage};

/// How long peers get to come up.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) async fn start(
    Replica { prover, storage, peers, policy }: Replica,
) -> Result<Ledger, Error> {
    let (own, may_tighten) = (Policy::only(prover.measurement().clone()), policy.is_some());
    let mut policy = policy.unwrap_or_default();
    policy.simulated |= own.simulated;
    if policy.measurements.is_empty() {
        policy.measurements = own.measurements;
    }
    let (policy, storage): (_, Arc<dyn Storage>) =
        (policy.for_role(ImageRole::Keys), storage.into());
    let keyring = Keyring::new(prover, peers, storage.clone());
    let join = || join(&*storage, &keyring, &policy, may_tighten);
    let view = Backoff::lasting(PATIENCE).retry(join).await?;

    let ledger = Ledger::new(storage, keyring, view);
    while !ledger.view().charter.policy().is_within(&policy) {
        let policy = policy.raised_to(ledger.view().charter.policy().floor());
        check_policy(ledger.view().charter.policy(), &policy, may_tighten)?;
        // The write may have landed, and then this process has the only copy of the key.
        while let Err(error) = ledger.tighten(&policy).await {
            if !matches!(error, Error::Network(_)) {
                return Err(error);
            }
            tracing::warn!("{error}");
            while ledger.current().await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            if ledger.view().charter.policy().is_within(&policy) {
                break;
            }
        }
        tracing::warn!(
            "the policy for joining is tightened, and each service gets a new authority. Only this \
             replica has the new storage key: keep it up until the others have asked for it"
        );
    }
    let stored = ledger.view().charter.policy().clone();
    if !policy.raised_to(stored.floor()).is_within(&stored) {
        tracing::warn!("the store's policy for joining is tighter than this replica's, and stays");
    }
    Ok(ledger)
}

async fn join(
    storage: &dyn Storage,
    keyring: &Keyring,
    policy: &Policy,
    may_tighten: bool,
) -> Result<View, Error> {
    let mut found = storage.read(HEAD).await?;
    let mut proposed = None;
    if found.is_none() {
        proposed = found_service(storage, keyring, policy).await?;
        found = storage.read(HEAD).await?;
    }
    let place = storage.place(HEAD);
    let (bytes, tag) = found.ok_or_else(|| {
        Error::Untrusted(format!(
            "{place} is missing, but the store has services; restore it, or use an empty store"
        ))
    })?;
    let head = Head::parse(&bytes, &place)?;
    match proposed {
        Some(lost) if lost.bytes != head.charter.bytes => keyring.forget(&lost).await,
        Some(_) => tracing::warn!("there was no {place}, so this is a new key service"),
        None => {}
    }
    if !head.charter.policy().admits(keyring.prover.measurement()) {
        return Err(Error::Untrusted(format!(
            "{place} belongs to a key service with another measurement than {}; other code needs a \
             store of its own, to which the owners migrate",
            keyring.prover.measurement()
        )));
    }
    check_policy(head.charter.policy(), policy, may_tighten)?;
    let key = keyring.obtain(&head.charter).await?;
    View::open(&bytes, tag, head, key)
}

/// Races the other replicas for the first head, unless there has been one. Gives its entry.
async fn found_service(
    storage: &dyn Storage,
    keyring: &Keyring,
    policy: &Policy,
) -> Result<Option<JoinPolicy>, Error> {
    if storage.list().await?.iter().any(|name| name.starts_with(RECORD_PREFIX)) {
        return Ok(None);
    }
    let policy = policy.raised_to(keyring.floor_for(policy).await?);
    let (charter, key) = keyring.propose(|key| JoinPolicy::found(policy, key)).await?;
    let head = Head::encode(&charter, &key, &Index::default())?;
    // With the same key each time: any of the attempts may be the one that lands.
    let mut backoff = Backoff::lasting(PATIENCE);
    while backoff.retry(|| storage.put(HEAD, &head, Condition::Absent)).await?.is_none()
        && storage.read(HEAD).await?.is_none()
    {
        backoff.after(Error::Network("the store is too busy; try again".into())).await?;
    }
    Ok(Some(charter))
}

/// The tighter of the two will hold. A looser one in the store is never taken on unasked.
fn check_policy(stored: &Policy, given: &Policy, may_tighten: bool) -> Result<(), Error> {
    match given.covers(stored).passed() {
        Err(refusal) if !(may_tighten && given.raised_to(stored.floor()).is_within(stored)) => {
            Err(Error::Untrusted(format!(
                "the store's policy for joining accepts what this replica's does not: {refusal}; give \
             the replica that policy, or one that is tighter in every way"
            )))
        }
        _ => Ok(()),
    }
}
