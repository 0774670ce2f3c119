//! A replica's start: it founds the service in an empty store, or joins the one that is there.

use std::sync::Arc;
use std::time::Duration;

use cloister_attest::{ImageRole, Policy};
use cloister_protocol::{Error, JoinPolicy};

use crate::Replica;
use crate::keyring::Keyring;
use crate::shared_state::{SharedState, Snapshot};
use crate::state::{HEAD, Head, Index, RECORD_PREFIX};
use crate::storage::{Backoff, Condition, Storage};

/// How long peers get to come up.
const RETRY_LIMIT: Duration = Duration::from_secs(20);

pub(crate) async fn start(
    Replica { prover, storage, peers, policy, .. }: Replica,
) -> Result<SharedState, Error> {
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
    let snapshot = Backoff::lasting(RETRY_LIMIT).retry(join).await?;

    let state = SharedState::new(storage, keyring, snapshot);
    while !state.snapshot().join_policy.policy().is_within(&policy) {
        let policy = policy.raised_to(state.snapshot().join_policy.policy().floor());
        check_policy(state.snapshot().join_policy.policy(), &policy, may_tighten)?;
        // The write may have landed, and then this process has the only copy of the key.
        while let Err(error) = state.tighten(&policy).await {
            if !matches!(error, Error::Network(_)) {
                return Err(error);
            }
            tracing::warn!("{error}");
            while state.current().await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            if state.snapshot().join_policy.policy().is_within(&policy) {
                break;
            }
        }
        tracing::warn!(
            "the join policy is tightened, and each service gets a new authority. Only this \
             replica has the new storage key: keep it up until the others have asked for it"
        );
    }
    let stored = state.snapshot().join_policy.policy().clone();
    if !policy.raised_to(stored.floor()).is_within(&stored) {
        tracing::warn!("the store's join policy is tighter than this replica's, and stays");
    }
    Ok(state)
}

async fn join(
    storage: &dyn Storage,
    keyring: &Keyring,
    policy: &Policy,
    may_tighten: bool,
) -> Result<Snapshot, Error> {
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
        Some(lost) if lost.bytes != head.join_policy.bytes => keyring.forget(&lost).await,
        Some(_) => tracing::warn!("starting a new key service, since {place} did not exist"),
        None => {}
    }
    if !head.join_policy.policy().admits(keyring.prover.measurement()) {
        return Err(Error::Untrusted(format!(
            "{place} belongs to a key service with another measurement than {}; other code needs a \
             store of its own, to which the owners migrate",
            keyring.prover.measurement()
        )));
    }
    check_policy(head.join_policy.policy(), policy, may_tighten)?;
    let key = keyring.obtain(&head.join_policy).await?;
    Snapshot::open(&bytes, tag, head, key)
}

/// Races the other replicas to write the first head, and returns the join policy that this replica
/// proposed. Gives `None` if the store has records, which shows that it once had a head.
async fn found_service(
    storage: &dyn Storage,
    keyring: &Keyring,
    policy: &Policy,
) -> Result<Option<JoinPolicy>, Error> {
    if storage.list().await?.iter().any(|name| name.starts_with(RECORD_PREFIX)) {
        return Ok(None);
    }
    let policy = policy.raised_to(keyring.floor_for(policy).await?);
    let (join_policy, key) = keyring.propose(|key| JoinPolicy::found(policy, key)).await?;
    let head = Head::encode(&join_policy, &key, &Index::default())?;
    // Every attempt uses the same key, since any of them may be the one that succeeds.
    let mut backoff = Backoff::lasting(RETRY_LIMIT);
    while backoff.retry(|| storage.put(HEAD, &head, Condition::Absent)).await?.is_none()
        && storage.read(HEAD).await?.is_none()
    {
        backoff.after(Error::Network("the store is too busy; try again".into())).await?;
    }
    Ok(Some(join_policy))
}

/// Checks that the stricter of the two policies can apply. A replica never silently adopts a looser
/// policy from the store.
fn check_policy(stored: &Policy, given: &Policy, may_tighten: bool) -> Result<(), Error> {
    match given.covers(stored).passed() {
        Err(refusal) if !(may_tighten && given.raised_to(stored.floor()).is_within(stored)) => {
            Err(Error::Untrusted(format!(
                "the store's join policy accepts what this replica's does not: {refusal}; give \
             the replica that policy, or one that is tighter in every way"
            )))
        }
        _ => Ok(()),
    }
}
