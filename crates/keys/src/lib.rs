//! The key service: replicas that share one storage key, and their state in the host's storage.

#![warn(missing_docs)]

mod authority;
mod enclaves;
mod floor;
mod history;
mod keyring;
mod logs;
mod owners;
mod roster;
mod routes;
mod shared_state;
mod staging;
mod start;
mod state;
pub mod storage;
mod succession;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cloister_attest::{Binding, Nonce, Policy, Role};
use cloister_net::{Acceptor, Endpoint, Listener, TlsIdentity};
use cloister_protocol::envelope::Recipient;
use cloister_protocol::messages::{
    Attest, Attestation, Challenge, Describe, Kem, Listing, RaiseFloor, Watch,
};
use cloister_protocol::{Error, KeyServiceId, OwnerKey, Prover};

use crate::roster::Roster;
use crate::shared_state::SharedState;
use crate::storage::Storage;

/// How long a [`Watch`] waits for news.
const WATCH_LIMIT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 15_000 });
/// Each model server keeps one connection open.
const MAX_CONNECTIONS: usize = 4096;
/// How soon a replica sees what another has written, if no request makes it look.
const POLL: Duration = Duration::from_millis(500);

/// What a replica of the key service starts with.
pub struct Replica {
    /// The source of its own evidence and sealing key.
    pub prover: Prover,
    /// The store that all replicas share.
    pub storage: Box<dyn Storage>,
    /// Other replicas, or a balancer in front of them.
    pub peers: Vec<Endpoint>,
    /// What other replicas must meet to join. Without measurements, only this replica's own code
    /// may.
    pub policy: Option<Policy>,
    /// The only owners who may create services and add files. If it is empty, anyone may.
    pub owners: Vec<OwnerKey>,
}

/// A running replica.
pub struct KeyService {
    state: SharedState,
    /// A self-signed certificate, made at each start. Callers trust it because evidence is bound to
    /// it.
    identity: TlsIdentity,
    acceptor: Acceptor,
    /// Held while the floor is raised.
    raising: tokio::sync::Mutex<()>,
    owners: Vec<OwnerKey>,
    roster: Roster,
}

/// The service as one connection sees it.
struct Session {
    service: Arc<KeyService>,
    /// A random number, under which a server on this connection is in the roster.
    number: u64,
    /// The join policy's epoch when the connection was made.
    epoch: u32,
    challenge: Mutex<Option<Nonce>>,
    /// The private key for the model keys that another key service is handing over.
    recipient: Mutex<Option<Recipient>>,
}

impl KeyService {
    /// Founds a new key service in an empty store, or joins the one that is there.
    pub async fn open(replica: Replica) -> Result<Self, Error> {
        let identity = TlsIdentity::self_signed("Cloister key service")?;
        let acceptor = Acceptor::new(&identity, false, &[cloister_net::HTTP_1])?;
        Ok(Self {
            owners: replica.owners.clone(),
            state: start::start(replica).await?,
            roster: Roster::new(),
            identity,
            acceptor,
            raising: Default::default(),
        })
    }

    /// Like [`Self::open`], but closes each connection to `listener` meanwhile. A balancer then
    /// moves on to a replica that can answer, which matters when this replica asks its peers
    /// through that balancer.
    pub async fn open_at(replica: Replica, listener: &Listener) -> Result<Self, Error> {
        let turn_away = async {
            loop {
                if listener.accept().await.is_err() {
                    tokio::time::sleep(POLL).await;
                }
            }
        };
        tokio::select! {
            opened = Self::open(replica) => opened,
            never = turn_away => never,
        }
    }

    /// The permanent ID that all replicas of this key service share.
    pub fn id(&self) -> KeyServiceId {
        self.state.snapshot().join_policy.id()
    }

    /// Serves until the future is dropped.
    pub async fn serve(self, listener: Listener) -> Infallible {
        let service = Arc::new(self);
        let serving = cloister_net::accept(listener, MAX_CONNECTIONS, |socket| {
            let service = service.clone();
            async move {
                if let Some((stream, _)) = service.acceptor.open(socket).await {
                    cloister_net::answer(stream, routes::router(Session::new(service))).await;
                }
            }
        });
        tokio::select! {
            never = serving => never,
            never = service.poll() => never,
            never = service.roster.publish(&service.state) => never,
        }
    }

