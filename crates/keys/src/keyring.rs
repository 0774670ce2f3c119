//! How a replica comes by a storage key: it made it, unseals it, or is given it by a peer.

use std::sync::{Arc, Mutex};

use cloister_attest::{Claims, Policy, Role};
use cloister_net::Endpoint;
use cloister_platform::{Generation, Sealer};
use cloister_protocol::messages::{Challenge, Join, Secret, StorageKey};
use cloister_protocol::{AttestedKeyService, Error, ExpectedKeyService, JoinPolicy, Prover};
use cloister_vault::Key;
use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::storage::Storage;
use crate::{lock, state};

pub(crate) struct Keyring {
    pub prover: Prover,
    pub peers: Vec<Endpoint>,
    storage: Arc<dyn Storage>,
    /// Made here, for writes whose outcome may not be known yet.
    proposed: Mutex<Vec<Key>>,
}

impl Keyring {
    pub fn new(prover: Prover, peers: Vec<Endpoint>, storage: Arc<dyn Storage>) -> Self {
        Self { prover, peers, storage, proposed: Mutex::default() }
    }

    /// Makes a key for a new charter, and seals it before any state depends on it.
    pub async fn propose(
        &self,
        draft: impl FnOnce(&Key) -> JoinPolicy,
    ) -> Result<(JoinPolicy, Key), Error> {
        let key = Key::generate();
        let charter = draft(&key);
        self.check_self(charter.policy()).await?;
        self.seal(&charter, &key).await?;
        lock(&self.proposed).push(key.clone());
        Ok((charter, key))
    }

    /// Once the head has moved on, so that none of those writes can land.
    pub fn drop_proposals(&self) {
        lock(&self.proposed).clear();
    }

    /// Removes the sealed copy of a key that is not, or no longer, the store's.
    pub async fn forget(&self, charter: &JoinPolicy) {
        if let Some(Ok(name)) = self.prover.enclave.sealer().map(|sealer| object(sealer, charter)) {
            self.storage.discard(&name).await;
        }
    }

    /// [`Error::Network`] means that a peer may still come up.
    pub async fn obtain(&self, charter: &JoinPolicy) -> Result<Key, Error> {
        let claims = self.check_self(charter.policy()).await?;
        if let Some(key) = lock(&self.proposed).iter().find(|key| charter.fits(key)).cloned() {
            return Ok(key);
        }
        let key = match self.unseal(charter, &claims).await? {
            Some((key, true)) => return Ok(key),
            Some((key, false)) => key,
            None => self.ask_peers(charter).await?,
        };
        self.seal(charter, &key).await.map(|()| key)
    }

    /// A replica that its own policy would refuse does not take the key, even from its own seal.
    pub async fn check_self(&self, policy: &Policy) -> Result<Claims, Error> {
        let evidence = self.prover.evidence([0; 64]).await?;
        let appraised = self.prover.context.verifier().appraise(&evidence, Some(policy));
        appraised.map(|appraisal| appraisal.claims).map_err(|refusal| {
            Error::Untrusted(format!("the policy for joining refuses this replica: {refusal}"))
        })
    }

    async fn seal(&self, charter: &JoinPolicy, key: &Key) -> Result<(), Error> {
        let Some(sealer) = self.prover.enclave.sealer() else { return Ok(()) };
        let generation = sealer.generation()?;
        let sealed = state::seal(&wrapping(sealer, generation, charter)?, &Secret::of(key))?;
        let bytes = [&generation.0.to_le_bytes()[..], &sealed].concat();
        self.storage.write(&object(sealer, charter)?, &bytes).await
    }

    /// Also tells whether it was sealed under the newest firmware.
    async fn unseal(
        &self,
        charter: &JoinPolicy,
        claims: &Claims,
    ) -> Result<Option<(Key, bool)>, Error> {
        let Some(sealer) = self.prover.enclave.sealer() else { return Ok(None) };
        let name = object(sealer, charter)?;
        let Some((bytes, _)) = self.storage.read(&name).await? else { return Ok(None) };
        let (place, newest) = (self.storage.place(&name), sealer.generation()?);
        let open = || {
            let (generation, sealed) = bytes.split_first_chunk()?;
            let generation = Generation(u64::from_le_bytes(*generation));
            // Whoever broke older firmware can seal a key of their own under it.
            claims.admits_firmware(charter.policy(), generation.0).then_some(())?;
            let wrapping = wrapping(sealer, generation, charter).ok()?;
            let key = state::unseal::<Secret>(sealed, &place, &wrapping).ok()?.to_key().ok()?;
            charter.fits(&key).then_some((key, generation == newest))
        };
        let opened = open();
        if opened.is_none() {
            tracing::warn!("{place} is damaged, or is from firmware that is not accepted");
        }
        Ok(opened)
    }

    /// All at once, since one that is starting too does not answer yet.
    async fn ask_peers(&self, charter: &JoinPolicy) -> Result<Key, Error> {
        let ask = |peer| async move { (peer, self.ask(peer, charter).await) };
        let mut asked: FuturesUnordered<_> = self.peers.iter().map(ask).collect();
        let (mut reasons, mut may_pass) = (String::new(), false);
        while let Some((peer, answer)) = asked.next().await {
            match answer {
                Ok(key) => {
                    tracing::info!("got the storage key from {peer}");
                    return Ok(key);
                }
                Err(error) => {
                    may_pass |= matches!(error, Error::Network(_));
                    reasons += &format!("\n  {peer}: {error}");
                }
            }
        }
        let message = format!(
            "the key of {} is not sealed for this replica, and no peer gave it; name a running \
             replica as a peer. If none is left, or the store was edited, use an empty store and \
             have the owners deploy again{reasons}",
            self.storage.place(state::HEAD)
        );
        Err(if may_pass { Error::Network(message) } else { Error::Untrusted(message) })
    }

    /// The peer is attested first: a key from anyone else could be one that the host knows.
    async fn ask(&self, peer: &Endpoint, charter: &JoinPolicy) -> Result<Key, Error> {
        let expected =
            ExpectedKeyService { policy: charter.policy(), identity: Some(charter.id()) };
        let mut peer = match AttestedKeyService::connect(peer, expected, &self.prover.context).await
        {
            // It may be a replica that has yet to get this key itself.
            Err(Error::KeyServiceRefused(refusal))
                if refusal.cause().name.starts_with("replicas") =>
            {
                return Err(Error::Network(refusal.to_string()));
            }
            attested => attested?,
        };
        if peer.charter.bytes != charter.bytes {
            return Err(Error::Network("it has another storage key".into()));
        }
        let challenge = peer.call(&Challenge).await?;
        let (recipient, applicant) =
            self.prover.apply(Role::Replica, &charter.bytes, &challenge).await?;
        let StorageKey(secret) = recipient.open(&peer.call(&Join(applicant)).await?)?;
        let key = Some(secret.to_key()?).filter(|key| charter.fits(key));
        key.ok_or_else(|| Error::Untrusted("it gave another key".into()))
    }
}

fn wrapping(
    sealer: &dyn Sealer,
    generation: Generation,
    charter: &JoinPolicy,
) -> Result<Key, Error> {
    Ok(sealer.key(generation)?.derive("cloister/store/v2/seal", &charter.bytes))
}

/// The same for all generations of one chip.
fn object(sealer: &dyn Sealer, charter: &JoinPolicy) -> Result<String, Error> {
    let name = sealer.key(Generation::default())?.derive("cloister/store/v2/name", &charter.bytes);
    Ok(format!("sealed-{}", hex::encode(&name.expose()[..16])))
}
