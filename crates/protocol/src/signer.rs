//! The key with which a server signs receipts and its audit log.
//!
//! It is made in the enclave and never leaves it. The TEE's own evidence vouches for it, so a
//! signature can be checked without any certificate, key service or server.

use cloister_attest::{
    Binding, Checks, Evidence, Measurement, Policy, Role, Roots, Time, Verifier, transcript,
};
use cloister_vault::Key;
use coset::{CoseSign1, CoseSign1Builder, Header, HeaderBuilder, TaggedCborSerializable, iana};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::reports::ServerId;
use crate::{Deployment, Error, OwnerKey, Prover, SignedDeployment};

/// One server process's Ed25519 key.
pub struct Signer {
    seed: Key,
    public: [u8; 32],
}

/// A signer's public key, with the evidence that a server held it under one deployment.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttestedSigner {
    /// The Ed25519 public key.
    #[serde(with = "serde_bytes")]
    pub key: [u8; 32],
    /// The deployment that the server was following.
    pub deployment: SignedDeployment,
    evidence: Evidence,
    /// When the evidence was made, by the server's clock.
    time: Time,
}

/// Proof that a key belongs to code that a service's owner has allowed.
#[non_exhaustive]
pub struct VerifiedSigner {
    /// The deployment that the server was following.
    pub deployment: Deployment,
    /// The owner who signed that.
    pub deployed_by: OwnerKey,
    /// The server's code.
    pub measurement: Measurement,
    /// The checks that its evidence has passed.
    pub checks: Checks,
}

impl Signer {
    /// Makes a random key.
    pub fn generate() -> Self {
        let mut signer = Self { seed: Key::generate(), public: [0; 32] };
        signer.public = signer.pair().public_key().as_ref().try_into().expect("it has 32 bytes");
        signer
    }

    /// The name of this server in the key service and in the audit log.
    pub fn id(&self) -> ServerId {
        id_of(&self.public)
    }

    /// Gets evidence for the key. It is checked here too, so that a server with a wrong clock or
    /// stale collateral signs nothing that would be refused later.
    pub async fn attest(
        &self,
        prover: &Prover,
        deployment: SignedDeployment,
    ) -> Result<AttestedSigner, Error> {
        let evidence = prover.evidence(binding(&self.public, &deployment).report_data()).await?;
        let Verifier { roots, now: time } = prover.context.verifier();
        let attested = AttestedSigner { key: self.public, deployment, evidence, time };
        attested.verify(None, roots).map(|_| attested)
    }

    /// Signs `payload` as a tagged `COSE_Sign1` (RFC 9052), whose key ID is the public key.
    pub fn sign_cose(&self, content_type: &str, payload: Vec<u8>) -> Vec<u8> {
        let message = CoseSign1Builder::new()
            .protected(header(content_type, &self.public))
            .payload(payload)
            .create_signature(&[], |bytes| self.pair().sign(bytes).as_ref().to_vec());
        message.build().to_tagged_vec().expect("it has only bytes and plain headers")
    }

    /// Signs a transcript, whose first byte differs from that of anything that COSE signs.
    pub fn sign(&self, label: &str, bytes: &[u8]) -> Vec<u8> {
        self.pair().sign(&transcript(label, &[bytes])).as_ref().to_vec()
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(self.seed.expose()).expect("any 32 bytes are a seed")
    }
}

impl AttestedSigner {
    /// The server that held the key.
    pub fn id(&self) -> ServerId {
        id_of(&self.key)
    }

    /// Checks the evidence as of the time when it was made, against the deployment and against
    /// `trusted`. The floor is the deployment's: the owner signed it, and a later one would refuse
    /// every old signature.
    pub fn verify(&self, trusted: Option<&Policy>, roots: &Roots) -> Result<VerifiedSigner, Error> {
        let (deployment, deployed_by) = self.deployment.open_with_signer()?;
        let verify = |policy: &Policy| {
            let verifier = Verifier { roots, now: self.time };
            let verified =
                verifier.verify(&self.evidence, policy, &binding(&self.key, &self.deployment));
            verified.map_err(|refusal| {
                Error::Untrusted(format!("the server failed attestation: {refusal}"))
            })
        };
        let mut verified = verify(&deployment.servers)?;
        if let Some(trusted) = trusted {
            let floor = Some(deployment.servers.floor()).filter(|floor| floor.day.is_some());
            verified = verify(&trusted.with_floor(floor.unwrap_or(trusted.floor())))?;
        }
        let (measurement, checks) = (verified.measurement().clone(), verified.checks().clone());
        Ok(VerifiedSigner { deployment, deployed_by, measurement, checks })
    }

    /// Whether `signature` is this key's, from [`Signer::sign`].
    pub fn has_signed(&self, label: &str, bytes: &[u8], signature: &[u8]) -> bool {
        let message = transcript(label, &[bytes]);
        UnparsedPublicKey::new(&ED25519, self.key).verify(&message, signature).is_ok()
    }

    /// Returns the payload of a message from [`Signer::sign_cose`], and the key that has signed it.
    /// Any other encoding of the same message is refused, so that no byte can change.
    pub(crate) fn open_cose(bytes: &[u8], content_type: &str) -> Option<(Vec<u8>, [u8; 32])> {
        let message = CoseSign1::from_tagged_slice(bytes).ok()?;
        let key: [u8; 32] = message.protected.header.key_id[..].try_into().ok()?;
        let verify = |signature: &[u8], signed: &[u8]| {
            UnparsedPublicKey::new(&ED25519, key).verify(signed, signature)
        };
        message.verify_signature(&[], verify).ok()?;
        let is_exact = message.protected.header == header(content_type, &key)
            && message.unprotected.is_empty()
            && message.clone().to_tagged_vec().ok()? == bytes;
        Some((message.payload.filter(|_| is_exact)?, key))
    }
}

fn id_of(key: &[u8; 32]) -> ServerId {
    ServerId(*key.first_chunk().expect("a key is longer"))
}

/// Nobody challenges a signer, so the nonce is constant.
fn binding<'a>(key: &'a [u8; 32], deployment: &'a SignedDeployment) -> Binding<'a> {
    Binding { role: Role::Signer, key, statement: &deployment.bytes, nonce: &[0; 32] }
}

fn header(content_type: &str, key: &[u8; 32]) -> Header {
    let header = HeaderBuilder::new().algorithm(iana::Algorithm::EdDSA);
    header.content_type(content_type.into()).key_id(key.into()).build()
}