    async fn poll(&self) -> Infallible {
        let mut logged = None;
        loop {
            tokio::time::sleep(POLL).await;
            let problem = self.state.current().await.err().map(|error| error.to_string());
            match &problem {
                Some(problem) if logged.is_none() => tracing::error!("{problem}"),
                None if logged.is_some() => tracing::info!("the store is working again"),
                _ => {}
            }
            logged = problem;
        }
    }
}

/// Ignores poisoning, since a panic cannot leave any of the locked values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Drop for Session {
    fn drop(&mut self) {
        self.service.roster.remove(self.number);
    }
}

/// The requests that anyone may make. `owners.rs`, `enclaves.rs` and `staging.rs` have the rest.
impl Session {
    fn new(service: Arc<KeyService>) -> Arc<Self> {
        let epoch = service.state.snapshot().join_policy.epoch();
        let (number, challenge) = (u64::from_le_bytes(cloister_vault::random()), Mutex::new(None));
        Arc::new(Self { service, number, epoch, challenge, recipient: Mutex::new(None) })
    }

    async fn attest(self: Arc<Self>, Attest { nonce }: Attest) -> Result<Attestation, Error> {
        let (join_policy, key) = (
            self.state().snapshot().join_policy.bytes.clone(),
            self.service.identity.certificate(),
        );
        let binding =
            Binding { role: Role::KeyService, key, statement: &join_policy, nonce: &nonce };
        let evidence = self.prover().evidence(binding.report_data()).await?;
        Ok(Attestation { evidence, join_policy: join_policy.into(), kem: Kem::XWing })
    }

    async fn challenge(self: Arc<Self>, _: Challenge) -> Result<Nonce, Error> {
        Ok(*lock(&self.challenge).insert(cloister_vault::random()))
    }

    async fn raise_floor(self: Arc<Self>, _: RaiseFloor) -> Result<(), Error> {
        let _alone = self.service.raising.lock().await;
        self.state().raise_floor().await
    }

    async fn describe(
        self: Arc<Self>,
        Describe { service }: Describe,
    ) -> Result<Option<Listing>, Error> {
        Ok(self.state().read(&service).await?.map(|stored| stored.record.listing()))
    }

    async fn watch(
        self: Arc<Self>,
        Watch { service, version, staged, wait_millis }: Watch,
    ) -> Result<Option<u64>, Error> {
        let found = |snapshot: &shared_state::Snapshot| {
            let entry = snapshot.index.services.get(&service)?;
            let is_known = |id| id == entry.staged.map_or(0, |(id, _)| id);
            staged.is_none_or(is_known).then_some(entry.version)
        };
        let is_same_key =
            |snapshot: &shared_state::Snapshot| snapshot.join_policy.epoch() == self.epoch;
        self.expire_staged(&service).await.unwrap_or_else(|error| tracing::warn!("{error}"));
        let mut snapshots = self.state().snapshots.subscribe();
        let news = snapshots
            .wait_for(|snapshot| found(snapshot) != Some(version) || !is_same_key(snapshot));
        let wait = wait_millis.map_or(WATCH_LIMIT, Duration::from_millis);
        drop(tokio::time::timeout(wait.min(WATCH_LIMIT), news).await);
        // A replica that has lost the store must not say that nothing has changed.
        let snapshot = self.state().current().await?;
        Ok(found(&snapshot).filter(|_| is_same_key(&snapshot)))
    }

    fn state(&self) -> &SharedState {
        &self.service.state
    }

    fn prover(&self) -> &Prover {
        &self.state().keyring.prover
    }

    fn take_challenge(&self) -> Result<Nonce, Error> {
        let challenge = lock(&self.challenge).take();
        challenge
            .ok_or_else(|| Error::Untrusted("the request is replayed: no challenge is open".into()))
    }
}
