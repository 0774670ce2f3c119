//! The key service: replicas that share one storage key, and their state in the host's storage.

#![warn(missing_docs)]

mod authority;
mod enclaves;
mod floor;
mod keyring;
mod ledger;
mod owners;
mod routes;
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
    Attest, Attestation, Challenge, Describe, Listing, RaiseFloor, Watch,
};
use cloister_protocol::{Error, KeyServiceId, Prover};
use ledger::Ledger;

use crate::storage::Storage;

/// How long a [`Watch`] waits for news.
const WATCH_LIMIT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 15_000 });
/// Each server keeps one open.
const MAX_CONNECTIONS: usize = 4096;
/// How soon a replica sees what another has written, if no request makes it look.
const POLL: Duration = Duration::from_millis(500);

pub struct Replica {
    pub prover: Prover,
    pub storage: Box<dyn Storage>,
    /// Other replicas, or a balancer in front of them.
    pub peers: Vec<Endpoint>,
    /// For joining. Without measurements it means this replica's own.
    pub policy: Option<Policy>,
}

pub struct KeyService {
    ledger: Ledger,
    /// Made at each start. Evidence is what makes it trusted.
    identity: TlsIdentity,
    acceptor: Acceptor,
    /// Held while the floor is raised.
    raising: tokio::sync::Mutex<()>,
}

/// The service as one connection sees it.
struct Session {
    service: Arc<KeyService>,
    /// The charter's, when the connection was made.
    epoch: u32,
    challenge: Mutex<Option<Nonce>>,
    /// For the keys that another key service is handing over.
    recipient: Mutex<Option<Recipient>>,
}

impl KeyService {
    pub async fn open(replica: Replica) -> Result<Self, Error> {
        let identity = TlsIdentity::self_signed("Cloister key service")?;
        let acceptor = Acceptor::new(&identity, false, &[cloister_net::HTTP_1])?;
        Ok(Self {
            ledger: start::start(replica).await?,
            identity,
            acceptor,
            raising: Default::default(),
        })
    }

    /// Turns connections away meanwhile, so that a balancer, and through it this very replica, moves
    /// on to one that can answer.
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

    pub fn id(&self) -> KeyServiceId {
        self.ledger.view().charter.id()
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
        }
    }

    async fn poll(&self) -> Infallible {
        let mut said = None;
        loop {
            tokio::time::sleep(POLL).await;
            let problem = self.ledger.current().await.err().map(|error| error.to_string());
            match &problem {
                Some(problem) if said.is_none() => tracing::error!("{problem}"),
                None if said.is_some() => tracing::info!("the store is in order again"),
                _ => {}
            }
            said = problem;
        }
    }
}

/// A panic cannot leave any of the locked values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// What anyone may ask. `owners.rs` and `enclaves.rs` have the rest.
impl Session {
    fn new(service: Arc<KeyService>) -> Arc<Self> {
        let epoch = service.ledger.view().charter.epoch();
        Arc::new(Self { service, epoch, challenge: Mutex::new(None), recipient: Mutex::new(None) })
    }

    async fn attest(self: Arc<Self>, Attest { nonce }: Attest) -> Result<Attestation, Error> {
        let (charter, key) =
            (self.ledger().view().charter.bytes.clone(), self.service.identity.certificate());
        let binding = Binding { role: Role::KeyService, key, statement: &charter, nonce: &nonce };
        let evidence = self.prover().evidence(binding.report_data()).await?;
        Ok(Attestation { evidence, charter: charter.into() })
    }

    async fn challenge(self: Arc<Self>, _: Challenge) -> Result<Nonce, Error> {
        Ok(*lock(&self.challenge).insert(cloister_vault::random()))
    }

    async fn raise_floor(self: Arc<Self>, _: RaiseFloor) -> Result<(), Error> {
        let _alone = self.service.raising.lock().await;
        self.ledger().raise_floor().await
    }

    async fn describe(
        self: Arc<Self>,
        Describe { service }: Describe,
    ) -> Result<Option<Listing>, Error> {
        Ok(self.ledger().read(&service).await?.map(|stored| stored.record.listing()))
    }

    async fn watch(
        self: Arc<Self>,
        Watch { service, version }: Watch,
    ) -> Result<Option<u64>, Error> {
        let found =
            |view: &ledger::View| view.index.services.get(&service).map(|entry| entry.version);
        let is_same_key = |view: &ledger::View| view.charter.epoch() == self.epoch;
        let mut views = self.ledger().views.subscribe();
        let news = views.wait_for(|view| found(view) != Some(version) || !is_same_key(view));
        drop(tokio::time::timeout(WATCH_LIMIT, news).await);
        // A replica that has lost the store must not say that nothing has changed.
        let view = self.ledger().current().await?;
        Ok(found(&view).filter(|_| is_same_key(&view)))
    }

    fn ledger(&self) -> &Ledger {
        &self.service.ledger
    }

    fn prover(&self) -> &Prover {
        &self.ledger().keyring.prover
    }

    fn take_challenge(&self) -> Result<Nonce, Error> {
        let challenge = lock(&self.challenge).take();
        challenge
            .ok_or_else(|| Error::Untrusted("the request is replayed: no challenge is open".into()))
    }
}
