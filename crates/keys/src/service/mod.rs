//! The key service: one replica, with its state in a local folder.

mod routes;
mod store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use cloister_attest::{Binding, Nonce, Role};
use cloister_platform::Enclave;
use store::Store;
use tokio::net::TcpListener;

use crate::Error;
use crate::grant::Record;
use crate::https::{self, TlsIdentity};
use crate::protocol::{Attest, Attestation, Deploy, Describe, Envelope, Listing, Release};

pub struct KeyService {
    enclave: Arc<dyn Enclave>,
    /// Made at each start. Evidence is what makes it trusted.
    identity: TlsIdentity,
    store: Mutex<Store>,
}

/// The service as one connection sees it.
struct Session {
    service: Arc<KeyService>,
    challenge: Mutex<Option<Nonce>>,
}

impl KeyService {
    /// Opens the state in `folder`, or starts it.
    pub fn open(enclave: Arc<dyn Enclave>, folder: &Path) -> Result<Self, Error> {
        let store = Mutex::new(Store::open(folder, &enclave.sealing_key()?)?);
        Ok(Self { enclave, identity: TlsIdentity::generate(None, &[])?, store })
    }

    /// Serves until the future is dropped. Returns only if it cannot start.
    pub async fn serve(self, listener: TcpListener) -> Error {
        let (identity, service) = (self.identity.clone(), Arc::new(self));
        https::serve(listener, &identity, || routes::router(Session::new(service.clone()))).await
    }
}

/// A panic cannot leave either of the locked values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Session {
    fn new(service: Arc<KeyService>) -> Self {
        Self { service, challenge: Mutex::new(None) }
    }

    fn attest(&self, Attest { nonce }: Attest) -> Result<Attestation, Error> {
        let key = self.service.identity.certificate();
        let evidence = self.service.enclave.evidence(&Binding {
            role: Role::KeyService,
            key,
            nonce: &nonce,
        })?;
        let challenge = *lock(&self.challenge).insert(cloister_vault::random());
        Ok(Attestation { evidence, challenge })
    }

    fn describe(&self, Describe { service }: Describe) -> Result<Option<Listing>, Error> {
        Ok(lock(&self.service.store).get(&service)?.as_ref().map(Record::listing))
    }

    fn deploy(&self, request: Deploy) -> Result<Listing, Error> {
        let (challenge, new) = (self.take_challenge()?, request.deployment.open()?);
        let id = &new.service;
        if !id.owner_signed(Deploy::PROOF_LABEL, &request.proven(&challenge), &request.proof) {
            return Err(Error::Untrusted("the request is replayed, or is not the owner's".into()));
        }
        if request.keys.len() != new.models.len() {
            return Err(Error::Invalid("each model needs one key".into()));
        }
        request.keys.iter().try_for_each(|key| key.to_key().map(drop))?;

        let store = lock(&self.service.store);
        let mut identity = None;
        if let Some(record) = store.get(id)? {
            let old = record.deployment.open()?;
            if new.version <= old.version {
                let (new, old) = (new.version, old.version);
                return Err(Error::Invalid(format!(
                    "version {new} is not above {old}; deploy again"
                )));
            }
            // Code that was allowed before holds the old key, and clients must check the new list.
            identity =
                (old.servers == new.servers && old.names == new.names).then_some(record.identity);
        }
        let identity = identity.map_or_else(|| TlsIdentity::generate(Some(id), &new.names), Ok)?;
        let record = Record { deployment: request.deployment, keys: request.keys, identity };
        store.put(id, &record)?;
        tracing::info!("deployed {id} at version {}", new.version);
        Ok(record.listing())
    }

    fn release(&self, Release { service, key, evidence }: Release) -> Result<Envelope, Error> {
        let nonce = &self.take_challenge()?;
        let record = lock(&self.service.store).get(&service)?;
        let record = record.ok_or_else(|| Error::UnknownService(service.clone()))?;
        let server = (record.deployment.open()?.servers)
            .verify(&evidence, &Binding { role: Role::ModelServer, key: &key, nonce })
            .map_err(|refusal| {
                Error::Untrusted(format!("the server failed attestation: {refusal}"))
            })?;
        tracing::info!("releasing the keys of {service} to {}", server.measurement());
        record.seal_to(&server)
    }

    fn take_challenge(&self) -> Result<Nonce, Error> {
        let challenge = lock(&self.challenge).take();
        challenge
            .ok_or_else(|| Error::Untrusted("the request is replayed: no challenge is open".into()))
    }
}
